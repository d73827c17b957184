"""The context lookup in plain PyTorch."""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.lookup.inputs import (
    ENOUGH,
    LONGEST_MATCH,
    MOST_RECORD,
    Disputes,
    Findings,
    Texts,
)


def _match(text: torch.Tensor) -> tuple[int, int]:
    """How many last tokens occur earlier, and the place after that occurrence."""
    ends, size, place = torch.arange(1, len(text), device=text.device), 0, 0
    while size < min(LONGEST_MATCH.value, len(text)):
        ends = ends[ends > size]
        ends = ends[text[ends - 1 - size] == text[-1 - size]]
        if not len(ends):
            break
        size, place = size + 1, int(ends[-1])
    return size, place


def look_up(
    texts: Texts,
    drafts: torch.Tensor,
    disputes: Disputes,
    out: Findings,
    longest: int,
    vocab_size: int,
    credits: torch.Tensor | None = None,
) -> None:
    length, lanes = drafts.shape[1], torch.arange(out.chain.shape[1]).to(drafts)
    for request, slot in enumerate(texts.slots.tolist()):
        if slot < 0:
            continue
        text = texts.tokens[slot, : texts.lengths[slot]]
        sampled, depth = int(texts.num_sampled[request]), int(disputes.depths[slot])
        if 0 < depth <= sampled:
            right = text[depth - sampled - 1]
            won = int(right == disputes.looked_up[slot]) - int(
                right == disputes.drafted[slot]
            )
            disputes.records[slot].add_(won).clamp_(
                -MOST_RECORD.value, MOST_RECORD.value
            )

        size, place = _match(text)
        found = text[place + lanes % (len(text) - place)].clamp(0, vocab_size - 1)
        agreed = int((found[:length] == drafts[request]).cumprod(0).sum())
        differ = size > 0 and sampled > 0 and agreed < length
        disputes.depths[slot] = agreed + 1 if differ else 0
        if differ:
            disputes.looked_up[slot] = found[agreed]
            disputes.drafted[slot] = drafts[request, agreed]
        evidence = size + 2 * agreed + int(disputes.records[slot])
        kept = agreed if size > 0 and evidence >= ENOUGH.value else length
        if credits is not None:
            credits[slot] = -2 << min(kept, 62)
        out.tokens[request] = found
        out.matches[request] = size and max(size + int(disputes.records[slot]), 1)
        out.chain[request] = torch.cat([drafts[request, :kept], found[kept:]])
