"""The PyTorch reference runs on any device. It needs no fp64 unless asked to."""

import torch

from vllm.model_executor.drafters.bigram import BigramHead, Shortlist, bigram_query
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path.inputs import (
    Anchors,
    DraftSampling,
    SelectedPath,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify import noise
from vllm.v1.worker.gpu.spec_decode.burst.verify.reference import clean, draft_logits


def _draw(
    scores: torch.Tensor,
    tokens: torch.Tensor,
    anchors: Anchors,
    depth: int,
    draws: DraftSampling,
) -> torch.Tensor:
    """Returns an index into each shortlist. Proposals are listed likeliest first."""
    slots, width = anchors.slots, draws.proposals.tokens.shape[2]
    x = draft_logits(scores[:, None], slots, draws.settings, width)[:, 0]
    gumbels = noise.draft_gumbel(
        draws.settings.seeds[slots, None],
        anchors.positions[:, None],
        slots.new_tensor(depth),
        tokens,
        draws.fp64,
    )
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :width]
    listed = (tokens.where(x > -torch.inf, -1).int(), x.softmax(1).nan_to_num())
    real, unused = slots >= 0, (0, width - order.shape[1])
    for table, values, filler in zip(draws.proposals, listed, (-1, 0), strict=True):
        rows = torch.nn.functional.pad(values.gather(1, order), unused, value=filler)
        table[slots[real], depth] = rows[real]
    return (x + gumbels).argmax(1)


def select_path(
    shortlist: Shortlist,
    bigram: BigramHead,
    anchors: Anchors,
    draws: DraftSampling | None,
    out: SelectedPath,
) -> None:
    count, length = len(anchors.slots), out.tokens.shape[1]
    rows = shortlist.rows.clamp(0, len(bigram.following) - 1)
    tokens = rows if shortlist.d2t is None else rows + shortlist.d2t[rows]
    token = anchors.tokens
    state = None
    for depth in range(length):
        at = slice(depth, count * length, length)
        row = bigram.previous[token.clamp(0, len(bigram.previous) - 1)].float()
        context = None if bigram.context is None else bigram.context[at]
        query, state = bigram_query(bigram, row, context, state)
        bias = (bigram.following[rows[at]].float() @ query[..., None])[..., 0]
        out.scores[at] = scores = clean(shortlist.logits[at] + bigram.scale * bias)
        if draws is None:
            place = scores.argmax(1)
        else:
            place = _draw(scores, tokens[at], anchors, depth, draws)
        token = tokens[at].gather(1, place[:, None])[:, 0]
        out.tokens[:count, depth] = token.where(anchors.slots >= 0, 0)
