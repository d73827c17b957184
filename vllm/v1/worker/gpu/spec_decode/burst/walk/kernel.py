"""The whole walk in one launch, with one program for each request.

It scores only the links that leave the token it has just chosen.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.drafters.links import LinkKind, Links, Shortlist
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax, spec_step_seed
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    FP32_MAX,
    Proposals,
    Settings,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import clean
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import DRAFT_STREAM
from vllm.v1.worker.gpu.spec_decode.burst.walk.inputs import Anchors, Draws, Path

SELECTOR = tl.constexpr(LinkKind.SELECTOR.value)
GATED = tl.constexpr(LinkKind.GATED.value)
RNN = tl.constexpr(LinkKind.RNN.value)
# Elements in one two-dimensional tile, and those of it that a warp holds.
TILE, WARP_TILE = 16384, 1024
# The table's rows lie far apart, so more of them are fetched at once.
TABLE_TILE = 4 * TILE


class Dims(NamedTuple):
    """Known when the kernel compiles. Lanes are a size rounded up to a power of 2."""

    kind: tl.constexpr
    length: tl.constexpr
    vocab: tl.constexpr
    head_rows: tl.constexpr
    rank: tl.constexpr
    rank_lanes: tl.constexpr
    size: tl.constexpr  # of a shortlist
    lanes: tl.constexpr
    listed: tl.constexpr  # places in a proposal
    weight_stride: tl.constexpr
    # Rows in a tile of the table, of a weight, and of a shortlist against itself.
    table_tile: tl.constexpr
    weight_tile: tl.constexpr
    rival_tile: tl.constexpr


@triton.jit
def _load_vector(start: tl.tensor, dims: Dims) -> tl.tensor:
    lane = tl.arange(0, dims.rank_lanes)
    return tl.load(start + lane, lane < dims.rank, 0.0).to(tl.float32)


@triton.jit
def _products(
    matrix: tl.tensor,
    rows: tl.tensor,  # which rows, or None for the first COUNT
    vector: tl.tensor,
    dims: Dims,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """[LANES] products of rows with `vector`, taken ROWS at a time."""
    column = tl.arange(0, dims.rank_lanes)[None, :]
    tiles = tl.arange(0, LANES // ROWS)[:, None]
    result = tl.zeros([LANES // ROWS, ROWS], tl.float32)
    for start in range(0, COUNT, ROWS):
        row = tl.arange(0, ROWS) + start
        exists = row < COUNT
        if rows is not None:
            row = _within(tl.load(rows + row, exists, 0), dims.head_rows)
        places = matrix + row[:, None] * STRIDE + column
        tile = tl.load(places, exists[:, None] & (column < dims.rank), 0.0)
        sums = tl.sum(tile.to(tl.float32) * vector[None, :], 1)
        result = tl.where(tiles * ROWS == start, sums[None, :], result)
    return tl.reshape(result, [LANES])


@triton.jit
def _within(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A prompt can hold placeholder ids, and a row of NaN can shortlist padding."""
    return tl.minimum(tl.maximum(index.to(tl.int64), 0), SIZE - 1)


@triton.jit
def _mixed(
    links: Links,
    context: tl.tensor,
    row: tl.tensor,
    state: tl.tensor,
    dims: Dims,
    PART: tl.constexpr,
) -> tl.tensor:
    """One part of c + W e + U state."""
    total = _load_vector(context + PART * dims.rank, dims)
    total += _apply(links.from_previous, row, dims, PART)
    if dims.kind == RNN:
        total += _apply(links.from_state, state, dims, PART)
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
        dims.rank_lanes,
        dims.weight_tile,
    )


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x + x) * 2 - 1


@triton.jit
def _query(
    links: Links, token: tl.tensor, state: tl.tensor, at: tl.tensor, dims: Dims
) -> tuple[tl.tensor, tl.tensor]:
    query = _load_vector(links.previous + _within(token, dims.vocab) * dims.rank, dims)
    if dims.kind == SELECTOR:
        query *= _load_vector(links.context + at * dims.rank, dims)
    if dims.kind == GATED:
        context = links.context + at * dims.rank
        query *= tl.sigmoid(_mixed(links, context, query, state, dims, 0))
    if dims.kind == RNN:
        context = links.context + at * 3 * dims.rank
        gate = tl.sigmoid(_mixed(links, context, query, state, dims, 0))
        update = _tanh(_mixed(links, context, query, state, dims, 1))
        query = _tanh(_mixed(links, context, query, state, dims, 2))
        state = update + gate * (state - update)
    return query, state


@triton.jit
def _propose(
    x: tl.tensor,
    stored: tl.tensor,  # where `x` is in memory
    tokens: tl.tensor,
    slot: tl.tensor,
    depth: tl.tensor,
    settings: Settings,
    proposals: Proposals,
    dims: Dims,
) -> tuple[tl.tensor, tl.tensor]:
    """Filters and records a position's candidates. Returns its logits, and the kept."""
    temperature = tl.load(settings.temperature + slot)
    top_k = tl.minimum(tl.load(settings.top_k + slot), dims.listed)
    top_k = tl.where(temperature == 0, 1, top_k)
    temperature = tl.where(temperature == 0, 1.0, temperature)
    top = tl.maximum(tl.max(x), -FP32_MAX)

    # A candidate's place in the order, and the mass ahead of it, need no sort.
    lane = tl.arange(0, dims.lanes)
    place, ahead = tl.zeros([dims.lanes], tl.int32), tl.zeros([dims.lanes], tl.float32)
    tl.debug_barrier()
    for start in range(0, dims.size, dims.rival_tile):
        rival = tl.arange(0, dims.rival_tile)[:, None] + start
        theirs = tl.load(stored + rival, rival < dims.size, float("-inf"))
        leads = tl.where(rival < lane[None, :], theirs >= x, theirs > x)
        place += tl.sum(leads.to(tl.int32), 0)
        ahead += tl.sum(tl.where(leads, tl.exp((theirs - top) / temperature), 0.0), 0)

    logits = (x - top) / temperature
    weights = tl.exp(logits)
    kept = (place < top_k) & (x > float("-inf"))
    kept &= x - top >= temperature * tl.log(tl.load(settings.min_p + slot))
    top_p = tl.load(settings.top_p + slot)
    if top_p < 1:
        kept &= ahead < top_p * tl.sum(tl.where(kept, weights, 0.0))
    total = tl.maximum(tl.sum(tl.where(kept, weights, 0.0)), 1.0)

    first = (slot * dims.length + depth) * dims.listed
    tl.store(proposals.tokens + first + place, tokens, kept)
    tl.store(proposals.probs + first + place, weights / total, kept)
    spare = tl.arange(0, dims.listed)
    unused = spare >= tl.sum(kept.to(tl.int32))
    tl.store(proposals.tokens + first + spare, -1, unused)
    tl.store(proposals.probs + first + spare, 0.0, unused)
    return tl.where(kept, logits, float("-inf")), kept


@triton.jit
def _walk_kernel(
    shortlist: Shortlist,
    links: Links,
    anchors: Anchors,
    token_stride: tl.tensor,
    position_stride: tl.tensor,
    settings: Settings,  # None for greedy drafts
    proposals: Proposals,
    out: Path,
    dims: Dims,
    FP64: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0).to(tl.int64), tl.arange(0, dims.lanes)
    slot, exists = tl.load(anchors.slots + request), lane < dims.size
    if slot < 0:
        for depth in range(dims.length):
            tl.store(out.tokens + request * dims.length + depth, 0)
        return
    token = tl.load(anchors.tokens + request * token_stride).to(tl.int64)
    state = tl.zeros([dims.rank_lanes], tl.float32)
    for depth in range(dims.length):
        at = request * dims.length + depth
        query, state = _query(links, token, state, at, dims)
        rows = shortlist.rows + at * dims.size
        bias = _products(
            links.following,
            rows,
            query,
            dims,
            dims.rank,
            dims.size,
            dims.lanes,
            dims.table_tile,
        )
        x = tl.load(shortlist.logits + at * dims.size + lane, exists, float("-inf"))
        x = clean(x + bias * links.scale)
        stored = out.scores + at * dims.size
        tl.store(stored + lane, x, exists)
        tokens = _within(tl.load(rows + lane, exists, 0), dims.head_rows)
        if shortlist.d2t is not None:
            tokens += tl.load(shortlist.d2t + tokens)

        if settings is None:
            choice = tl.argmax(x, 0)
        else:
            x, kept = _propose(
                x, stored, tokens, slot, depth, settings, proposals, dims
            )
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


def _dims(shortlist: Shortlist, links: Links, length: int, listed: int) -> Dims:
    size, rank = shortlist.rows.shape[1], links.previous.shape[1]
    lanes, rank_lanes = map(triton.next_power_of_2, (size, rank))
    weight = links.from_previous
    sizes = dict(
        kind=links.kind.value,
        length=length,
        vocab=len(links.previous),
        head_rows=len(links.following),
        rank=rank,
        rank_lanes=rank_lanes,
        size=size,
        lanes=lanes,
        listed=listed,
        weight_stride=0 if weight is None else weight.stride(0),
        table_tile=min(lanes, TABLE_TILE // rank_lanes),
        weight_tile=min(rank_lanes, TILE // rank_lanes),
        rival_tile=min(lanes, TILE // lanes),
    )
    return Dims(**{name: tl.constexpr(value) for name, value in sizes.items()})


def walk(
    shortlist: Shortlist,
    links: Links,
    anchors: Anchors,
    draws: Draws | None,
    out: Path,
) -> None:
    dense: list[torch.Tensor | None] = [*shortlist, *out, anchors.slots]
    dense += [links.previous, links.following, links.context]
    assert all(tensor is None or tensor.is_contiguous() for tensor in dense)
    settings, proposals, fp64 = draws or (None, None, False)
    listed = proposals.tokens.shape[2] if proposals else 0
    dims = _dims(shortlist, links, out.tokens.shape[1], listed)
    rows = dims.table_tile if links.from_previous is None else dims.weight_tile
    _walk_kernel[(len(anchors.slots),)](
        shortlist,
        links._replace(kind=None, scale=float(links.scale)),  # type: ignore[arg-type]
        anchors,
        anchors.tokens.stride(0),
        anchors.positions.stride(0),
        settings,
        proposals,
        out,
        dims,
        fp64,
        num_warps=max(1, min(rows.value * dims.rank_lanes.value, TILE) // WARP_TILE),
    )
