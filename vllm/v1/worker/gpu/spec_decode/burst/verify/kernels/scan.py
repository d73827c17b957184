"""The stages that stream logits, one program a chunk of a row.

Programs start in order of depth. One that proves its row's draft rejected lowers
the request's `LAST`, and deeper rows that have not started then read nothing.
"""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, murmur3_hash32
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import LOGIT_LIMIT, Proposals
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    ACCEPTED,
    ANCHOR,
    DRAFTS,
    FILTERED,
    FIRST_ROW,
    GREEDY,
    KIND,
    LAST,
    NO_ID,
    SEED,
    SLOT,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    UNFILTERED,
    Ratios,
    Sizes,
    Summary,
    Work,
    is_kept,
    load_float,
    load_logits,
    request_row,
)


@triton.jit
def _is_needed(row: tl.tensor, depth: tl.tensor) -> tl.tensor:
    # An atomic, so that the whole program sees one value while others lower it.
    return depth <= tl.atomic_add(row + LAST, 0, sem="relaxed")


@triton.jit
def _reject(row: tl.tensor, depth: tl.tensor) -> None:
    if tl.load(row + ACCEPTED) < 0:
        tl.atomic_min(row + LAST, depth.to(tl.int64), sem="relaxed")


@triton.jit
def _score(
    row: tl.tensor, depth: tl.tensor, token: tl.tensor, x: tl.tensor, FP64: tl.constexpr
) -> tl.tensor:
    """One token's logit, after temperature and the target's noise."""
    lane = tl.zeros([1], tl.int32)
    seed, position = tl.load(row + SEED), tl.load(row + ANCHOR) + depth
    temperature = load_float(row + TEMPERATURE)
    score, _ = gumbel_noised_argmax(
        x + lane, token + lane, lane == 0, seed, position, temperature, False, FP64
    )
    return score


@triton.jit
def _surely_above(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """By more than two kernels' rounding of the same score can differ."""
    return a - 1e-5 * tl.abs(a) - 1e-4 > b


@triton.jit
def load_groups(
    logits: tl.tensor, chunk: tl.tensor, sizes: Sizes
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk as [groups, group], with its token ids and group ids."""
    per_chunk: tl.constexpr = sizes.chunk // sizes.group
    group = chunk * per_chunk + tl.arange(0, per_chunk)
    ids = group[:, None] * sizes.group + tl.arange(0, sizes.group)[None, :]
    return load_logits(logits + ids, ids < sizes.vocab), ids, group


@triton.jit
def scan_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    work: Work,
    summary: Summary,  # None if no request needs it
    sizes: Sizes,
    RATIO: tl.constexpr,
    FP64: tl.constexpr,
) -> None:
    """Finds a greedy row's best token, and summarizes a row that needs it."""
    chunk, request, depth = (
        tl.program_id(0),
        tl.program_id(1).to(tl.int64),
        tl.program_id(2),
    )
    row = request_row(work, request, sizes)
    kind, draft = tl.load(row + KIND), tl.load(row + DRAFTS + depth)
    logits = logits_ptr + (tl.load(row + FIRST_ROW) + depth) * logits_stride
    if not RATIO:  # noqa: SIM102  (decided at compile time)
        if kind == UNFILTERED:
            return
    if not _is_needed(row, depth):
        return
    bar = load_logits(logits + draft, draft >= 0)
    x, ids, group = load_groups(logits, chunk, sizes)
    maxima = tl.max(x, 1)
    at = request * sizes.width + depth

    if kind == GREEDY:
        best, pick = tl.max(maxima), 0
        if best >= bar:
            pick = tl.min(tl.where(x == best, ids, NO_ID))
            if best > bar:
                _reject(row, depth)
        tl.store(work.scores + at * sizes.chunks + chunk, best)
        tl.store(work.picks + at * sizes.chunks + chunk, pick)
    elif summary is not None:
        place, exists = at * sizes.groups + group, group < sizes.groups
        tl.store(summary.maxima + place, maxima, exists)
        by_mass = (load_float(row + TOP_P) < 1) & (tl.load(row + TOP_K) == 0)
        if by_mass | (kind == UNFILTERED):
            gaps = x - tl.maximum(maxima, -LOGIT_LIMIT)[:, None]
            masses = tl.sum(tl.exp(gaps * (1 / load_float(row + TEMPERATURE))), 1)
            tl.store(summary.masses + place, masses, exists)
        if not RATIO:
            # A likelier token survives any filter that the draft survives.
            best = tl.max(maxima)
            if (draft >= 0) & (best > bar):
                pick = tl.min(tl.where(x == best, ids, NO_ID))
                rival = _score(row, depth, pick, best, FP64)
                if _surely_above(rival, _score(row, depth, draft, bar, FP64)):
                    _reject(row, depth)


@triton.jit
def _may_reach(
    x: tl.tensor, ids: tl.tensor, seed: tl.tensor, position: tl.tensor, bar: tl.tensor
) -> tl.tensor:
    """Whether fp32 noise can lift some `x` to `bar`, found without a logarithm.

    The noise of a uniform u is at most -log(u), so it takes exp(x - bar) >= u.
    """
    bits = murmur3_hash32(seed, position, ids)
    at_most_u = ((bits >> 9) | 0x3F800000).to(tl.float32, bitcast=True) - 1
    low_bar = tl.maximum(bar - 1e-5 * tl.abs(bar) - 1e-3, -LOGIT_LIMIT)
    return tl.max(tl.exp(x - low_bar) - at_most_u) >= 0


@triton.jit
def draw_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    work: Work,
    sizes: Sizes,
    FP64: tl.constexpr,
) -> None:
    """Draws the target's token in each row, for greedy drafts and no filter."""
    chunk, request, depth = (
        tl.program_id(0),
        tl.program_id(1).to(tl.int64),
        tl.program_id(2),
    )
    row = request_row(work, request, sizes)
    kind, draft = tl.load(row + KIND), tl.load(row + DRAFTS + depth)
    logits = logits_ptr + (tl.load(row + FIRST_ROW) + depth) * logits_stride
    seed, position = tl.load(row + SEED), tl.load(row + ANCHOR) + depth
    temperature = load_float(row + TEMPERATURE)
    if kind != UNFILTERED:
        return
    if not _is_needed(row, depth):
        return
    ids = chunk * sizes.chunk + tl.arange(0, sizes.chunk)
    x = load_logits(logits + ids, ids < sizes.vocab)
    bar = _score(row, depth, draft, load_logits(logits + draft, draft >= 0), FP64)
    at = (request * sizes.width + depth) * sizes.chunks + chunk
    if not FP64:  # noqa: SIM102  (decided at compile time)
        if not _may_reach(x * (1 / temperature), ids, seed, position, bar):
            tl.store(work.scores + at, float("-inf"))
            return
    best, index = gumbel_noised_argmax(
        x, ids, ids < sizes.vocab, seed, position, temperature, False, FP64
    )
    tl.store(work.scores + at, best)
    tl.store(work.picks + at, chunk * sizes.chunk + index)
    if _surely_above(best, bar):
        _reject(row, depth)


@triton.jit
def resample_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    proposals: Proposals,
    work: Work,
    ratios: Ratios,
    sizes: Sizes,
    FP64: tl.constexpr,
) -> None:
    """Draws from the residual, in the one row where sampled drafts stop."""
    chunk, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = request_row(work, request, sizes)
    kind, depth = tl.load(row + KIND), tl.load(row + ACCEPTED)
    if (kind == GREEDY) | (tl.load(row + LAST) < 0):
        return
    at = request * sizes.width + depth
    logits = logits_ptr + (tl.load(row + FIRST_ROW) + depth) * logits_stride
    ids = chunk * sizes.chunk + tl.arange(0, sizes.chunk)
    x = load_logits(logits + ids, ids < sizes.vocab)
    if kind == FILTERED:
        kept = is_kept(x, ids, tl.load(ratios.edges + at), tl.load(ratios.cuts + at))
        x = tl.where(kept, x, float("-inf"))
        if tl.max(x) == float("-inf"):
            tl.store(work.scores + at * sizes.chunks + chunk, float("-inf"))
            return
    temperature = load_float(row + TEMPERATURE)
    x /= temperature

    lane = tl.arange(0, sizes.candidates)
    shrink = tl.load(ratios.residual + request * sizes.candidates + lane)
    proposal = (tl.load(row + SLOT) * (sizes.width - 1) + depth) * sizes.candidates
    tokens = tl.load(proposals.tokens + proposal + lane, shrink < 0, -1)
    pending = (tokens >= 0) & (tokens // sizes.chunk == chunk)
    for _ in range(tl.sum(pending.to(tl.int32))):
        token = tl.min(tl.where(pending, tokens, NO_ID))
        x += tl.where(ids == token, tl.min(tl.where(tokens == token, shrink, 0.0)), 0.0)
        pending &= tokens != token

    seed, position = tl.load(row + SEED), tl.load(row + ANCHOR) + depth
    best, index = gumbel_noised_argmax(
        x, ids, ids < sizes.vocab, seed, position, temperature, False, FP64, False
    )
    tl.store(work.scores + at * sizes.chunks + chunk, best)
    tl.store(work.picks + at * sizes.chunks + chunk, chunk * sizes.chunk + index)
