"""Multi-head latent attention (MLA) in which a request's last rows are a tree.

The queries have absorbed the keys' projection, so all heads read one cache entry for
each token: a latent and then a rotary part. The entry is the key, and its latent is
also the value. Rows that are no tree are causal.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import Card, by_device
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.split_kv import (
    END,
    FIRST_PART,
    SPANS,
    Geometry,
    SplitKVSchedule,
    Tiling,
    join_splits,
)
from vllm.v1.attention.backends.burst.tree import (
    LOG2_E,
    Trees,
    load_first_node,
    load_scale,
)

# A tile of wider entries would not fit in the shared memory of every card.
MAX_LATENT_SIZE, MAX_ROPE_SIZE = 512, 64


class Queries(NamedTuple):
    latent: torch.Tensor  # [tokens, heads, latent size]
    rope: torch.Tensor  # [tokens, heads, rotary size]
    scale: torch.Tensor  # what FP8 queries are multiplied by


class Latents(NamedTuple):
    cache: torch.Tensor  # [pages, page size, latent and rotary part]
    table: torch.Tensor  # [requests, pages]
    query_starts: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests]
    scale: torch.Tensor  # what FP8 entries are multiplied by


def takes_sizes(latent_size: int, rope_size: int) -> bool:
    """The kernel pads neither part, and a matrix product needs 16 channels."""
    return all(
        16 <= size <= limit and size == triton.next_power_of_2(size)
        for size, limit in ((latent_size, MAX_LATENT_SIZE), (rope_size, MAX_ROPE_SIZE))
    )


def latent_geometry(heads: int, latent_size: int, card: Card) -> Geometry:
    """The tiles are the largest that shared memory holds. They have not been timed."""
    queries = 32 if card.shared_bytes > 200 << 10 else 16
    # The page table's loads take some of the stages, which leaves two for entries.
    tiling = Tiling(queries, queries, 2 * queries, queries // 4, 5, card.num_sms)
    return Geometry(1, heads, latent_size, None, tiling)


@triton.jit
def _latent_attention_kernel(
    queries: Queries,
    latent_row_stride: tl.tensor,
    latent_head_stride: tl.tensor,
    rope_row_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    latents: Latents,
    page_stride: tl.tensor,
    entry_stride: tl.tensor,
    table_stride: tl.tensor,
    trees: Trees,
    splits: SplitKVSchedule,
    out_ptr: tl.tensor,  # out [tokens, HEADS, LATENT]
    scale: tl.tensor,  # for powers of two
    NODES: tl.constexpr,
    REQUESTS: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    LANES: tl.constexpr,  # of `splits.parts`
    ROPE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    ends = tl.load(splits.table + END * REQUESTS + tl.arange(0, REQUESTS))
    request = tl.sum((ends <= tl.program_id(0)).to(tl.int32))
    if request == REQUESTS:
        return
    own = splits.table + request
    index = tl.program_id(0) - tl.load(own + END * REQUESTS - 1, request > 0, 0)
    start = tl.load(latents.query_starts + request)
    count = tl.load(latents.query_starts + request + 1) - start
    first_node = load_first_node(trees)
    root = tl.load(latents.seq_lens + request) - count - first_node
    tiles = tl.cdiv(count * HEADS, QUERIES)
    tile, span, spans = index % tiles, index // tiles, tl.load(own + SPANS * REQUESTS)
    highest = (
        root + first_node + tl.minimum(tl.cdiv((tile + 1) * QUERIES, HEADS), count)
    )
    steps = tl.cdiv(highest, KEYS)
    first = span * steps // spans * KEYS
    end = tl.minimum((span + 1) * steps // spans * KEYS, highest)

    query = tile * QUERIES + tl.arange(0, QUERIES)
    node, head = first_node + tl.minimum(query // HEADS, count - 1), query % HEADS
    slot = tl.load(trees.slots + request).to(tl.int64)
    seen = tl.load(trees.ancestors + slot * NODES + node, slot >= 0, -1)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    row = (start + node - first_node).to(tl.int64)
    channel, rope_channel = tl.arange(0, LATENT)[None, :], tl.arange(0, ROPE)[None, :]
    at = row * latent_row_stride + head * latent_head_stride
    q = tl.load(queries.latent + at[:, None] + channel).to(dtype)
    at = row * rope_row_stride + head * rope_head_stride
    q_rope = tl.load(queries.rope + at[:, None] + rope_channel).to(dtype)
    cache_scale = load_scale(latents.cache, latents.scale)
    scale *= cache_scale * load_scale(queries.latent, queries.scale)

    pages = latents.table + request.to(tl.int64) * table_stride
    top, mass = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, LATENT], tl.float32)
    for offset in range(first, end, KEYS):
        key = offset + tl.arange(0, KEYS)
        stored = tl.minimum(key, end - 1)  # Keys past the end follow every row.
        page = tl.load(pages + stored // PAGE).to(tl.int64)
        entry = page * page_stride + stored % PAGE * entry_stride
        entries = latents.cache + entry[:, None]
        latent = tl.load(entries + channel).to(dtype)
        rope = tl.load(entries + LATENT + rope_channel).to(dtype)
        scores = tl.dot(q_rope, rope.T, input_precision="ieee")
        scores = tl.dot(q, latent.T, scores, input_precision="ieee") * scale
        if offset + KEYS > root:  # The context counts as the root, which all rows see.
            other = tl.minimum(tl.maximum(key - root, 0), NODES - 1)
            visible = seen[:, None] >> other[None, :].to(tl.int64) & 1 != 0
            visible &= (key - root)[None, :] <= node[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass, top = mass * rescale + tl.sum(weights, 1), new_top
        total = tl.dot(
            weights.to(dtype), latent, total * rescale[:, None], input_precision="ieee"
        )

    mass = tl.maximum(mass, 1e-30)  # A row may see none of a span's keys.
    total *= (cache_scale / mass)[:, None]
    out = out_ptr + ((row * HEADS + head) * LATENT)[:, None] + channel
    real = query < count * HEADS
    if spans == 1:
        tl.store(out, total, real[:, None])
    else:
        place = tl.load(own + FIRST_PART * REQUESTS) + query * spans + span
        tl.store(splits.masses + place, top + tl.log2(mass), real)
        tl.store(splits.parts + place[:, None] * LANES + channel, total, real[:, None])


def latent_attention_triton(
    queries: Queries,
    latents: Latents,
    trees: Trees,
    scale: float,
    out: torch.Tensor,
    shape: Geometry,
    splits: SplitKVSchedule,
) -> None:
    (tokens, heads, latent_size), tiling = out.shape, shape.tiling
    assert out.is_contiguous()
    assert queries.latent.stride(2) == queries.rope.stride(2) == 1
    tiles = tokens * heads // tiling.queries + len(latents.seq_lens)
    _latent_attention_kernel[(tiles + tiling.programs,)](
        queries,
        *queries.latent.stride()[:2],
        *queries.rope.stride()[:2],
        latents,
        *latents.cache.stride()[:2],
        latents.table.stride(0),
        trees,
        splits,
        out,
        scale * LOG2_E.value,
        NODES=trees.ancestors.shape[1],
        REQUESTS=splits.table.shape[1],
        HEADS=heads,
        PAGE=latents.cache.shape[1],
        LATENT=latent_size,
        LANES=splits.parts.shape[1],
        ROPE=queries.rope.shape[2],
        QUERIES=tiling.queries,
        KEYS=tiling.keys,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    join_splits(splits, latents.query_starts, shape, out)


def latent_attention_reference(
    queries: Queries,
    latents: Latents,
    trees: Trees,
    scale: float,
    out: torch.Tensor,
    shape: Geometry,
    splits: SplitKVSchedule,
) -> None:
    def widened(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return x.float() * factor if x.itemsize == 1 else x.float()

    q = torch.cat([widened(part, queries.scale) for part in queries[:2]], 2)
    page, starts = latents.cache.shape[1], latents.query_starts.tolist()
    for request, (start, end) in enumerate(pairwise(starts)):
        if not (count := end - start):
            continue
        length, slot = int(latents.seq_lens[request]), int(trees.slots[request])
        keys = torch.arange(length, device=out.device)
        nodes = (keys - (length - count - int(trees.first_node or 0))).clamp(min=0)
        visible = nodes <= nodes[-count:, None]
        if slot >= 0:
            visible = (trees.ancestors[slot, nodes[-count:], None] >> nodes & 1).bool()
        stored = latents.cache[latents.table[request, keys // page], keys % page]
        entries = widened(stored, latents.scale)
        scores = q[start:end] @ entries.T * scale
        weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(2)
        out[start:end] = weights @ entries[:, : out.shape[2]]


# `splits` must hold the schedule of exactly these requests.
latent_attention = by_device(latent_attention_triton, latent_attention_reference)
