"""This stage counts the sampled drafts to accept, by the standard or block rule."""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import MIN_RESIDUAL, Proposals
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import columns as col
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    Ratios,
    Sizes,
    Workspace,
    acceptance_uniform,
    first_false,
    request_row,
)


@triton.jit
def decide_kernel(
    proposals: Proposals,
    work: Workspace,
    ratios: Ratios,
    sizes: Sizes,
    BLOCK: tl.constexpr,
    FP64: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    row = request_row(work, request, sizes)
    last, forced = tl.load(row + col.LAST), tl.load(row + col.ACCEPTED).to(tl.int32)
    if (tl.load(row + col.KIND) == col.GREEDY) | (last < 0):
        return
    depth, lane = tl.arange(0, sizes.padded_width), tl.arange(0, sizes.candidates)
    table = depth[:, None] * sizes.candidates + lane[None, :]
    drafted = depth[:, None] < last
    proposal = tl.load(row + col.SLOT) * (sizes.width - 1) * sizes.candidates + table
    tokens = tl.load(proposals.tokens + proposal, drafted, -1)
    q = tl.where(tokens >= 0, tl.load(proposals.probs + proposal, drafted, 0.0), 0.0)
    p = tl.load(
        ratios.probs + request * sizes.width * sizes.candidates + table, drafted, 0.0
    )

    is_draft = tokens == tl.load(row + col.DRAFTS + depth)[:, None]
    chance = tl.sum(tl.where(is_draft, q, 0.0), 1)
    # A draft that the drafter could not have drawn counts as no draft.
    length = first_false(chance > 0, depth)
    ratio = tl.where(
        depth < length, tl.sum(tl.where(is_draft, p, 0.0), 1) / chance, 0.0
    )
    q = tl.where(depth[:, None] < length, q, 0.0)

    seed, anchor = tl.load(row + col.SEED), tl.load(row + col.ANCHOR)
    weights = tl.full([sizes.padded_width], 1.0, tl.float32)
    if BLOCK:
        weight = 1.0
        for j in range(length):
            weight = tl.minimum(weight * tl.sum(tl.where(depth == j, ratio, 0.0)), 1.0)
            weights = tl.where(depth == j + 1, weight, weights)
        spare = tl.maximum(
            weights - tl.sum(tl.minimum(weights[:, None] * p, q), 1), 0.0
        )
        stop = tl.where(weights < 1, spare / (spare + (1 - weights)), 1.0)
        passed = acceptance_uniform(seed, anchor, depth - 1, FP64) <= stop
        accepted = tl.max(tl.where(passed & (depth <= length), depth, 0))
    else:
        accepted = first_false(
            acceptance_uniform(seed, anchor, depth, FP64) <= ratio, depth
        )
    accepted = tl.where(forced < 0, accepted, forced)

    have = weights[:, None] * p
    remains = tl.where(have > 0, tl.maximum(1 - q / have, MIN_RESIDUAL), 1.0)
    residual = tl.sum(tl.where(depth[:, None] == accepted, remains, 0.0), 0)
    tl.store(ratios.residual + request * sizes.candidates + lane, tl.log(residual))
    tl.store(row + col.ACCEPTED, accepted)
