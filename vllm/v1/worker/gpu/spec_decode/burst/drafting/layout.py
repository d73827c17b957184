"""Lays out a draft pass from the target's batch, without asking the host.

A request's context is its accepted rows of the target's batch. Its block is the
newest token (the anchor) followed by masks, at the positions after the context.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton

NO_SLOT = tl.constexpr(-1)
CONTEXT_TILE = 256
MIN_LANES = 64  # So that one compiled kernel serves every size of batch.


class TargetStep(NamedTuple):
    """What the target has just run, and the verifier's verdict on it."""

    query_starts: torch.Tensor  # [requests + 1]
    positions: torch.Tensor  # [tokens]
    request_slots: torch.Tensor  # [requests]
    num_sampled: torch.Tensor  # [requests] 0 in the middle of a prefill
    num_rejected: torch.Tensor  # [requests]
    last_sampled: torch.Tensor  # [slots]
    next_prefill: torch.Tensor  # [slots]


class Pages(NamedTuple):
    """One KV-cache group. Page 0 is the null page, which is never written."""

    table: torch.Tensor  # [requests, pages]
    table_stride: int
    size: int  # tokens in a page
    stride: int  # cache slots from one page to the next


class Layout(NamedTuple):
    """Buffers at fixed addresses, which CUDA graphs read."""

    context_positions: torch.Tensor  # [tokens]
    context_slots: torch.Tensor  # [tokens]
    input_ids: torch.Tensor  # [blocks * width]
    positions: torch.Tensor  # [blocks * width]
    slots: torch.Tensor  # [blocks * width]
    is_padding: torch.Tensor  # [blocks * width]
    query_starts: torch.Tensor  # [blocks + 1]
    seq_lens: torch.Tensor  # [blocks]
    request_slots: torch.Tensor  # [blocks] -1 for padding and dummy requests


class Shape(NamedTuple):
    num_requests: int
    num_blocks: int  # at least `num_requests`; the rest is padding
    width: int
    longest_query: int
    context_rows: int  # rows past the batch, up to this many, are padding
    mask_token_id: int
    max_len: int
    is_dummy: bool  # a dummy batch has stale pages, and must write nothing


@triton.jit
def _cache_slots(
    pages: Pages, request: tl.tensor, positions: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    entry = request * pages.table_stride + positions // pages.size
    page = tl.load(pages.table + entry, wanted, 0).to(tl.int64)
    return tl.where(page > 0, page * pages.stride + positions % pages.size, NO_SLOT)


@triton.jit(do_not_specialize=["num_requests", "context_rows", "max_len", "is_real"])
def _lay_out_kernel(
    step: TargetStep,
    pages: Pages,
    out: Layout,
    num_requests: tl.tensor,
    context_rows: tl.tensor,
    mask_token_id: tl.tensor,
    max_len: tl.tensor,
    is_real: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    exists = request < num_requests
    writes = exists & (is_real != 0)
    start = tl.load(step.query_starts + request, exists, 0)
    end = tl.load(step.query_starts + request + 1, exists, 0)
    accepted_end = end - tl.load(step.num_rejected + request, exists, 0)

    row = start + tile * TILE + tl.arange(0, TILE)
    accepted = row < accepted_end
    position = tl.load(step.positions + row, accepted, 0)
    slot = _cache_slots(pages, request, position, accepted & writes)
    tl.store(out.context_positions + row, position, row < end)
    tl.store(out.context_slots + row, slot, row < end)
    if tile > 0:
        return

    lane = tl.arange(0, LANES)
    spare = tl.load(step.query_starts + num_requests) + request * LANES + lane
    tl.store(out.context_positions + spare, 0, spare < context_rows)
    tl.store(out.context_slots + spare, NO_SLOT, spare < context_rows)

    owner = tl.load(step.request_slots + request, exists, 0)
    anchor = tl.where(
        tl.load(step.num_sampled + request, exists, 0) > 0,
        tl.load(step.last_sampled + owner).to(tl.int32),
        tl.load(step.next_prefill + owner).to(tl.int32),
    )
    first = tl.load(step.positions + accepted_end - 1, exists, -1) + 1
    in_block, at = lane < WIDTH, request * WIDTH + lane
    fits = in_block & (first + lane < max_len)
    token = tl.where(exists & (lane == 0), anchor, mask_token_id)
    tl.store(out.input_ids + at, token, in_block)
    tl.store(out.positions + at, tl.minimum(first + lane, max_len - 1), in_block)
    block_slots = _cache_slots(pages, request, first + lane, fits & writes)
    tl.store(out.slots + at, block_slots, in_block)
    tl.store(out.is_padding + at, request >= num_requests, in_block)
    tl.store(out.query_starts + request, tl.minimum(request, num_requests) * WIDTH)
    tl.store(
        out.query_starts + request + 1, tl.minimum(request + 1, num_requests) * WIDTH
    )
    tl.store(
        out.seq_lens + request, tl.where(exists, tl.minimum(first + WIDTH, max_len), 0)
    )
    tl.store(out.request_slots + request, tl.where(writes, owner, -1))


def lay_out_triton(step: TargetStep, pages: Pages, out: Layout, shape: Shape) -> None:
    # Each block pads its share of the context rows, which a budget can make the larger.
    share = triton.cdiv(shape.context_rows, shape.num_blocks)
    lanes = triton.next_power_of_2(max(shape.width + 1, share, MIN_LANES))
    _lay_out_kernel[shape.num_blocks, triton.cdiv(shape.longest_query, CONTEXT_TILE)](
        step,
        pages,
        out,
        shape.num_requests,
        shape.context_rows,
        shape.mask_token_id,
        shape.max_len,
        int(not shape.is_dummy),
        WIDTH=shape.width,
        LANES=lanes,
        TILE=CONTEXT_TILE,
    )


def lay_out_reference(
    step: TargetStep, pages: Pages, out: Layout, shape: Shape
) -> None:
    count, width, device = shape.num_requests, shape.width, step.positions.device

    def cache_slots(request: int, positions: torch.Tensor) -> torch.Tensor:
        page = pages.table[request, positions // pages.size].long()
        slots = page * pages.stride + positions % pages.size
        return slots.where((page > 0) & (not shape.is_dummy), NO_SLOT.value)

    starts = step.query_starts[: count + 1].tolist()
    context, rows = max(starts[-1], shape.context_rows), shape.num_blocks * width
    out.context_positions[:context] = 0
    out.context_slots[:context] = NO_SLOT.value
    out.input_ids[:rows] = shape.mask_token_id
    out.positions[:rows] = torch.arange(rows, device=device) % width
    out.slots[:rows] = NO_SLOT.value
    out.is_padding[:rows] = torch.arange(rows, device=device) >= count * width
    blocks = torch.arange(shape.num_blocks + 1, device=device)
    out.query_starts[: shape.num_blocks + 1] = blocks.clamp(max=count) * width
    out.seq_lens[: shape.num_blocks] = 0
    out.request_slots[: shape.num_blocks] = -1

    for request, owner in enumerate(step.request_slots[:count].tolist()):
        end = starts[request + 1] - int(step.num_rejected[request])
        positions = step.positions[starts[request] : end]
        out.context_positions[starts[request] : end] = positions
        out.context_slots[starts[request] : end] = cache_slots(request, positions)

        at, first = request * width, int(positions[-1]) + 1
        newest = step.last_sampled if step.num_sampled[request] else step.next_prefill
        block = torch.arange(first, first + width, device=device)
        fitting = block[block < shape.max_len]
        out.input_ids[at] = newest.flatten()[owner]
        out.positions[at : at + width] = block.clamp(max=shape.max_len - 1)
        out.slots[at : at + len(fitting)] = cache_slots(request, fitting)
        out.seq_lens[request] = min(first + width, shape.max_len)
        out.request_slots[request] = -1 if shape.is_dummy else owner


lay_out = by_device(lay_out_triton, lay_out_reference)
