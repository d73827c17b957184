"""Scores a bigram head's candidates after each token that may be their parent.

A parent is one of the candidates of the position before, or the lookup's token there.
So one small table for each position covers every tree, and no table waits for another.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.drafters.bigram import (
    BigramHead,
    BigramKind,
    Shortlist,
    bigram_query,
)
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path.kernel import (
    GATED,
    SELECTOR,
    clamp_index,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    CHILDREN,
    Candidates,
)

# A program takes this much of the rank at a time, and `tl.dot` needs at least MIN_TILE.
# Larger tiles were not timed, but at 256 the compiler runs out of registers.
TILE, MIN_TILE = 64, 16


class BigramBlock(NamedTuple):
    """What a draft pass leaves for the planner. An RNN head has no such tables."""

    shortlist: Shortlist
    bigram: BigramHead
    anchors: torch.Tensor  # [requests] the token before the block, with any stride
    # [requests * K, fewer than CHILDREN] the shortlist's places that trees may use.
    places: torch.Tensor


class Dims(NamedTuple):
    """These sizes are known when the kernel compiles."""

    kind: tl.constexpr
    vocab: tl.constexpr
    head_rows: tl.constexpr
    rank: tl.constexpr
    size: tl.constexpr  # of a shortlist
    count: tl.constexpr  # of its places that are used
    weight_stride: tl.constexpr
    tile: tl.constexpr
    precision: tl.constexpr


@triton.jit
def _load_candidates(
    block: BigramBlock, at: tl.tensor, exists: tl.tensor, dims: Dims
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give a position's candidates: their rows of the head, tokens and logits."""
    lane, shortlist = tl.arange(0, CHILDREN), block.shortlist
    places = at * dims.size + tl.load(block.places + at * dims.count + lane, exists, 0)
    rows = clamp_index(tl.load(shortlist.rows + places, exists, 0), dims.head_rows)
    tokens = rows
    if shortlist.d2t is not None:
        tokens += tl.load(shortlist.d2t + rows)
    return rows, tokens, tl.load(shortlist.logits + places, exists, 0.0)


@triton.jit
def _load_tile(
    matrix: tl.tensor, starts: tl.tensor, first_column: tl.tensor, dims: Dims
) -> tl.tensor:
    column = first_column + tl.arange(0, dims.tile)[None, :]
    tile = tl.load(matrix + starts[:, None] + column, column < dims.rank, 0.0)
    return tile.to(tl.float32)


@triton.jit
def _add_products(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, dims: Dims
) -> tl.tensor:
    return tl.dot(left, tl.trans(right), total, input_precision=dims.precision)


@triton.jit
def _queries(
    bigram: BigramHead, parents: tl.tensor, at: tl.tensor, start: tl.tensor, dims: Dims
) -> tl.tensor:
    """Give the columns from `start` of each parent's query."""
    queries = _load_tile(bigram.previous, parents * dims.rank, start, dims)
    if dims.kind == SELECTOR or dims.kind == GATED:
        column = start + tl.arange(0, dims.tile)
        factors = tl.load(
            bigram.context + at * dims.rank + column, column < dims.rank, 0.0
        )
        factors = tl.broadcast_to(factors.to(tl.float32)[None, :], queries.shape)
        if dims.kind == GATED:
            outputs = tl.minimum(column, dims.rank - 1) * dims.weight_stride
            for inner in range(0, dims.rank, dims.tile):
                factors = _add_products(
                    factors,
                    _load_tile(bigram.previous, parents * dims.rank, inner, dims),
                    _load_tile(bigram.from_previous, outputs, inner, dims),
                    dims,
                )
            factors = tl.sigmoid(factors)
        queries *= factors
    return queries


@triton.jit
def _score_children_kernel(
    block: BigramBlock,
    anchor_stride: tl.tensor,
    found_ptr: tl.tensor,  # [requests, drafts] the lookup's tokens
    found_stride: tl.tensor,
    out: Candidates,
    dims: Dims,
) -> None:
    request, depth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at, lane = request * tl.num_programs(1) + depth, tl.arange(0, CHILDREN)
    exists, bigram = lane < dims.count, block.bigram
    rows, tokens, logits = _load_candidates(block, at, exists, dims)

    _, parents, _ = _load_candidates(block, at - 1, exists & (depth > 0), dims)
    found = tl.load(found_ptr + request * found_stride + depth - 1, depth > 0, 0)
    anchor = tl.load(block.anchors + request * anchor_stride).to(tl.int64)
    parents = tl.where(depth > 0, tl.where(exists, parents, found), anchor)
    parents = clamp_index(parents, dims.vocab)

    bias = tl.zeros([CHILDREN, CHILDREN], tl.float32)
    for start in range(0, dims.rank, dims.tile):
        bias = _add_products(
            bias,
            _queries(bigram, parents, at, start, dims),
            _load_tile(bigram.following, rows * dims.rank, start, dims),
            dims,
        )
    tl.store(out.tokens + at * dims.count + lane, tokens, exists)
    table = out.scores + (at * CHILDREN + lane[:, None]) * dims.count + lane[None, :]
    tl.store(table, logits[None, :] + bias * bigram.scale, exists[None, :])


def score_children_triton(block: BigramBlock, found: torch.Tensor) -> Candidates:
    shortlist, bigram, anchors, places = block
    dense = *shortlist, places, bigram.previous, bigram.following, bigram.context
    assert all(tensor is None or tensor.is_contiguous() for tensor in dense)
    grid, count = (len(anchors), len(places) // len(anchors)), places.shape[1]
    out = Candidates(
        places.new_empty(*grid, count),
        shortlist.logits.new_empty(*grid, CHILDREN.value, count),
    )
    rank, weight = bigram.previous.shape[1], bigram.from_previous
    sizes = dict(
        kind=bigram.kind.value,
        vocab=len(bigram.previous),
        head_rows=len(bigram.following),
        rank=rank,
        size=shortlist.rows.shape[1],
        count=count,
        weight_stride=0 if weight is None else weight.stride(0),
        tile=max(min(triton.next_power_of_2(rank), TILE), MIN_TILE),
        # TF32 has as many digits as a 16-bit table.
        precision="tf32" if bigram.previous.itemsize == 2 else "tf32x3",
    )
    bigram = bigram._replace(kind=None, scale=float(bigram.scale))  # type: ignore[arg-type]
    _score_children_kernel[grid](
        block._replace(bigram=bigram),
        anchors.stride(0),
        found,
        found.stride(0),
        out,
        Dims(**{name: tl.constexpr(value) for name, value in sizes.items()}),
    )
    return out


def score_children_reference(block: BigramBlock, found: torch.Tensor) -> Candidates:
    shortlist, bigram, anchors, places = block
    shape = len(anchors), len(places) // len(anchors)
    rows = shortlist.rows.gather(1, places).clamp(0, len(bigram.following) - 1)
    tokens = shortlist._replace(rows=rows).tokens.unflatten(0, shape)
    parents = tokens.new_empty(*shape, CHILDREN.value)
    parents[:, 0] = anchors[:, None]
    parents[:, 1:] = found[: shape[0], : shape[1] - 1, None]
    parents[:, 1:, : places.shape[1]] = tokens[:, :-1]
    previous = bigram.previous[parents.flatten(0, 1).clamp(0, len(bigram.previous) - 1)]
    context = None if bigram.context is None else bigram.context[:, None]
    queries, _ = bigram_query(bigram, previous.float(), context)
    bias = queries @ bigram.following[rows].float().mT
    scores = shortlist.logits.gather(1, places)[:, None] + bigram.scale * bias
    return Candidates(tokens, scores.unflatten(0, shape))


def score_children(block: BigramBlock, found: torch.Tensor) -> Candidates:
    """Give alternatives by parent. `found` has the lookup's tokens, at least K each."""
    assert block.bigram.kind != BigramKind.RNN
    run = score_children_triton if found.is_cuda else score_children_reference
    return run(block, found)
