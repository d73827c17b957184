"""The context lookup in plain PyTorch."""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import (
    MAX_MATCH,
    MAX_RECORD,
    MIN_EVIDENCE,
    LookupResult,
    LookupScore,
    Texts,
)


def _match(text: torch.Tensor) -> tuple[int, int]:
    """Give how many last tokens occur earlier, and the position after that match."""
    ends, size, place = torch.arange(1, len(text), device=text.device), 0, 0
    while size < min(MAX_MATCH.value, len(text)):
        ends = ends[ends > size]
        ends = ends[text[ends - 1 - size] == text[-1 - size]]
        if not len(ends):
            break
        size, place = size + 1, int(ends[-1])
    return size, place


def look_up(
    texts: Texts,
    drafts: torch.Tensor,
    score: LookupScore,
    out: LookupResult,
    longest: int,
    vocab_size: int,
    masks: torch.Tensor,
) -> None:
    length, lanes = drafts.shape[1], torch.arange(out.chain.shape[1]).to(drafts)
    for request, slot in enumerate(texts.slots.tolist()):
        if slot < 0:
            continue
        text = texts.tokens[slot, : texts.lengths[slot]]
        sampled, depth = int(texts.num_sampled[request]), int(score.depths[slot])
        if 0 < depth <= sampled:
            right = text[depth - sampled - 1]
            won = int(right == score.looked_up[slot])
            won -= int(right == score.drafted[slot])
            score.records[slot].add_(won).clamp_(-MAX_RECORD.value, MAX_RECORD.value)

        size, place = _match(text)
        found = text[place + lanes % (len(text) - place)].clamp(0, vocab_size - 1)
        agreed = int((found[:length] == drafts[request]).cumprod(0).sum())
        differ = size > 0 and sampled > 0 and agreed < length
        score.depths[slot] = agreed + 1 if differ else 0
        if differ:
            score.looked_up[slot] = found[agreed]
            score.drafted[slot] = drafts[request, agreed]
        evidence = size + 2 * agreed + int(score.records[slot])
        kept = agreed if size > 0 and evidence >= MIN_EVIDENCE.value else length
        masks[slot] = -2 << min(kept, 62)
        out.tokens[request] = found
        out.matches[request] = size and max(size + int(score.records[slot]), 1)
        out.chain[request] = torch.cat([drafts[request, :kept], found[kept:]])
