"""Paged attention in which a request's last rows are a tree, and see their ancestors.

Rows that are no tree are causal. A request with more than `max_rows` is left alone.
"""

from itertools import pairwise
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.split_kv import (
    END,
    FIRST_PART,
    QUERIES,
    SPANS,
    Geometry,
    SplitKVSchedule,
    join_splits,
    num_lanes,
)

LOG2_E = tl.constexpr(1.4426950408889634)
# Weights of up to two to this power can be summed in fp32 over any context.
HEADROOM = tl.constexpr(64)
# A span of this many keys starts from the latest keys' scores, so as not to run twice.
MIN_ANCHORED_SPAN = tl.constexpr(768)


class Trees(NamedTuple):
    """Node 0 is a request's newest token, and every node comes after its parent."""

    parents: torch.Tensor  # [slots, nodes] int32
    depths: torch.Tensor  # [slots, nodes] int32
    ancestors: torch.Tensor  # [slots, nodes] int64, a bit for each, itself included
    slots: torch.Tensor  # [requests] of this step, and -1 where the rows are a chain
    # A scalar: the node of each request's first row, if earlier ones are in the cache.
    first_node: torch.Tensor | None = None


class Paged(NamedTuple):
    cache: torch.Tensor  # [pages, KV heads, page size, key and value]
    table: torch.Tensor  # [requests, pages]
    query_starts: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests]
    # What FP8 queries, keys and values are multiplied by.
    q_scale: torch.Tensor
    k_scale: torch.Tensor
    v_scale: torch.Tensor


class Softmax(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [heads] the logit of a key that has no value


class Launch(NamedTuple):
    """This step's schedule, and the most rows of a request that the kernel takes."""

    shape: Geometry
    splits: SplitKVSchedule
    max_rows: int
    # A kernel that starts early reads the schedule while the launch before it runs,
    # so the first layer, which follows the schedule's own kernel, may not.
    may_start_early: bool = True


class _Sizes(NamedTuple):
    """The kernel's constants. The first two are 0 if the layer has none."""

    WINDOW: tl.constexpr
    SOFT_CAP: tl.constexpr  # for powers of two
    NODES: tl.constexpr
    REQUESTS: tl.constexpr
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr
    PAGE: tl.constexpr
    DIM: tl.constexpr
    LANES: tl.constexpr
    VALUE_DIM: tl.constexpr
    VALUE_LANES: tl.constexpr
    KEYS: tl.constexpr
    OVERLAP: tl.constexpr
    RESCALES: tl.constexpr


class _Strides(NamedTuple):
    q: int
    page: int
    head: int
    entry: int
    table: int
    out: int


@triton.jit
def load_scale(ptr: tl.tensor, scale_ptr: tl.tensor) -> tl.tensor:
    """Give what the elements at `ptr` are multiplied by, which is 1 unless in FP8."""
    factor = tl.full([], 1.0, tl.float32)
    if ptr.dtype.element_ty.primitive_bitwidth == 8:
        factor = tl.load(scale_ptr)
    return factor


@triton.jit
def load_first_node(trees: Trees) -> tl.tensor:
    first_node = 0
    if trees.first_node is not None:
        first_node = tl.load(trees.first_node)
    return first_node


@triton.jit
def _load_heads(
    heads: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, LANES)[None, :]
    x = tl.load(heads[:, None] + channel, exists[:, None] & (channel < DIM), 0.0)
    if heads.dtype.element_ty == tl.uint8:  # These bits are E4M3, which fp16 extends.
        bits = x.to(tl.uint16)
        bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True) * 256
    return x


@triton.jit
def _attend_tile(
    request: tl.tensor,
    q_ptr: tl.tensor,
    paged: Paged,
    trees: Trees,
    splits: SplitKVSchedule,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    strides: _Strides,
    scale: tl.tensor,
    S: _Sizes,
    TILE: tl.constexpr,
) -> None:
    """Attend from a tile of one KV head's queries, to one span of its keys."""
    own = splits.table + request
    index = tl.program_id(0) - tl.load(own + END * S.REQUESTS - 1, request > 0, 0)
    spans = tl.load(own + SPANS * S.REQUESTS)
    first_part = tl.load(own + FIRST_PART * S.REQUESTS)
    start = tl.load(paged.query_starts + request)
    count = tl.load(paged.query_starts + request + 1) - start
    first_node = load_first_node(trees)
    root = tl.load(paged.seq_lens + request) - count - first_node
    slot = tl.load(trees.slots + request).to(tl.int64)

    # The tiles of one span are neighbours, so that the L2 cache serves all but one.
    tiles = tl.cdiv(count * S.GROUP, TILE)
    tile, kv_head = index % tiles, index // tiles % S.KV_HEADS
    span, query = index // (tiles * S.KV_HEADS), tile * TILE + tl.arange(0, TILE)
    row, real = tl.minimum(query // S.GROUP, count - 1), query < count * S.GROUP
    node, head = first_node + row, kv_head * S.GROUP + query % S.GROUP
    lowest = 0
    if S.WINDOW > 0:  # Earlier pages may have been given away.
        lowest = tl.maximum(root - S.WINDOW + 1, 0)
    highest = root + first_node + tl.minimum(tl.cdiv((tile + 1) * TILE, S.GROUP), count)
    steps = tl.cdiv(highest - lowest, S.KEYS)
    first = lowest + span * steps // spans * S.KEYS
    end = tl.minimum(lowest + (span + 1) * steps // spans * S.KEYS, highest)
    is_tree, depths = slot >= 0, trees.depths + slot * S.NODES
    depth = tl.where(is_tree, tl.load(depths + node, is_tree, 0), node)
    seen = tl.load(trees.ancestors + slot * S.NODES + node, is_tree, -1)
    pages = paged.table + request.to(tl.int64) * strides.table
    cache = paged.cache + kv_head.to(tl.int64) * strides.head
    may_anchor: tl.constexpr = not (S.RESCALES or S.WINDOW > 0 or S.SOFT_CAP > 0)
    is_long = tl.minimum(end, root) - first >= MIN_ANCHORED_SPAN
    anchor = root - tl.arange(0, 16)
    its_page = tl.load(pages + anchor // S.PAGE, is_long, 0).to(tl.int64)
    anchors = cache + its_page * strides.page + anchor % S.PAGE * strides.entry
    await_inputs(S.OVERLAP)
    start_next(S.OVERLAP)

    dtype: tl.constexpr = out_ptr.dtype.element_ty
    rows = (start + row).to(tl.int64)
    q = _load_heads(q_ptr + rows * strides.q + head * S.DIM, real, S.DIM, S.LANES)
    q = q.to(dtype)
    scale *= load_scale(q_ptr, paged.q_scale) * load_scale(paged.cache, paged.k_scale)
    if S.SOFT_CAP > 0:
        before_cap = 2 * LOG2_E / S.SOFT_CAP * scale
        scale = S.SOFT_CAP
    peak = tl.full([TILE], -1e30, tl.float32)
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        sinks = tl.where(span == 0, sinks, float("-inf"))
        peak = tl.maximum(sinks, peak)
    if may_anchor and is_long:
        # A head may score recent keys far above old ones. Every query sees these, so
        # weights that vanish beside theirs do not matter in any span.
        latest = _load_heads(anchors, anchor >= 0, S.DIM, S.LANES).to(dtype)
        highs = tl.max(tl.dot(q, latest.T, input_precision="ieee"), 1)
        peak = tl.maximum(peak, highs * scale)
    top, mass = peak, tl.zeros([TILE], tl.float32)
    total = tl.zeros([TILE, S.VALUE_LANES], tl.float32)

    # bf16 has the range of fp32, so weights are taken relative to the first tile's
    # highest score, and the sums need no rescaling. If a later score is beyond the
    # headroom, the span runs once more, relative to the true peak. fp16 rescales.
    is_due = end > first
    while is_due:
        mass, total = tl.zeros_like(mass), tl.zeros_like(total)
        # Pages are looked up a tile ahead, so every stage can hold keys and values.
        # With a second loop for the masked tiles, ptxas would serialize the products.
        ahead = (first + tl.arange(0, S.KEYS)).to(tl.uint32)
        page = tl.load(pages + ahead // S.PAGE, ahead < end, 0)
        for offset in range(first, end, S.KEYS):
            key = offset + tl.arange(0, S.KEYS)
            within = (key.to(tl.uint32) % S.PAGE).to(tl.int32) * strides.entry
            entries = cache + page.to(tl.int64) * strides.page + within
            ahead = (key + S.KEYS).to(tl.uint32)
            page = tl.load(pages + ahead // S.PAGE, ahead < end, 0)
            k = _load_heads(entries, key < end, S.DIM, S.LANES).to(dtype)
            v = _load_heads(entries + S.DIM, key < end, S.VALUE_DIM, S.VALUE_LANES)
            scores = tl.dot(q, k.T, input_precision="ieee")
            if S.SOFT_CAP > 0:  # This is tanh.
                scores = 1 - 2 / (tl.exp2(scores * before_cap) + 1)
            if S.WINDOW > 0 or offset + S.KEYS > root:
                other = tl.minimum(tl.maximum(key - root, 0), S.NODES - 1)
                visible = seen[:, None] >> other[None, :].to(tl.int64) & 1 != 0
                visible &= (key - root)[None, :] <= node[:, None]
                if S.WINDOW > 0:
                    theirs = tl.load(depths + other, is_tree, 0)
                    theirs = tl.where(is_tree & (key > root), theirs, key - root)
                    visible &= depth[:, None] - theirs[None, :] < S.WINDOW
                scores = tl.where(visible, scores, float("-inf"))
            peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            if S.RESCALES:
                rescale, top = tl.exp2(top - peak), peak
                mass, total = mass * rescale, total * rescale[:, None]
            else:
                top = tl.where(offset == first, peak, top)
            weights = tl.exp2(scores * scale - top[:, None])
            mass += tl.sum(weights, 1)
            total = tl.dot(
                weights.to(dtype), v.to(dtype), total, input_precision="ieee"
            )
        is_due = tl.max(peak - top) > HEADROOM
    if sinks_ptr is not None:
        mass += tl.exp2(sinks - top)

    mass = tl.maximum(mass, 1e-30)
    total *= (load_scale(paged.cache, paged.v_scale) / mass)[:, None]
    channel = tl.arange(0, S.VALUE_LANES)[None, :]
    if spans == 1:
        outs = (out_ptr + rows * strides.out + head * S.VALUE_DIM)[:, None] + channel
        tl.store(outs, total, real[:, None] & (channel < S.VALUE_DIM))
    else:
        at = first_part + (row * (S.KV_HEADS * S.GROUP) + head) * spans + span
        tl.store(splits.masses + at, top + tl.log2(mass), real)
        tl.store(
            splits.parts + at[:, None] * S.VALUE_LANES + channel, total, real[:, None]
        )


@triton.jit
def _tree_attention_kernel(
    q_ptr: tl.tensor,  # [tokens, heads, DIM]
    paged: Paged,
    trees: Trees,
    splits: SplitKVSchedule,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,  # out [tokens, heads, VALUE_DIM]
    strides: _Strides,
    scale: tl.tensor,  # for powers of two
    S: _Sizes,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    ends = tl.load(splits.table + END * S.REQUESTS + tl.arange(0, S.REQUESTS))
    request = tl.sum((ends <= tl.program_id(0)).to(tl.int32))
    if request == S.REQUESTS:
        await_inputs(S.OVERLAP)
    elif (
        WIDE > NARROW and tl.load(splits.table + QUERIES * S.REQUESTS + request) == WIDE
    ):
        _attend_tile(
            request,
            q_ptr,
            paged,
            trees,
            splits,
            sinks_ptr,
            out_ptr,
            strides,
            scale,
            S,
            WIDE,
        )
    else:
        _attend_tile(
            request,
            q_ptr,
            paged,
            trees,
            splits,
            sinks_ptr,
            out_ptr,
            strides,
            scale,
            S,
            NARROW,
        )


def tree_attention_triton(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    softmax: Softmax,
    out: torch.Tensor,
    launch: Launch,
) -> None:
    (tokens, _, dim), shape, tiling = query.shape, launch.shape, launch.shape.tiling
    assert query.stride()[1:] == (dim, 1) and out.stride()[1:] == (shape.value_dim, 1)
    overlaps = overlap_options(out.device)["OVERLAP"]
    options = {"launch_pdl": True} if overlaps and launch.may_start_early else {}
    sizes = (
        shape.window or 0,
        (softmax.soft_cap or 0) * LOG2_E.value,
        trees.depths.shape[1],
        launch.splits.table.shape[1],
        shape.kv_heads,
        shape.group,
        paged.cache.shape[2],
        dim,
        num_lanes(dim),
        shape.value_dim,
        num_lanes(shape.value_dim),
        tiling.keys,
        overlaps,
        out.dtype == torch.float16,
    )
    strides = query.stride(0), *paged.cache.stride()[:3], paged.table.stride(0)
    tiles = tokens * shape.group // tiling.queries + len(paged.query_starts) - 1
    _tree_attention_kernel[(tiles * shape.kv_heads + tiling.programs,)](
        query,
        paged,
        trees,
        launch.splits,
        softmax.sinks,
        out,
        _Strides._make((*strides, out.stride(0))),
        softmax.scale * LOG2_E.value,
        _Sizes(*map(tl.constexpr, sizes)),
        tiling.queries,
        tiling.wide_queries,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **options,
    )
    join_splits(launch.splits, paged.query_starts, shape, out)


def tree_attention_reference(
    query: torch.Tensor,
    paged: Paged,
    trees: Trees,
    softmax: Softmax,
    out: torch.Tensor,
    launch: Launch,
) -> None:
    def widened(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        """[rows, heads, dim] becomes [KV heads, group, rows, dim]."""
        x = x.float() * factor if x.itemsize == 1 else x.float()
        return x.transpose(0, 1).unflatten(0, (launch.shape.kv_heads, -1))

    page, starts = paged.cache.shape[2], paged.query_starts.tolist()
    window, first_node = launch.shape.window, int(trees.first_node or 0)
    for request, (start, end) in enumerate(pairwise(starts)):
        count, slot = end - start, int(trees.slots[request])
        if not 0 < count <= launch.max_rows:
            continue
        length = int(paged.seq_lens[request])
        root = length - count - first_node
        lowest = max(root + 1 - window, 0) if window else 0
        keys = torch.arange(lowest, length, device=out.device)
        depths = nodes = keys - root  # These are negative in the context.
        visible = nodes <= nodes[-count:, None]
        if slot >= 0:
            seen = trees.ancestors[slot, nodes[-count:], None]
            visible = (seen >> nodes.clamp(min=0) & 1).bool()
            depths = trees.depths[slot, nodes.clamp(min=0)] + nodes.clamp(max=0)
        if window:
            visible &= depths[-count:, None] - depths < window
        entries = paged.cache[paged.table[request, keys // page], :, keys % page]
        k, v = entries.tensor_split([query.shape[2]], 2)
        q = widened(query[start:end], paged.q_scale) * softmax.scale
        scores = (q.flatten(1, 2) @ widened(k, paged.k_scale)[:, 0].mT).view(
            -1, count, len(keys)
        )
        if cap := softmax.soft_cap:
            scores = (scores / cap).tanh() * cap
        scores.masked_fill_(~visible, -torch.inf)
        weights = scores.softmax(2)
        if softmax.sinks is not None:
            sinks = softmax.sinks[:, None, None]
            weights *= (scores.logsumexp(2, keepdim=True) - sinks).sigmoid()
        result = weights.view(len(q), -1, len(keys)) @ widened(v, paged.v_scale)[:, 0]
        out[start:end] = result.view(len(scores), count, -1).transpose(0, 1)


tree_attention = by_device(tree_attention_triton, tree_attention_reference)
