"""One launch does QK norm, rotary embedding and the KV cache write of many layers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst.activations import FP8, FP8_MAX
from vllm.model_executor.kernels.burst.norm_rope import (
    HEADS_PER_PROGRAM,
    load_rotated,
    norm_rope_reference,
)
from vllm.model_executor.kernels.burst.overlap import await_inputs, overlap_options
from vllm.triton_utils import tl, triton


class Rotation(NamedTuple):
    q_weight: torch.Tensor  # [dim]
    k_weights: torch.Tensor  # [layers, dim]
    cos_sin: torch.Tensor  # [max positions, rotary]
    positions: torch.Tensor  # [tokens]
    eps: float
    neox: bool


class Destination(NamedTuple):
    """This is a layer's KV cache. In FP8, entries are divided by their scale."""

    cache: torch.Tensor  # [pages, heads, page size, key and value]
    slots: torch.Tensor  # [tokens] -1 writes nothing
    k_scale: torch.Tensor
    v_scale: torch.Tensor


@triton.jit
def _store(
    place: tl.tensor, x: tl.tensor, scale_ptr: tl.tensor, wanted: tl.tensor
) -> None:
    if place.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.clamp(x / tl.load(scale_ptr), -FP8_MAX, FP8_MAX)
    tl.store(place, x, wanted)


@triton.jit
def _cache_write_kernel(
    heads_ptr: tl.tensor,  # [layers, tokens, Q_HEADS + 2 * KV_HEADS, DIM]
    q_weight_ptr: tl.tensor,
    k_weights_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    eps: tl.tensor,
    NEOX: tl.constexpr,
    # The next four are tuples, with an entry for each layer.
    caches: tl.tensor,
    slots: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    entry_stride: tl.tensor,
    q_ptr: tl.tensor,  # out [tokens, Q_HEADS, DIM]
    q_scale_ptr: tl.tensor,
    value_factor: tl.tensor,
    PAGE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, layer = tl.program_id(0).to(tl.int64), tl.program_id(2)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    exists = (tl.arange(0, PAIRS)[None, :] < DIM // 2) & (head < Q_HEADS + KV_HEADS)
    is_q, is_k = exists & (head < Q_HEADS), exists & (head >= Q_HEADS)
    row = layer * tl.num_programs(0) + token
    source = heads_ptr + (row * (Q_HEADS + 2 * KV_HEADS) + head) * DIM
    await_inputs(OVERLAP)
    a, b, left, right = load_rotated(
        source,
        q_weight_ptr,
        k_weights_ptr + layer * DIM,
        cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY,
        eps,
        head < Q_HEADS,
        exists,
        DIM,
        ROTARY,
        NEOX,
        PAIRS,
    )
    c = tl.load(source + KV_HEADS * DIM + left, is_k, 0.0).to(tl.float32)
    d = tl.load(source + KV_HEADS * DIM + right, is_k, 0.0).to(tl.float32)
    if Q_HEADS > 0:
        query = q_ptr + (token * Q_HEADS + head) * DIM
        _store(query + left, a, q_scale_ptr, is_q)
        _store(query + right, b, q_scale_ptr, is_q)
    for index in tl.static_range(len(caches)):
        if layer == index:
            slot = tl.load(slots[index] + token).to(tl.int64)
            entry = slot // PAGE * page_stride + slot % PAGE * entry_stride
            key = caches[index] + entry + (head - Q_HEADS).to(tl.int64) * head_stride
            wanted = is_k & (slot >= 0)
            _store(key + left, a, k_scales[index], wanted)
            _store(key + right, b, k_scales[index], wanted)
            _store(key + DIM + left, c * value_factor, v_scales[index], wanted)
            _store(key + DIM + right, d * value_factor, v_scales[index], wanted)


def cache_write_triton(
    heads: torch.Tensor,
    rotation: Rotation,
    layers: Sequence[Destination],
    value_factor: float,
    q_scale: torch.Tensor | None,
) -> torch.Tensor:
    (_, tokens, count, dim), cache = heads.shape, layers[0].cache
    assert heads.is_contiguous() and cache.stride(3) == 1
    kv_heads = cache.shape[1]
    dtype = heads.dtype if q_scale is None else FP8
    queries = heads.new_empty(tokens, count - 2 * kv_heads, dim, dtype=dtype)
    grid = tokens, triton.cdiv(count - kv_heads, HEADS_PER_PROGRAM), len(layers)
    _cache_write_kernel[grid](
        heads,
        *rotation,
        *zip(*layers, strict=True),
        *cache.stride()[:3],
        queries,
        q_scale,
        float(value_factor),
        PAGE=cache.shape[2],
        Q_HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        DIM=dim,
        ROTARY=rotation.cos_sin.shape[1],
        HEADS=HEADS_PER_PROGRAM,
        PAIRS=triton.next_power_of_2(dim // 2),
        num_warps=2,
        **overlap_options(heads.device),
    )
    return queries


def cache_write_reference(
    heads: torch.Tensor,
    rotation: Rotation,
    layers: Sequence[Destination],
    value_factor: float,
    q_scale: torch.Tensor | None,
) -> torch.Tensor:
    def stored(
        x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        if dtype == FP8:
            x = (x / scale).clamp(-FP8_MAX.value, FP8_MAX.value)
        return x.to(dtype)

    _, count, page, _ = layers[0].cache.shape
    queries, keys = norm_rope_reference(
        heads[:, :, :-count].float(), *rotation[:4], count, rotation.eps, rotation.neox
    )
    values = heads[:, :, -count:].float() * value_factor
    for (cache, slots, k_scale, v_scale), k, v in zip(
        layers, keys, values, strict=True
    ):
        parts = stored(k, k_scale, cache.dtype), stored(v, v_scale, cache.dtype)
        slots = slots[: len(k)]
        real = slots[slots >= 0]
        cache[real // page, :, real % page] = torch.cat(parts, 2)[slots >= 0]
    if q_scale is None:
        return queries[0].to(heads.dtype)
    return stored(queries[0], q_scale, FP8)


def cache_write(
    heads: torch.Tensor,  # [layers, tokens, query, key and value heads, dim]
    rotation: Rotation,
    layers: Sequence[Destination],
    value_factor: float,
    q_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns a single layer's queries, in FP8 if they have a scale.

    With several layers there are no queries, and caches share shape, strides and dtype.
    """
    run = cache_write_triton if heads.is_cuda else cache_write_reference
    return run(heads, rotation, layers, value_factor, q_scale)
