"""These stages stream the logits, with one program for each chunk of a row.

Programs start in order of depth. One that proves its row's draft rejected lowers
the request's `LAST`, and deeper rows that have not started then read nothing.
"""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import FP32_MAX, Proposals
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import columns as col
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.gumbel import (
    best_possible,
    draw,
    score,
    surely_above,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    NO_ID,
    Ratios,
    Sizes,
    Summary,
    Workspace,
    clean,
    draft_score,
    is_kept,
    load_float,
    load_logits,
    load_raw,
    request_row,
)


@triton.jit
def _is_needed(row: tl.tensor, depth: tl.tensor) -> tl.tensor:
    # The read is atomic, so that the whole program sees the same value.
    return depth <= tl.atomic_add(row + col.LAST, 0, sem="relaxed")


@triton.jit
def _reject(row: tl.tensor, depth: tl.tensor) -> None:
    if tl.load(row + col.ACCEPTED) < 0:
        tl.atomic_min(row + col.LAST, depth.to(tl.int64), sem="relaxed")


@triton.jit
def load_groups(
    logits: tl.tensor, chunk: tl.tensor, sizes: Sizes
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a chunk's raw logits as [groups, group], its token ids and group ids."""
    per_chunk: tl.constexpr = sizes.chunk // sizes.group
    group = chunk * per_chunk + tl.arange(0, per_chunk)
    ids = group[:, None] * sizes.group + tl.arange(0, sizes.group)[None, :]
    return load_raw(logits + ids, ids < sizes.vocab), ids, group


@triton.jit
def scan_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    work: Workspace,
    summary: Summary,  # None if no request needs it
    sizes: Sizes,
    SAMPLED_DRAFTS: tl.constexpr,
    FP64: tl.constexpr,
) -> None:
    """Finds a greedy row's best token, and summarizes a row that needs it."""
    chunk, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    depth = tl.program_id(2)
    row = request_row(work, request, sizes)
    kind, draft = tl.load(row + col.KIND), tl.load(row + col.DRAFTS + depth)
    logits = logits_ptr + (tl.load(row + col.FIRST_ROW) + depth) * logits_stride
    if not SAMPLED_DRAFTS:  # noqa: SIM102  (decided at compile time)
        if kind == col.UNFILTERED:
            return
    if not _is_needed(row, depth):
        return
    draft_logit = load_logits(logits + draft, draft >= 0)
    raw, ids, group = load_groups(logits, chunk, sizes)
    maxima = clean(tl.max(raw, 1))
    at = request * sizes.width + depth

    if kind == col.GREEDY:
        best, pick = tl.max(maxima), 0
        if best >= draft_logit:
            pick = tl.min(tl.where(clean(raw) == best, ids, NO_ID))
            if best > draft_logit:
                _reject(row, depth)
        tl.store(work.scores + at * sizes.chunks + chunk, best)
        tl.store(work.picks + at * sizes.chunks + chunk, pick)
    elif summary is not None:
        place, exists = at * sizes.groups + group, group < sizes.groups
        tl.store(summary.maxima + place, maxima, exists)
        by_mass = (load_float(row + col.TOP_P) < 1) & (tl.load(row + col.TOP_K) == 0)
        if by_mass | (kind == col.UNFILTERED):
            gaps = clean(raw) - tl.maximum(maxima, -FP32_MAX)[:, None]
            masses = tl.sum(tl.exp(gaps * (1 / load_float(row + col.TEMPERATURE))), 1)
            tl.store(summary.masses + place, masses, exists)
        if not SAMPLED_DRAFTS:
            # A likelier token survives any filter that the draft survives.
            best = tl.max(maxima)
            if (draft >= 0) & (best > draft_logit):
                pick = tl.min(tl.where(clean(raw) == best, ids, NO_ID))
                seed = tl.load(row + col.SEED)
                position = tl.load(row + col.ANCHOR) + depth
                temperature = load_float(row + col.TEMPERATURE)
                challenger = score(best, pick, seed, position, temperature, FP64)
                if surely_above(challenger, load_float(draft_score(row, depth, sizes))):
                    _reject(row, depth)


@triton.jit
def draw_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    work: Workspace,
    sizes: Sizes,
    FP64: tl.constexpr,
) -> None:
    """Draws the target's token in each row, for greedy drafts and no filter."""
    chunk, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    depth = tl.program_id(2)
    row = request_row(work, request, sizes)
    kind, to_beat = tl.load(row + col.KIND), load_float(draft_score(row, depth, sizes))
    logits = logits_ptr + (tl.load(row + col.FIRST_ROW) + depth) * logits_stride
    seed, position = tl.load(row + col.SEED), tl.load(row + col.ANCHOR) + depth
    temperature = load_float(row + col.TEMPERATURE)
    if kind != col.UNFILTERED:
        return
    if not _is_needed(row, depth):
        return
    first = chunk * sizes.chunk
    ids = first + tl.arange(0, sizes.chunk)
    raw = load_raw(logits + ids, ids < sizes.vocab)
    at = (request * sizes.width + depth) * sizes.chunks + chunk
    if not FP64:
        bound = best_possible(raw, ids, seed, position, temperature, sizes.chunk)
        if surely_above(to_beat, bound):
            tl.store(work.scores + at, float("-inf"))
            return
    best, pick = draw(clean(raw), ids, first, seed, position, temperature, FP64)
    tl.store(work.scores + at, best)
    tl.store(work.picks + at, pick)
    if surely_above(best, to_beat):
        _reject(row, depth)


@triton.jit
def resample_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    proposals: Proposals,
    work: Workspace,
    ratios: Ratios,
    sizes: Sizes,
    FP64: tl.constexpr,
) -> None:
    """Draws from the residual, in the one row where sampled drafts stop."""
    chunk, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = request_row(work, request, sizes)
    kind, depth = tl.load(row + col.KIND), tl.load(row + col.ACCEPTED)
    if (kind == col.GREEDY) | (tl.load(row + col.LAST) < 0):
        return
    at = request * sizes.width + depth
    logits = logits_ptr + (tl.load(row + col.FIRST_ROW) + depth) * logits_stride
    ids = chunk * sizes.chunk + tl.arange(0, sizes.chunk)
    x = load_logits(logits + ids, ids < sizes.vocab)
    if kind == col.FILTERED:
        kept = is_kept(x, ids, tl.load(ratios.edges + at), tl.load(ratios.cuts + at))
        x = tl.where(kept, x, float("-inf"))
        if tl.max(x) == float("-inf"):
            tl.store(work.scores + at * sizes.chunks + chunk, float("-inf"))
            return
    x /= load_float(row + col.TEMPERATURE)

    lane = tl.arange(0, sizes.candidates)
    shrink = tl.load(ratios.residual + request * sizes.candidates + lane)
    proposal = (tl.load(row + col.SLOT) * (sizes.width - 1) + depth) * sizes.candidates
    tokens = tl.load(proposals.tokens + proposal + lane, shrink < 0, -1)
    pending = (tokens >= 0) & (tokens // sizes.chunk == chunk)
    for _ in range(tl.sum(pending.to(tl.int32))):
        token = tl.min(tl.where(pending, tokens, NO_ID))
        x += tl.where(ids == token, tl.min(tl.where(tokens == token, shrink, 0.0)), 0.0)
        pending &= tokens != token

    seed, position = tl.load(row + col.SEED), tl.load(row + col.ANCHOR) + depth
    one = tl.full([], 1.0, tl.float32)
    best, pick = draw(x, ids, chunk * sizes.chunk, seed, position, one, FP64)
    tl.store(work.scores + at * sizes.chunks + chunk, best)
    tl.store(work.picks + at * sizes.chunks + chunk, pick)
