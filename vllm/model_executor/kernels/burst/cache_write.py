"""One launch does QK norm, rotary embedding and the KV cache write of many layers.

For a backend that must write its cache itself, the same kernel returns the keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.model_executor.kernels.burst.activations import FP8, FP8_MAX
from vllm.model_executor.kernels.burst.overlap import await_inputs, overlap_options
from vllm.triton_utils import tl, triton

HEADS_PER_PROGRAM = 8  # This and the warp count are guesses.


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
def _weight(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    is_q: tl.tensor,
) -> tl.tensor:
    for_q = tl.load(q_ptr + channel, exists, 0.0).to(tl.float32)
    for_k = tl.load(k_ptr + channel, exists, 0.0).to(tl.float32)
    return tl.where(is_q, for_q, for_k)


@triton.jit
def _e4m3_bits(x: tl.tensor) -> tl.tensor:
    """Round fp32 to the nearest E4M3, and a tie to even."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # The last place of 2 ** 14 in fp32 is worth what a subnormal's is.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def _store(
    place: tl.tensor, x: tl.tensor, scale_ptr: tl.tensor, wanted: tl.tensor
) -> None:
    if place.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.clamp(x / tl.load(scale_ptr), -FP8_MAX, FP8_MAX)
    if place.dtype.element_ty == tl.uint8:
        x = _e4m3_bits(x)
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
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
    q_ptr: tl.tensor,  # out [tokens, Q_HEADS, DIM]
    k_ptr: tl.tensor = None,  # out [layers, tokens, KV_HEADS, DIM] in place of the rest
    # The next four are tuples, with an entry for each layer.
    caches: tl.tensor = None,
    slots: tl.tensor = None,
    k_scales: tl.tensor = None,
    v_scales: tl.tensor = None,
    page_stride: tl.tensor = None,
    head_stride: tl.tensor = None,
    entry_stride: tl.tensor = None,
    q_scale_ptr: tl.tensor = None,
    value_factor: tl.tensor = None,
    PAGE: tl.constexpr = None,
) -> None:
    token, layer = tl.program_id(0).to(tl.int64), tl.program_id(2)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    rotates, in_head = pair < ROTARY // 2, pair < DIM // 2  # Others rotate by 0.
    exists = in_head & (head < Q_HEADS + KV_HEADS)
    is_q, is_k = exists & (head < Q_HEADS), exists & (head >= Q_HEADS)
    row = layer * tl.num_programs(0) + token
    source = heads_ptr + (row * (Q_HEADS + 2 * KV_HEADS) + head) * DIM
    await_inputs(OVERLAP)
    k_weight_ptr = k_weights_ptr + layer * DIM
    angles_ptr = cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY
    if NEOX:
        left, right = pair, pair + DIM // 2
        if ROTARY < DIM:
            left = tl.where(rotates, pair, pair + ROTARY // 2)
            right = tl.where(rotates, pair + ROTARY // 2, right)
    else:
        left, right = 2 * pair, 2 * pair + 1
    a = tl.load(source + left, exists, 0.0).to(tl.float32)
    b = tl.load(source + right, exists, 0.0).to(tl.float32)
    cos = tl.load(angles_ptr + pair, rotates, 1.0).to(tl.float32)
    sin = tl.load(angles_ptr + pair + ROTARY // 2, rotates, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / DIM + eps)
    a *= scale * _weight(q_weight_ptr, k_weight_ptr, left, in_head, head < Q_HEADS)
    b *= scale * _weight(q_weight_ptr, k_weight_ptr, right, in_head, head < Q_HEADS)
    a, b = a * cos - b * sin, b * cos + a * sin

    c = tl.load(source + KV_HEADS * DIM + left, is_k, 0.0).to(tl.float32)
    d = tl.load(source + KV_HEADS * DIM + right, is_k, 0.0).to(tl.float32)
    if Q_HEADS > 0:
        query = q_ptr + (token * Q_HEADS + head) * DIM
        _store(query + left, a, q_scale_ptr, is_q)
        _store(query + right, b, q_scale_ptr, is_q)
    if k_ptr is not None:
        k_out = k_ptr + (row * KV_HEADS + head - Q_HEADS) * DIM
        tl.store(k_out + left, a, is_k)
        tl.store(k_out + right, b, is_k)
    else:
        for index in tl.static_range(len(caches)):
            if layer == index:
                slot = tl.load(slots[index] + token).to(tl.int64)
                entry = slot // PAGE * page_stride + slot % PAGE * entry_stride
                key = caches[index] + entry
                key += (head - Q_HEADS).to(tl.int64) * head_stride
                wanted = is_k & (slot >= 0)
                _store(key + left, a, k_scales[index], wanted)
                _store(key + right, b, k_scales[index], wanted)
                _store(key + DIM + left, c * value_factor, v_scales[index], wanted)
                _store(key + DIM + right, d * value_factor, v_scales[index], wanted)


def _launch(
    heads: torch.Tensor,
    rotation: Rotation,
    kv_heads: int,
    q_dtype: torch.dtype,
    **named: Any,
) -> torch.Tensor:
    """Returns the queries. The `named` arguments say where the rest goes."""
    layers, tokens, count, dim = heads.shape
    queries = heads.new_empty(layers, tokens, count - 2 * kv_heads, dim, dtype=q_dtype)
    grid = tokens, triton.cdiv(count - kv_heads, HEADS_PER_PROGRAM), layers
    _cache_write_kernel[grid](
        heads.contiguous(),
        *rotation,
        Q_HEADS=queries.shape[2],
        KV_HEADS=kv_heads,
        DIM=dim,
        ROTARY=rotation.cos_sin.shape[1],
        HEADS=HEADS_PER_PROGRAM,
        PAIRS=triton.next_power_of_2(dim // 2),
        q_ptr=queries,
        num_warps=2,
        **named,
    )
    return queries


def norm_rope_triton(
    heads: torch.Tensor, rotation: Rotation, kv_heads: int
) -> tuple[torch.Tensor, torch.Tensor]:
    keys = heads.new_empty(*heads.shape[:2], kv_heads, heads.shape[3])
    queries = _launch(heads, rotation, kv_heads, heads.dtype, k_ptr=keys, OVERLAP=False)
    return queries, keys


def norm_rope_reference(
    heads: torch.Tensor, rotation: Rotation, kv_heads: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the queries and the keys of `heads`, which is as for `cache_write`."""
    q_weight, k_weights, cos_sin, positions, eps, neox = rotation
    x = torch.rms_norm(heads[:, :, :-kv_heads].float(), heads.shape[-1:], eps=eps)
    queries, keys = x[:, :, :-kv_heads], x[:, :, -kv_heads:]
    queries *= q_weight
    keys *= k_weights[:, None, None]
    cos, sin = cos_sin[positions, None].float().chunk(2, -1)
    rotary = x[..., : cos_sin.shape[1]]
    a, b = rotary.chunk(2, -1) if neox else (rotary[..., ::2], rotary[..., 1::2])
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return queries.to(heads.dtype).contiguous(), keys.to(heads.dtype).contiguous()


def cache_write_triton(
    heads: torch.Tensor,
    rotation: Rotation,
    layers: Sequence[Destination],
    value_factor: float,
    q_scale: torch.Tensor | None,
) -> torch.Tensor:
    caches, slots, k_scales, v_scales = zip(*layers, strict=True)
    _, kv_heads, page, _ = caches[0].shape
    assert caches[0].stride(3) == 1
    return _launch(
        heads,
        rotation,
        kv_heads,
        heads.dtype if q_scale is None else FP8,
        caches=caches,
        slots=slots,
        k_scales=k_scales,
        v_scales=v_scales,
        page_stride=caches[0].stride(0),
        head_stride=caches[0].stride(1),
        entry_stride=caches[0].stride(2),
        q_scale_ptr=q_scale,
        value_factor=float(value_factor),
        PAGE=page,
        **overlap_options(heads.device),
    )[0]


def cache_write_reference(
    heads: torch.Tensor,  # [layers, tokens, query, key and value heads, dim]
    rotation: Rotation,
    layers: Sequence[Destination],
    value_factor: float,
    q_scale: torch.Tensor | None,
) -> torch.Tensor:
    """Returns a single layer's queries, in FP8 if they have a scale.

    With several layers there are no queries, and caches share shape, strides and dtype.
    """

    def stored(
        x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        if dtype == FP8:
            x = (x / scale).clamp(-FP8_MAX.value, FP8_MAX.value)
        return x.to(dtype)

    _, count, page, _ = layers[0].cache.shape
    queries, keys = norm_rope_reference(heads.float(), rotation, count)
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


norm_rope = by_device(norm_rope_triton, norm_rope_reference)
cache_write = by_device(cache_write_triton, cache_write_reference)
