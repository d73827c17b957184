"""Paged attention in which a request's last rows are a tree, and see their ancestors.

Rows that are no tree are causal. A request with more than `max_rows` is left alone.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst.overlap import await_inputs, can_overlap
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.split_kv import (
    END,
    FIRST_PART,
    SPAN,
    Geometry,
    SplitKVSchedule,
)

LOG2_E = 1.4426950408889634


class Trees(NamedTuple):
    """Node 0 is a request's newest token, and every node comes after its parent."""

    parents: torch.Tensor  # [slots, nodes] int32
    depths: torch.Tensor  # [slots, nodes] int32
    ancestors: torch.Tensor  # [slots, nodes] int64, a bit for each, itself included
    slots: torch.Tensor  # [requests] of this step, and -1 where the rows are a chain


class Paged(NamedTuple):
    cache: torch.Tensor  # [pages, KV heads, page size, key and value]
    table: torch.Tensor  # [requests, pages]
    query_starts: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests]
    # What FP8 queries, keys and values are multiplied by.
    q_scale: torch.Tensor
    k_scale: torch.Tensor
    v_scale: torch.Tensor


class Launch(NamedTuple):
    """This step's schedule, and the most rows of a request that the kernel takes."""

    shape: Geometry
    splits: SplitKVSchedule
    max_rows: int
    # A kernel that starts early reads the schedule while the launch before it runs,
    # so the first layer, which follows the schedule's own kernel, may not.
    may_start_early: bool = True


@triton.jit
def _factor(ptr: tl.tensor, scale_ptr: tl.tensor) -> tl.tensor:
    factor = tl.full([], 1.0, tl.float32)
    if ptr.dtype.element_ty.primitive_bitwidth == 8:
        factor = tl.load(scale_ptr)
    return factor


@triton.jit
def _join(
    splits: SplitKVSchedule,
    first: tl.tensor,
    step: tl.tensor,
    spans: tl.tensor,
    real: tl.tensor,  # [QUERIES]
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Join the spans in a fixed order, so it does not matter which ends last."""
    top, mass = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, LANES], tl.float32)
    for span in range(spans):
        at = (first + span * step) * QUERIES + tl.arange(0, QUERIES)
        theirs = tl.load(splits.masses + at, real, 0.0, cache_modifier=".cg")
        places = splits.parts + at[:, None] * LANES + tl.arange(0, LANES)[None, :]
        part = tl.load(places, real[:, None], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, theirs)
        weight, rescale = tl.exp2(theirs - new_top), tl.exp2(top - new_top)
        total = total * rescale[:, None] + part * weight[:, None]
        mass, top = mass * rescale + weight, new_top
    return total / mass[:, None]


@triton.jit
def _tree_attention_kernel(
    q_ptr: tl.tensor,  # [tokens, heads, DIM]
    q_stride: tl.tensor,
    paged: Paged,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    entry_stride: tl.tensor,
    table_stride: tl.tensor,
    trees: Trees,
    splits: SplitKVSchedule,
    out_ptr: tl.tensor,  # out [tokens, heads, DIM]
    out_stride: tl.tensor,
    scale: tl.tensor,  # for powers of two
    WINDOW: tl.constexpr,
    NODES: tl.constexpr,
    REQUESTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    ends = tl.load(splits.table + END * REQUESTS + tl.arange(0, REQUESTS))
    request = tl.sum((ends <= tl.program_id(0)).to(tl.int32))
    if request == REQUESTS:
        await_inputs(OVERLAP)
        return
    own = splits.table + request
    index = tl.program_id(0) - tl.load(own + END * REQUESTS - 1, request > 0, 0)
    span, part = tl.load(own + SPAN * REQUESTS), tl.load(own + FIRST_PART * REQUESTS)
    start = tl.load(paged.query_starts + request)
    count = tl.load(paged.query_starts + request + 1) - start
    root = tl.load(paged.seq_lens + request) - count
    slot = tl.load(trees.slots + request).to(tl.int64)

    tiles = tl.cdiv(count * GROUP, QUERIES)
    tile, kv_head = index % tiles, index // tiles % KV_HEADS
    query, channel = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, LANES)
    node, real = tl.minimum(query // GROUP, count - 1), query < count * GROUP
    lowest = 0
    if WINDOW is not None:  # Earlier pages may have been given away.
        lowest = tl.maximum(root - WINDOW + 1, 0)
    highest = root + tl.minimum(tl.cdiv((tile + 1) * QUERIES, GROUP), count)
    first = lowest + index // (tiles * KV_HEADS) * span
    end, spans = tl.minimum(first + span, highest), tl.cdiv(highest - lowest, span)
    is_tree = slot >= 0
    depth = tl.load(trees.depths + slot * NODES + node, is_tree, 0)
    depth = tl.where(is_tree, depth, node)
    seen = tl.load(trees.ancestors + slot * NODES + node, is_tree, -1)
    await_inputs(OVERLAP)
    if first >= highest:
        return

    dtype: tl.constexpr = out_ptr.dtype.element_ty
    within = (kv_head * GROUP + query % GROUP)[:, None] * DIM + channel[None, :]
    rows, inside = (start + node).to(tl.int64)[:, None], channel[None, :] < DIM
    q = tl.load(q_ptr + rows * q_stride + within, inside, 0.0).to(dtype)
    scale *= _factor(q_ptr, paged.q_scale) * _factor(paged.cache, paged.k_scale)
    pages = paged.table + request.to(tl.int64) * table_stride
    head = paged.cache + kv_head.to(tl.int64) * head_stride
    top, mass = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, LANES], tl.float32)
    for offset in range(first, end, KEYS):
        key = offset + tl.arange(0, KEYS)
        page = tl.load(pages + key // PAGE, key < end, 0).to(tl.int64)
        entry = page * page_stride + key % PAGE * entry_stride
        places, exists = head + entry[:, None] + channel[None, :], (key < end)[:, None]
        k = tl.load(places, exists & inside, 0.0).to(dtype)
        v = tl.load(places + DIM, exists & inside, 0.0).to(dtype)
        scores = tl.dot(q, k.T, input_precision="ieee") * scale
        if WINDOW is not None or offset + KEYS > root:
            other = tl.minimum(tl.maximum(key - root, 0), NODES - 1)
            visible = seen[:, None] >> other[None, :].to(tl.int64) & 1 != 0
            visible &= (key - root)[None, :] <= node[:, None]
            if WINDOW is not None:
                theirs = tl.load(trees.depths + slot * NODES + other, is_tree, 0)
                theirs = tl.where(is_tree & (key > root), theirs, key - root)
                visible &= depth[:, None] - theirs[None, :] < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass, top = mass * rescale + tl.sum(weights, 1), new_top
        total = tl.dot(
            weights.to(dtype), v, total * rescale[:, None], input_precision="ieee"
        )

    mass = tl.maximum(mass, 1e-30)
    total *= (_factor(paged.cache, paged.v_scale) / mass)[:, None]
    places, wanted = out_ptr + rows * out_stride + within, real[:, None] & inside
    if spans == 1:
        tl.store(places, total, wanted)
        return
    at = (part + index) * QUERIES + tl.arange(0, QUERIES)
    tl.store(splits.masses + at, top + tl.log2(mass), real)
    tl.store(
        splits.parts + at[:, None] * LANES + channel[None, :], total, real[:, None]
    )
    tl.debug_barrier()
    part += index % (tiles * KV_HEADS)
    if tl.atomic_add(splits.finished + part, 1) == spans - 1:
        tl.store(splits.finished + part, 0)
        joined = _join(splits, part, tiles * KV_HEADS, spans, real, QUERIES, LANES)
        tl.store(places, joined, wanted)


def choose_tiling(shape: Geometry, itemsize: int) -> dict[str, int]:
    """These were tuned on an H200. The page table's loads take two of the stages."""
    tile_bytes = 32 << 10 if shape.memory > 200 << 10 else 16 << 10
    keys = tile_bytes // (2 * shape.lanes * itemsize)
    return {"KEYS": min(max(keys, 16), 64), "num_stages": 5 if keys >= 16 else 2}


def tree_attention_triton(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    scale: float,
    window: int | None,
    out: torch.Tensor,
    launch: Launch,
) -> None:
    requests, nodes = len(paged.query_starts) - 1, trees.depths.shape[1]
    tokens, _, dim = query.shape
    assert query.stride()[1:] == out.stride()[1:] == (dim, 1)
    overlap = {"OVERLAP": can_overlap(out.device)}
    if overlap["OVERLAP"] and launch.may_start_early:
        overlap["launch_pdl"] = True
    shape = launch.shape
    tiles = tokens * shape.group // shape.queries + requests
    _tree_attention_kernel[(tiles * shape.kv_heads + shape.programs,)](
        query,
        query.stride(0),
        paged,
        *paged.cache.stride()[:3],
        paged.table.stride(0),
        trees,
        launch.splits,
        out,
        out.stride(0),
        scale * LOG2_E,
        WINDOW=window,
        NODES=nodes,
        REQUESTS=launch.splits.table.shape[1],
        KV_HEADS=shape.kv_heads,
        GROUP=shape.group,
        PAGE=paged.cache.shape[2],
        DIM=dim,
        LANES=shape.lanes,
        QUERIES=shape.queries,
        **choose_tiling(shape, out.itemsize),
        **overlap,
    )


def tree_attention_reference(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    scale: float,
    window: int | None,
    out: torch.Tensor,
    launch: Launch,
) -> None:
    def widened(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return (x.float() * factor if x.itemsize == 1 else x.float()).transpose(0, 1)

    page, starts = paged.cache.shape[2], paged.query_starts.tolist()
    for request, (start, end) in enumerate(pairwise(starts)):
        count, slot = end - start, int(trees.slots[request])
        if not 0 < count <= launch.max_rows:
            continue
        root = int(paged.seq_lens[request]) - count
        keys = torch.arange(
            max(root + 1 - (window or root + 1), 0), root + count, device=out.device
        )
        depths = keys[-count:] - root
        visible = keys - root <= depths[:, None]
        if slot >= 0:
            depths, seen = trees.depths[slot, :count], trees.ancestors[slot, :count]
            visible = (seen[:, None] >> (keys - root).clamp(min=0) & 1).bool()
        if window:
            visible &= (
                depths[:, None] - torch.cat([keys[:-count] - root, depths]) < window
            )
        k, v = paged.cache[paged.table[request, keys // page], :, keys % page].chunk(
            2, 2
        )
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            widened(query[start:end], paged.q_scale)[None],
            widened(k, paged.k_scale)[None],
            widened(v, paged.v_scale)[None],
            visible,
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


def tree_attention(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    scale: float,
    window: int | None,
    out: torch.Tensor,
    launch: Launch,
) -> None:
    """A `window` counts a node's own position, which goes by its depth."""
    run = tree_attention_triton if query.is_cuda else tree_attention_reference
    run(query, paged, trees, scale, window, out, launch)
