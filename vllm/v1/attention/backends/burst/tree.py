"""Paged attention in which a request's last rows are a tree, and see their ancestors.

It serves every request with no more rows than a tree has, and leaves the others alone.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton

QUERIES = 64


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


@triton.jit
def _factor(ptr: tl.tensor, scale_ptr: tl.tensor) -> tl.tensor:
    factor = tl.full([], 1.0, tl.float32)
    if ptr.dtype.element_ty.primitive_bitwidth == 8:
        factor = tl.load(scale_ptr)
    return factor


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
    out_ptr: tl.tensor,  # out [tokens, heads, DIM]
    out_stride: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    NODES: tl.constexpr,
    GROUP: tl.constexpr,  # query heads of one KV head
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    request, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    start = tl.load(paged.query_starts + request).to(tl.int64)
    count = (tl.load(paged.query_starts + request + 1) - start).to(tl.int32)
    length = tl.load(paged.seq_lens + request)
    if (count > NODES) | (tl.program_id(2) * QUERIES >= count * GROUP):
        return
    query, channel = (
        tl.program_id(2) * QUERIES + tl.arange(0, QUERIES),
        tl.arange(0, LANES),
    )
    node = tl.minimum(query // GROUP, count - 1)
    slot, root = tl.load(trees.slots + request).to(tl.int64), length - count
    is_tree = slot >= 0
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    depth = tl.where(
        is_tree, tl.load(trees.depths + slot * NODES + node, is_tree, 0), node
    )
    chain = (tl.full([QUERIES], 2, tl.int64) << node.to(tl.int64)) - 1
    seen = tl.load(trees.ancestors + slot * NODES + node, is_tree, 0)
    seen = tl.where(is_tree, seen, chain)
    within = (kv_head * GROUP + query % GROUP)[:, None] * DIM + channel[None, :]
    rows = (start + node)[:, None]
    q = tl.load(q_ptr + rows * q_stride + within, channel[None, :] < DIM, 0.0).to(dtype)
    scale *= _factor(q_ptr, paged.q_scale) * _factor(paged.cache, paged.k_scale)

    top = tl.full([QUERIES], -1e30, tl.float32)
    mass, total = (
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES, LANES], tl.float32),
    )
    first = 0
    if WINDOW is not None:  # Earlier pages may have been given away.
        first = tl.maximum(root - WINDOW + 1, 0)
    for offset in range(first, length, KEYS):
        key = offset + tl.arange(0, KEYS)
        page = tl.load(
            paged.table + request * table_stride + key // PAGE, key < length, 0
        )
        entry = page.to(tl.int64) * page_stride + key % PAGE * entry_stride
        places = paged.cache + kv_head * head_stride + entry[:, None] + channel[None, :]
        exists = (key < length)[:, None] & (channel[None, :] < DIM)
        k = tl.load(places, exists, 0.0).to(dtype)
        v = tl.load(places + DIM, exists, 0.0).to(dtype)

        other = tl.minimum(tl.maximum(key - root, 0), NODES - 1)  # All see the root.
        visible = (seen[:, None] >> other[None, :].to(tl.int64) & 1 != 0) & (
            key < length
        )[None, :]
        if WINDOW is not None:
            theirs = tl.load(trees.depths + slot * NODES + other, is_tree, 0)
            theirs = tl.where(is_tree & (key > root), theirs, key - root)
            visible &= depth[:, None] - theirs[None, :] < WINDOW
        scores = tl.dot(q, k.T, input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mass, top = mass * fading + tl.sum(weights, 1), new_top
        total = tl.dot(
            weights.to(dtype), v, total * fading[:, None], input_precision="ieee"
        )

    total *= (_factor(paged.cache, paged.v_scale) / tl.maximum(mass, 1e-30))[:, None]
    wanted = (query < count * GROUP)[:, None] & (channel[None, :] < DIM)
    tl.store(out_ptr + rows * out_stride + within, total, wanted)


def tree_attention_triton(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    scale: float,
    window: int | None,
    out: torch.Tensor,
) -> None:
    (_, heads, dim), (_, kv_heads, page, _) = query.shape, paged.cache.shape
    assert query.stride()[1:] == out.stride()[1:] == (dim, 1)
    nodes, lanes = trees.depths.shape[1], max(triton.next_power_of_2(dim), 32)
    # Within the 99 KiB of shared memory that every card has.
    is_small = lanes * out.itemsize <= 256
    queries = QUERIES if lanes * out.itemsize <= 512 else 16
    tiles = triton.cdiv(nodes * heads // kv_heads, queries)
    _tree_attention_kernel[len(paged.query_starts) - 1, kv_heads, tiles](
        query,
        query.stride(0),
        paged,
        *paged.cache.stride()[:3],
        paged.table.stride(0),
        trees,
        out,
        out.stride(0),
        scale,
        WINDOW=window,
        NODES=nodes,
        GROUP=heads // kv_heads,
        PAGE=page,
        DIM=dim,
        LANES=lanes,
        QUERIES=queries,
        KEYS=64 if is_small else 32,
        num_stages=2,
    )


def tree_attention_reference(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    scale: float,
    window: int | None,
    out: torch.Tensor,
) -> None:
    def widened(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return (x.float() * factor if x.itemsize == 1 else x.float()).transpose(0, 1)

    page, starts = paged.cache.shape[2], paged.query_starts.tolist()
    for request, (start, end) in enumerate(pairwise(starts)):
        count, slot = end - start, int(trees.slots[request])
        if not 0 < count <= trees.depths.shape[1]:
            continue
        root = int(paged.seq_lens[request]) - count
        keys = torch.arange(
            max(root + 1 - (window or root + 1), 0), root + count, device=out.device
        )
        nodes = depths = keys[-count:] - root
        ancestors = (2 << nodes) - 1
        if slot >= 0:
            depths, ancestors = (
                trees.depths[slot, :count],
                trees.ancestors[slot, :count],
            )
        visible = (ancestors[:, None] >> (keys - root).clamp(min=0) & 1).bool()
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
) -> None:
    """A `window` counts a node's own position, which goes by its depth."""
    run = tree_attention_triton if query.is_cuda else tree_attention_reference
    run(query, paged, trees, scale, window, out)
