"""One launch selects the whole path, with one program for each request.

It scores only the bigrams that start with the token it has just chosen.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, spec_step_seed
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path.inputs import (
    Anchors,
    DraftSampling,
    SelectedPath,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    FP32_MAX,
    Proposals,
    SamplingTensors,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import clean
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import DRAFT_STREAM

SELECTOR = tl.constexpr(BigramKind.SELECTOR.value)
GATED = tl.constexpr(BigramKind.GATED.value)
RNN = tl.constexpr(BigramKind.RNN.value)
# A 2D tile has TILE elements, and a warp holds WARP_TILE. No sweep is on record.
TILE, WARP_TILE = 16384, 1024
# The table's rows lie far apart, so more of them are fetched at once.
TABLE_TILE = 4 * TILE


class Dims(NamedTuple):
    """These sizes are known when the kernel compiles. Padding is to a power of 2."""

    kind: tl.constexpr
    length: tl.constexpr
    vocab: tl.constexpr
    head_rows: tl.constexpr
    rank: tl.constexpr
    padded_rank: tl.constexpr
    size: tl.constexpr  # of a shortlist
    padded_size: tl.constexpr
    candidates: tl.constexpr  # candidates in a proposal, or 0 for greedy drafts
    weight_stride: tl.constexpr
    # Rows in a tile of the table, of a weight, and of a shortlist against itself.
    table_tile: tl.constexpr
    weight_tile: tl.constexpr
    compare_tile: tl.constexpr


@triton.jit
def _load_vector(start: tl.tensor, dims: Dims) -> tl.tensor:
    lane = tl.arange(0, dims.padded_rank)
    return tl.load(start + lane, lane < dims.rank, 0.0).to(tl.float32)


@triton.jit
def _products(
    matrix: tl.tensor,
    rows: tl.tensor,  # which rows, or None for the first COUNT
    vector: tl.tensor,
    dims: Dims,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns [PADDED] products of rows with `vector`, taken ROWS at a time."""
    column = tl.arange(0, dims.padded_rank)[None, :]
    tiles = tl.arange(0, PADDED // ROWS)[:, None]
    result = tl.zeros([PADDED // ROWS, ROWS], tl.float32)
    for start in range(0, COUNT, ROWS):
        row = tl.arange(0, ROWS) + start
        exists = row < COUNT
        if rows is not None:
            row = clamp_index(tl.load(rows + row, exists, 0), dims.head_rows)
        places = matrix + row[:, None] * STRIDE + column
        tile = tl.load(places, exists[:, None] & (column < dims.rank), 0.0)
        sums = tl.sum(tile.to(tl.float32) * vector[None, :], 1)
        result = tl.where(tiles * ROWS == start, sums[None, :], result)
    return tl.reshape(result, [PADDED])


@triton.jit
def clamp_index(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Clamps an index, which a placeholder token or a NaN row can put out of range."""
    return tl.minimum(tl.maximum(index.to(tl.int64), 0), SIZE - 1)


@triton.jit
def _mixed(
    bigram: BigramHead,
    context: tl.tensor,
    row: tl.tensor,
    state: tl.tensor,
    dims: Dims,
    PART: tl.constexpr,
) -> tl.tensor:
    """Returns one gate's input: context + W @ embedding (+ U @ state, for an RNN)."""
    total = _load_vector(context + PART * dims.rank, dims)
    total += _apply(bigram.from_previous, row, dims, PART)
    if dims.kind == RNN:
        total += _apply(bigram.from_state, state, dims, PART)
    return total


@triton.jit
def _apply(
    weight: tl.tensor, vector: tl.tensor, dims: Dims, PART: tl.constexpr
) -> tl.tensor:
    return _products(
        weight + PART * dims.rank * dims.weight_stride,
        None,
        vector,
        dims,
        dims.weight_stride,
        dims.rank,
        dims.padded_rank,
        dims.weight_tile,
    )


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x + x) * 2 - 1


@triton.jit
def _query(
    bigram: BigramHead, token: tl.tensor, state: tl.tensor, at: tl.tensor, dims: Dims
) -> tuple[tl.tensor, tl.tensor]:
    row = clamp_index(token, dims.vocab)
    query = _load_vector(bigram.previous + row * dims.rank, dims)
    if dims.kind == SELECTOR:
        query *= _load_vector(bigram.context + at * dims.rank, dims)
    if dims.kind == GATED:
        context = bigram.context + at * dims.rank
        query *= tl.sigmoid(_mixed(bigram, context, query, state, dims, 0))
    if dims.kind == RNN:
        context = bigram.context + at * 3 * dims.rank
        gate = tl.sigmoid(_mixed(bigram, context, query, state, dims, 0))
        update = _tanh(_mixed(bigram, context, query, state, dims, 1))
        query = _tanh(_mixed(bigram, context, query, state, dims, 2))
        state = update + gate * (state - update)
    return query, state


@triton.jit
def _propose(
    stored: tl.tensor,  # where the candidates' scores are in memory
    tokens: tl.tensor,
    slot: tl.tensor,
    depth: tl.tensor,
    settings: SamplingTensors,
    proposals: Proposals,
    dims: Dims,
) -> tuple[tl.tensor, tl.tensor]:
    """Filters and records a position's candidates. Returns logits and a kept mask."""
    temperature = tl.load(settings.temperature + slot)
    top_k = tl.minimum(tl.load(settings.top_k + slot), dims.candidates)
    top_k = tl.where(temperature == 0, 1, top_k)
    temperature = tl.where(temperature == 0, 1.0, temperature)

    # Triton may compute a sum twice, and round it differently. A score would then be
    # ranked behind itself, so both sides of each comparison are read from memory.
    tl.debug_barrier()
    lane = tl.arange(0, dims.padded_size)
    x = tl.load(stored + lane, lane < dims.size, float("-inf"))
    top = tl.maximum(tl.max(x), -FP32_MAX)

    # A candidate's place in the order, and the mass ahead of it, need no sort.
    place, ahead = tl.zeros(x.shape, tl.int32), tl.zeros(x.shape, tl.float32)
    for start in range(0, dims.size, dims.compare_tile):
        other = tl.arange(0, dims.compare_tile)[:, None] + start
        theirs = tl.load(stored + other, other < dims.size, float("-inf"))
        wins = tl.where(other < lane[None, :], theirs >= x, theirs > x)
        place += tl.sum(wins.to(tl.int32), 0)
        ahead += tl.sum(tl.where(wins, tl.exp((theirs - top) / temperature), 0.0), 0)

    logits = (x - top) / temperature
    weights = tl.exp(logits)
    kept = (place < top_k) & (x > float("-inf"))
    kept &= x - top >= temperature * tl.log(tl.load(settings.min_p + slot))
    top_p = tl.load(settings.top_p + slot)
    if top_p < 1:
        kept &= ahead < top_p * tl.sum(tl.where(kept, weights, 0.0))
    total = tl.maximum(tl.sum(tl.where(kept, weights, 0.0)), 1.0)

    first = (slot * dims.length + depth) * dims.candidates
    tl.store(proposals.tokens + first + place, tokens, kept)
    tl.store(proposals.probs + first + place, weights / total, kept)
    spare = tl.arange(0, dims.candidates)
    unused = spare >= tl.sum(kept.to(tl.int32))
    tl.store(proposals.tokens + first + spare, -1, unused)
    tl.store(proposals.probs + first + spare, 0.0, unused)
    return tl.where(kept, logits, float("-inf")), kept


@triton.jit
def _select_path_kernel(
    shortlist: Shortlist,
    bigram: BigramHead,
    anchors: Anchors,
    token_stride: tl.tensor,
    position_stride: tl.tensor,
    settings: SamplingTensors,  # None for greedy drafts
    proposals: Proposals,
    out: SelectedPath,
    dims: Dims,
    FP64: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0).to(tl.int64), tl.arange(0, dims.padded_size)
    slot, exists = tl.load(anchors.slots + request), lane < dims.size
    if slot < 0:
        for depth in range(dims.length):
            tl.store(out.tokens + request * dims.length + depth, 0)
        return
    token = tl.load(anchors.tokens + request * token_stride).to(tl.int64)
    state = tl.zeros([dims.padded_rank], tl.float32)
    for depth in range(dims.length):
        at = request * dims.length + depth
        query, state = _query(bigram, token, state, at, dims)
        rows = shortlist.rows + at * dims.size
        bias = _products(
            bigram.following,
            rows,
            query,
            dims,
            dims.rank,
            dims.size,
            dims.padded_size,
            dims.table_tile,
        )
        x = tl.load(shortlist.logits + at * dims.size + lane, exists, float("-inf"))
        x = clean(x + bias * bigram.scale)
        stored = out.scores + at * dims.size
        tl.store(stored + lane, x, exists)
        tokens = clamp_index(tl.load(rows + lane, exists, 0), dims.head_rows)
        if shortlist.d2t is not None:
            tokens += tl.load(shortlist.d2t + tokens)

        if settings is None:
            choice = tl.argmax(x, 0)
        else:
            x, kept = _propose(stored, tokens, slot, depth, settings, proposals, dims)
            anchor = tl.load(anchors.positions + request * position_stride)
            _, choice = gumbel_noised_argmax(
                x,
                tokens.to(tl.int32),
                kept,
                spec_step_seed(tl.load(settings.seeds + slot), depth),
                anchor + DRAFT_STREAM,
                tl.full([], 1.0, tl.float32),
                False,
                FP64,
            )
        token = tl.sum(tl.where(lane == choice, tokens, 0))
        tl.store(out.tokens + at, token)


def _dims(
    shortlist: Shortlist, bigram: BigramHead, length: int, candidates: int
) -> Dims:
    size, rank = shortlist.rows.shape[1], bigram.previous.shape[1]
    padded_size, padded_rank = map(triton.next_power_of_2, (size, rank))
    weight = bigram.from_previous
    sizes = dict(
        kind=bigram.kind.value,
        length=length,
        vocab=len(bigram.previous),
        head_rows=len(bigram.following),
        rank=rank,
        padded_rank=padded_rank,
        size=size,
        padded_size=padded_size,
        candidates=candidates,
        weight_stride=0 if weight is None else weight.stride(0),
        table_tile=min(padded_size, TABLE_TILE // padded_rank),
        weight_tile=min(padded_rank, TILE // padded_rank),
        compare_tile=min(padded_size, TILE // padded_size),
    )
    return Dims(**{name: tl.constexpr(value) for name, value in sizes.items()})


def select_path(
    shortlist: Shortlist,
    bigram: BigramHead,
    anchors: Anchors,
    draws: DraftSampling | None,
    out: SelectedPath,
) -> None:
    dense: list[torch.Tensor | None] = [*shortlist, *out, anchors.slots]
    dense += [bigram.previous, bigram.following, bigram.context]
    assert all(tensor is None or tensor.is_contiguous() for tensor in dense)
    settings, proposals, fp64 = draws or (None, None, False)
    candidates = proposals.tokens.shape[2] if proposals else 0
    dims = _dims(shortlist, bigram, out.tokens.shape[1], candidates)
    rows = dims.table_tile if bigram.from_previous is None else dims.weight_tile
    _select_path_kernel[(len(anchors.slots),)](
        shortlist,
        bigram._replace(kind=None, scale=float(bigram.scale)),  # type: ignore[arg-type]
        anchors,
        anchors.tokens.stride(0),
        anchors.positions.stride(0),
        settings,
        proposals,
        out,
        dims,
        fp64,
        num_warps=max(1, min(rows.value * dims.padded_rank.value, TILE) // WARP_TILE),
    )
