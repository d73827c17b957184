"""These kernels sample drafts from the likeliest tokens, under a request's filters."""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, spec_step_seed
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    Proposals,
    SamplingTensors,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.cutoff import (
    LONG_TILE,
    SHORT_TILE,
    find_cutoff,
    load_kept,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.scan import load_groups
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import Sizes, Summary
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import DRAFT_STREAM


@triton.jit
def maxima_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    summary: Summary,
    sizes: Sizes,
) -> None:
    at = tl.program_id(1).to(tl.int64) * (sizes.width - 1) + tl.program_id(2)
    raw, _, group = load_groups(
        logits_ptr + at * logits_stride, tl.program_id(0), sizes
    )
    place = summary.maxima + at * sizes.groups + group
    tl.store(place, tl.max(raw, 1), group < sizes.groups)  # Its readers clean it.


@triton.jit
def _list_kept(
    values: tl.tensor,
    tokens: tl.tensor,
    size: tl.tensor,
    edge: tl.tensor,
    cut: tl.tensor,
    out_values: tl.tensor,
    out_tokens: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    count = 0
    for start in range(0, size, TILE):
        x, ids = load_kept(values, tokens, start, size, edge, cut, TILE)
        kept = (x >= edge).to(tl.int32)
        place = count + tl.cumsum(kept, 0) - 1
        tl.store(out_values + place, x, kept > 0)
        tl.store(out_tokens + place, ids, kept > 0)
        count += tl.sum(kept)
    return count


@triton.jit
def propose_kernel(
    logits_ptr: tl.tensor,  # [requests * K, vocabulary]
    logits_stride: tl.tensor,
    slots_ptr: tl.tensor,  # [requests]
    anchors_ptr: tl.tensor,  # [requests]
    anchors_stride: tl.tensor,
    depth_ptr: tl.tensor,  # None, or which draft a request's only row is for
    names_ptr: tl.tensor,  # None, or [requests * K, vocabulary] the token of each logit
    settings: SamplingTensors,
    summary: Summary,
    proposals: Proposals,
    drafts_ptr: tl.tensor,  # out [requests * K]
    sizes: Sizes,
    LENGTH: tl.constexpr,
    FP64: tl.constexpr,
) -> None:
    request, depth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at, slot = request * (sizes.width - 1) + depth, tl.load(slots_ptr + request)
    if slot < 0:
        tl.store(drafts_ptr + at, 0)
        return
    temperature = tl.load(settings.temperature + slot)
    top_k = tl.minimum(tl.load(settings.top_k + slot), sizes.candidates)
    top_k = tl.where(temperature == 0, 1, top_k)
    temperature = tl.where(temperature == 0, 1.0, temperature)
    top_p, min_p = tl.load(settings.top_p + slot), tl.load(settings.min_p + slot)
    logits = logits_ptr + at * logits_stride
    edge, cut, top, _, size = find_cutoff(
        logits, summary, at, temperature, top_k, top_p, min_p, sizes
    )

    if depth_ptr is not None:
        depth = tl.load(depth_ptr).to(tl.int32)
    proposal = (slot * LENGTH + depth) * sizes.candidates
    probs, chosen = proposals.probs + proposal, proposals.tokens + proposal
    if size <= sizes.shortlist:
        values = summary.logits + at * sizes.shortlist
        tokens = summary.tokens + at * sizes.shortlist
        count = _list_kept(values, tokens, size, edge, cut, probs, chosen, SHORT_TILE)
    else:
        count = _list_kept(
            logits, None, sizes.vocab, edge, cut, probs, chosen, LONG_TILE
        )
    tl.debug_barrier()
    lane = tl.arange(0, sizes.candidates)
    x = tl.load(probs + lane, lane < count, float("-inf"))
    ids = tl.load(chosen + lane, lane < count, -1)
    if names_ptr is not None:
        ids = tl.load(names_ptr + at * sizes.vocab + ids, lane < count, -1).to(tl.int32)
    tl.debug_barrier()

    weights = tl.exp((x - top) / temperature)
    tl.store(probs + lane, weights / tl.maximum(tl.sum(weights), 1.0))
    tl.store(chosen + lane, ids)
    seed = spec_step_seed(tl.load(settings.seeds + slot), depth)
    position = tl.load(anchors_ptr + request * anchors_stride) + DRAFT_STREAM
    _, index = gumbel_noised_argmax(
        x - top, ids, ids >= 0, seed, position, temperature, False, FP64
    )
    tl.store(drafts_ptr + at, tl.max(tl.where(lane == index, tl.maximum(ids, 0), 0)))
