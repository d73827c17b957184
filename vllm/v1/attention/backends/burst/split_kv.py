"""The split-KV schedule of a step's tree attention, made once for all layers.

A request has a program for each tile of its queries, KV head and span of its keys.
Spans are as long as gives every processor work, so a full batch has one a request.
"""

from typing import Any, NamedTuple

import torch

from vllm.triton_utils import tl, triton

# Below this many keys, joining the spans costs more than it saves on an H200. It is a
# multiple of every tile of keys.
MIN_SPAN = tl.constexpr(256)
# One program joins a tile's spans in turn, so their number is bounded.
MAX_SPANS = tl.constexpr(16)
# Rows of `SplitKVSchedule.table`.
END, SPAN, FIRST_PART = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Geometry(NamedTuple):
    """A layer's heads, and the tiles that suit them."""

    kv_heads: int
    group: int  # query heads of one KV head
    queries: int
    lanes: int
    programs: int  # that the card runs at once
    memory: int = 99 << 10  # shared, of each processor. Every card has this much

    @classmethod
    def of(
        cls, heads: int, kv_heads: int, dim: int, itemsize: int, device: torch.device
    ) -> "Geometry":
        lanes = max(triton.next_power_of_2(dim), 32)
        queries = 64 if lanes * itemsize <= 512 else 16
        shape = cls(kv_heads, heads // kv_heads, queries, lanes, 16)
        if device.type != "cuda":
            return shape
        card: Any = torch.cuda.get_device_properties(device)
        return shape._replace(
            programs=2 * card.multi_processor_count,
            memory=card.shared_memory_per_block_optin,
        )


class SplitKVSchedule(NamedTuple):
    # [3, requests]: the program after a request's last, the keys of its spans, and
    # its first place in `parts`.
    table: torch.Tensor
    # What each span of a request with several leaves for the last to finish.
    parts: torch.Tensor  # [2 * programs, queries, lanes]
    masses: torch.Tensor  # [2 * programs, queries] their logarithms
    finished: torch.Tensor  # [2 * programs] spans so far, and 0 between launches

    @classmethod
    def allocate(
        cls, shape: Geometry, requests: int, device: torch.device
    ) -> "SplitKVSchedule":
        num_parts, size = 2 * shape.programs, triton.next_power_of_2(requests)
        table = torch.zeros(3, size, dtype=torch.int32, device=device)
        masses = table.new_empty(num_parts, shape.queries, dtype=torch.float32)
        parts = masses.new_empty(*masses.shape, shape.lanes)
        return cls(table, parts, masses, table.new_zeros(num_parts))


@triton.jit(do_not_specialize=["requests", "max_rows"])
def _schedule_splits_kernel(
    starts_ptr: tl.tensor,  # [requests + 1]
    lengths_ptr: tl.tensor,  # [requests]
    table_ptr: tl.tensor,
    requests: tl.tensor,
    max_rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    PROGRAMS: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    request = tl.arange(0, REQUESTS)
    exists = request < requests
    count = tl.load(starts_ptr + request + 1, exists, 0)
    count -= tl.load(starts_ptr + request, exists, 0)
    length = tl.load(lengths_ptr + request, exists, 0)
    tiles = tl.where(count <= max_rows, tl.cdiv(count * GROUP, QUERIES) * KV_HEADS, 0)
    even = tl.cdiv(tl.sum(tiles.to(tl.int64) * length), PROGRAMS).to(tl.int32)
    span = tl.maximum(tl.maximum(even, tl.cdiv(length, MAX_SPANS)), 1)
    span = tl.cdiv(span, MIN_SPAN) * MIN_SPAN
    programs = tiles * tl.cdiv(length, span)
    parts = tl.where(length > span, programs, 0)
    tl.store(table_ptr + END * REQUESTS + request, tl.cumsum(programs, 0))
    tl.store(table_ptr + SPAN * REQUESTS + request, span)
    tl.store(table_ptr + FIRST_PART * REQUESTS + request, tl.cumsum(parts, 0) - parts)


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
        QUERIES=shape.queries,
        PROGRAMS=shape.programs,
        REQUESTS=table.shape[1],
    )


def schedule_splits_reference(
    starts: torch.Tensor,
    lengths: torch.Tensor,
    max_rows: int,
    shape: Geometry,
    table: torch.Tensor,
) -> None:
    count, length = starts.new_zeros(2, table.shape[1]).long()
    count[: len(starts) - 1], length[: len(starts) - 1] = starts.diff(), lengths
    tiles = -(-count * shape.group // shape.queries) * shape.kv_heads
    tiles *= count <= max_rows
    even = max(-(-int((tiles * length).sum()) // shape.programs), 1)
    span = (-(-length // MAX_SPANS.value)).clamp(min=even)
    span += -span % MIN_SPAN.value
    programs = tiles * -(-length // span)
    parts = programs * (length > span)
    table.copy_(torch.stack([programs.cumsum(0), span, parts.cumsum(0) - parts]))


def schedule_splits(
    starts: torch.Tensor,
    lengths: torch.Tensor,
    max_rows: int,
    shape: Geometry,
    table: torch.Tensor,
) -> None:
    """A request with more than `max_rows` gets no program."""
    run = schedule_splits_triton if table.is_cuda else schedule_splits_reference
    run(starts, lengths, max_rows, shape, table)
