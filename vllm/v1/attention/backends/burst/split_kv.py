"""Split-KV for tree attention: a step's schedule, and the join of what was split.

A request has a program for each tile of its queries, KV head and span of its keys.
Spans are as short as gives every processor work, so a full batch has one a request.
The schedule is made on the device, once for all layers of one geometry.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import Card, by_device
from vllm.model_executor.kernels.burst.overlap import await_inputs, overlap_options
from vllm.triton_utils import tl, triton

# Rows of `SplitKVSchedule.table`.
END, QUERIES, SPANS, FIRST_PART, JOIN_END = (tl.constexpr(row) for row in range(5))
# One program joins a query's spans, 16 at a time, so their number is bounded.
MAX_SPANS, JOINED_SPANS = tl.constexpr(64), tl.constexpr(16)


class Tiling(NamedTuple):
    queries: int
    # A request with more queries and at least `wide_keys` keys has tiles of this many.
    wide_queries: int
    keys: int
    num_warps: int
    num_stages: int
    programs: int  # that the card runs at once
    # Below these numbers of keys, a join or a wide tile costs more than it saves.
    min_span: int = 256
    wide_keys: int = 2048


def choose_tiling(dim: int, itemsize: int, card: Card) -> Tiling:
    """The tiles for 16-bit heads on a large card were tuned on an H200."""
    head_bytes, is_large = num_lanes(dim) * itemsize, card.shared_bytes > 200 << 10
    if is_large and itemsize == 2 and head_bytes == 512:
        return Tiling(64, 128, 32, 8, 4, card.num_sms)
    keys = (16 << 10 if is_large else 8 << 10) // head_bytes
    queries, stages = (64, 3) if head_bytes <= 512 else (16, 1)
    return Tiling(queries, queries, min(max(keys, 16), 64), 4, stages, 2 * card.num_sms)


def num_lanes(dim: int) -> int:
    return max(triton.next_power_of_2(dim), 32)


class Geometry(NamedTuple):
    """What a schedule depends on: a layer's heads, its window and its tiles."""

    kv_heads: int
    group: int  # query heads of one KV head
    value_dim: int
    window: int | None  # It counts a node's own position, which goes by its depth.
    tiling: Tiling


class SplitKVSchedule(NamedTuple):
    # [5, requests]: the program after a request's last, the queries of its tiles, its
    # spans, its first place in `parts`, and the split queries up to its last.
    table: torch.Tensor
    # Each query of a request with several spans has a place for each of them.
    parts: torch.Tensor  # [places, lanes] the span's own attention output
    masses: torch.Tensor  # [places] the base-2 logarithm of its softmax denominator

    @classmethod
    def allocate(
        cls, shape: Geometry, requests: int, device: torch.device
    ) -> "SplitKVSchedule":
        size = triton.next_power_of_2(requests)
        table = torch.zeros(5, size, dtype=torch.int32, device=device)
        places = shape.tiling.programs * shape.tiling.wide_queries
        masses = table.new_empty(places, dtype=torch.float32)
        return cls(table, masses.new_empty(places, num_lanes(shape.value_dim)), masses)


@triton.jit(do_not_specialize=["requests", "max_rows"])
def _schedule_splits_kernel(
    starts_ptr: tl.tensor,  # [requests + 1]
    lengths_ptr: tl.tensor,  # [requests]
    table_ptr: tl.tensor,
    requests: tl.tensor,
    max_rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    WIDE_KEYS: tl.constexpr,
    MIN_SPAN: tl.constexpr,
    PROGRAMS: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    request = tl.arange(0, REQUESTS)
    exists = request < requests
    count = tl.load(starts_ptr + request + 1, exists, 0)
    count -= tl.load(starts_ptr + request, exists, 0)
    count = tl.where(count <= max_rows, count, 0)
    keys = tl.load(lengths_ptr + request, exists, 0)
    if WINDOW is not None:
        keys = tl.minimum(keys, count + (WINDOW - 1))
    queries = tl.where((count * GROUP > NARROW) & (keys >= WIDE_KEYS), WIDE, NARROW)
    tiles = tl.cdiv(count * GROUP, queries) * KV_HEADS
    even = tl.cdiv(tl.sum(tiles.to(tl.int64) * keys), PROGRAMS).to(tl.int32)
    spans = tl.minimum(tl.maximum(keys // tl.maximum(even, MIN_SPAN), 1), MAX_SPANS)
    split = tl.where(spans > 1, count * (GROUP * KV_HEADS), 0)
    own = table_ptr + request
    tl.store(own + END * REQUESTS, tl.cumsum(tiles * spans, 0))
    tl.store(own + QUERIES * REQUESTS, queries)
    tl.store(own + SPANS * REQUESTS, spans)
    tl.store(own + FIRST_PART * REQUESTS, tl.cumsum(split * spans, 0) - split * spans)
    tl.store(own + JOIN_END * REQUESTS, tl.cumsum(split, 0))


def schedule_splits_triton(
    starts: torch.Tensor,
    lengths: torch.Tensor,
    max_rows: int,
    shape: Geometry,
    table: torch.Tensor,
) -> None:
    _schedule_splits_kernel[(1,)](
        starts,
        lengths,
        table,
        len(starts) - 1,
        max_rows,
        KV_HEADS=shape.kv_heads,
        GROUP=shape.group,
        WINDOW=shape.window,
        NARROW=shape.tiling.queries,
        WIDE=shape.tiling.wide_queries,
        WIDE_KEYS=shape.tiling.wide_keys,
        MIN_SPAN=shape.tiling.min_span,
        PROGRAMS=shape.tiling.programs,
        REQUESTS=table.shape[1],
    )


def schedule_splits_reference(
    starts: torch.Tensor,
    lengths: torch.Tensor,
    max_rows: int,
    shape: Geometry,
    table: torch.Tensor,
) -> None:
    """A request with more than `max_rows` gets no program.

    Spans are rounded down, so the requests that are split never need a second wave of
    programs, and their parts always fit.
    """
    count, keys = starts.new_zeros(2, table.shape[1]).long()
    count[: len(starts) - 1], keys[: len(starts) - 1] = starts.diff(), lengths
    count *= count <= max_rows
    if shape.window:
        keys = keys.minimum(count + shape.window - 1)
    tiling = shape.tiling
    is_wide = (count * shape.group > tiling.queries) & (keys >= tiling.wide_keys)
    queries = torch.where(is_wide, tiling.wide_queries, tiling.queries)
    tiles = -(-count * shape.group // queries) * shape.kv_heads
    even = -(-int((tiles * keys).sum()) // tiling.programs)
    spans = (keys // max(even, tiling.min_span)).clamp(1, MAX_SPANS.value)
    split = count * shape.group * shape.kv_heads * (spans > 1)
    first_part = (split * spans).cumsum(0) - split * spans
    ends = (tiles * spans).cumsum(0)
    table.copy_(torch.stack([ends, queries, spans, first_part, split.cumsum(0)]))


schedule_splits = by_device(schedule_splits_triton, schedule_splits_reference)


@triton.jit
def _join_kernel(
    splits: SplitKVSchedule,
    starts_ptr: tl.tensor,  # [requests + 1]
    out_ptr: tl.tensor,  # out [tokens, HEADS, DIM]
    out_stride: tl.tensor,
    REQUESTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,  # It divides HEADS, so a block's queries are of one token.
    OVERLAP: tl.constexpr,
) -> None:
    ends = tl.load(splits.table + JOIN_END * REQUESTS + tl.arange(0, REQUESTS))
    num_queries, channel = tl.max(ends), tl.arange(0, LANES)
    await_inputs(OVERLAP)
    for index in range(
        tl.program_id(0) * BLOCK, num_queries, tl.num_programs(0) * BLOCK
    ):
        request = tl.sum((ends <= index).to(tl.int32))
        own = splits.table + request
        query = index - tl.load(own + JOIN_END * REQUESTS - 1, request > 0, 0)
        query += tl.arange(0, BLOCK)
        spans = tl.load(own + SPANS * REQUESTS)
        first = tl.load(own + FIRST_PART * REQUESTS) + query * spans
        row = (tl.load(starts_ptr + request) + query // HEADS).to(tl.int64)
        top, mass = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
        total = tl.zeros([BLOCK, LANES], tl.float32)
        for offset in range(0, spans, JOINED_SPANS):
            span = offset + tl.arange(0, JOINED_SPANS)[None, :]
            at, exists = first[:, None] + span, span < spans
            theirs = tl.load(splits.masses + at, exists, float("-inf"))
            places = splits.parts + at[:, :, None] * LANES + channel[None, None, :]
            parts = tl.load(places, exists[:, :, None], 0.0)
            new_top = tl.maximum(top, tl.max(theirs, 1))
            weights, rescale = (
                tl.exp2(theirs - new_top[:, None]),
                tl.exp2(top - new_top),
            )
            total = total * rescale[:, None] + tl.sum(parts * weights[:, :, None], 1)
            mass, top = mass * rescale + tl.sum(weights, 1), new_top
        outs = out_ptr + (row * out_stride + query % HEADS * DIM)[:, None]
        tl.store(outs + channel[None, :], total / mass[:, None], channel[None, :] < DIM)


def join_splits(
    splits: SplitKVSchedule, starts: torch.Tensor, shape: Geometry, out: torch.Tensor
) -> None:
    """Write the output of the requests that were split. It ends the GPU's attention."""
    (tokens, heads, dim), lanes = out.shape, splits.parts.shape[1]
    block = min(max(512 // lanes, 1), heads & -heads, 4)
    # Programs of this kernel are small, so more of them fit on the card.
    programs = min(tokens * heads // block, 2 * shape.tiling.programs)
    _join_kernel[(programs,)](
        splits,
        starts,
        out,
        out.stride(0),
        REQUESTS=splits.table.shape[1],
        HEADS=heads,
        DIM=dim,
        LANES=lanes,
        BLOCK=block,
        **overlap_options(out.device),
    )
