"""These stages work on a row that `scan` has summarized, with one program a row."""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import FP32_MAX, Proposals
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import columns as col
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.cutoff import (
    LONG_TILE,
    SHORT_TILE,
    find_cutoff,
    load_kept,
    load_masses,
    load_maxima,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    NO_ID,
    Ratios,
    Sizes,
    Summary,
    Workspace,
    is_kept,
    load_float,
    load_logits,
    request_row,
)


@triton.jit
def _request_cutoff(
    logits: tl.tensor, row: tl.tensor, summary: Summary, at: tl.tensor, sizes: Sizes
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    temperature, top_k = load_float(row + col.TEMPERATURE), tl.load(row + col.TOP_K)
    top_p, min_p = load_float(row + col.TOP_P), load_float(row + col.MIN_P)
    return find_cutoff(logits, summary, at, temperature, top_k, top_p, min_p, sizes)


@triton.jit
def _draw_kept(
    values: tl.tensor,
    tokens: tl.tensor,
    size: tl.tensor,
    edge: tl.tensor,
    cut: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    FP64: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    seed, position = tl.load(row + col.SEED), tl.load(row + col.ANCHOR) + depth
    temperature = load_float(row + col.TEMPERATURE)
    best, pick = tl.full([], float("-inf"), tl.float64 if FP64 else tl.float32), 0
    for start in range(0, size, TILE):
        x, ids = load_kept(values, tokens, start, size, edge, cut, TILE)
        score, index = gumbel_noised_argmax(
            x, ids, x >= edge, seed, position, temperature, False, FP64
        )
        if score > best:
            best, pick = score, tl.sum(tl.where(tl.arange(0, TILE) == index, ids, 0))
    return best, pick


@triton.jit
def filter_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    work: Workspace,
    summary: Summary,
    sizes: Sizes,
    FP64: tl.constexpr,
) -> None:
    """Draws the target's token in each row of filtered requests with greedy drafts."""
    request, depth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = request_row(work, request, sizes)
    if (tl.load(row + col.KIND) != col.FILTERED) | (depth > tl.load(row + col.LAST)):
        return
    at = request * sizes.width + depth
    logits = logits_ptr + (tl.load(row + col.FIRST_ROW) + depth) * logits_stride
    edge, cut, _, _, size = _request_cutoff(logits, row, summary, at, sizes)
    if size <= sizes.shortlist:
        values = summary.logits + at * sizes.shortlist
        tokens = summary.tokens + at * sizes.shortlist
        best, pick = _draw_kept(
            values, tokens, size, edge, cut, row, depth, FP64, SHORT_TILE
        )
    else:
        best, pick = _draw_kept(
            logits, None, sizes.vocab, edge, cut, row, depth, FP64, LONG_TILE
        )
    chunk = tl.arange(0, sizes.padded_chunks)
    place, exists = at * sizes.chunks + chunk, chunk < sizes.chunks
    tl.store(work.scores + place, best, exists)
    tl.store(work.picks + place, pick, exists)


@triton.jit
def target_probs_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary]
    logits_stride: tl.tensor,
    proposals: Proposals,
    work: Workspace,
    summary: Summary,
    ratios: Ratios,
    sizes: Sizes,
    FILTERS: tl.constexpr,  # whether any request of the batch has one
) -> None:
    """Finds the target's probability of each candidate of a sampled draft."""
    request, depth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = request_row(work, request, sizes)
    kind = tl.load(row + col.KIND)
    if (kind == col.GREEDY) | (depth > tl.load(row + col.LAST)):
        return
    at = request * sizes.width + depth
    logits = logits_ptr + (tl.load(row + col.FIRST_ROW) + depth) * logits_stride
    lane = tl.arange(0, sizes.candidates)
    proposal = (tl.load(row + col.SLOT) * (sizes.width - 1) + depth) * sizes.candidates
    drafted = tl.load(row + col.DRAFTS + depth) >= 0
    tokens = tl.load(proposals.tokens + proposal + lane, drafted, -1)
    x = load_logits(logits + tokens, (tokens >= 0) & (tokens < sizes.vocab))

    inv_temp = 1 / load_float(row + col.TEMPERATURE)
    edge, cut, top, mass = 0 * inv_temp - FP32_MAX, 0 * depth + NO_ID, 0.0, 0.0
    if kind != col.FILTERED:
        maxima, top = load_maxima(summary, at, sizes)
        mass = tl.sum(load_masses(summary, at, (maxima - top) * inv_temp, sizes))
    elif FILTERS:
        edge, cut, top, mass, _ = _request_cutoff(logits, row, summary, at, sizes)
        tl.store(ratios.edges + at, edge)
        tl.store(ratios.cuts + at, cut)
    probs = tl.where(
        is_kept(x, tokens, edge, cut), tl.exp((x - top) * inv_temp) / mass, 0.0
    )
    tl.store(ratios.probs + at * sizes.candidates + lane, probs)
