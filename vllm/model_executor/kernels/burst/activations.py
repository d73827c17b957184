"""These kernels run between a draft's GEMMs. Each can quantize its result to FP8."""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.triton_utils import tl, triton

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(448.0)
MIN_SCALE = tl.constexpr(1e-20)


class Scaled(NamedTuple):
    """A matrix is either in 8 bits with a scale for each row, or wider with none."""

    values: torch.Tensor  # [rows, size]
    scales: torch.Tensor | None = None  # [rows] fp32

    @classmethod
    def of(cls, x: torch.Tensor, dtype: torch.dtype) -> "Scaled":
        if dtype.itemsize > 1:
            return cls(x.to(dtype))
        x, limit = x.float(), FP8_MAX.value if dtype == FP8 else 127
        scales = (x.abs().amax(1) / limit).clamp(min=MIN_SCALE.value)
        x = x / scales[:, None]
        return cls((x if dtype == FP8 else x.round()).to(dtype), scales)

    @classmethod
    def empty(cls, like: torch.Tensor, size: int, dtype: torch.dtype) -> "Scaled":
        rows = like.shape[-2]
        scales = like.new_empty(rows, dtype=torch.float32) if dtype == FP8 else None
        return cls(like.new_empty(rows, size, dtype=dtype), scales)

    def dequantize(self) -> torch.Tensor:
        values = self.values.float()
        return values if self.scales is None else values * self.scales[..., None]


@triton.jit
def _store_row(
    x: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """The columns of `x` past SIZE must be 0, since they count towards its scale."""
    if scales_ptr is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / FP8_MAX, MIN_SCALE)
        tl.store(scales_ptr + row, scale)
        x *= 1 / scale
    tl.store(out_ptr + row * SIZE + column, x, column < SIZE)


@triton.jit
def _load_sum(
    parts_ptr: tl.tensor,  # [PARTS, programs, SIZE]
    row: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(column.shape, tl.float32)
    for part in tl.static_range(PARTS):
        start = parts_ptr + (part * tl.num_programs(0) + row) * SIZE
        total += tl.load(start + column, wanted, 0.0).to(tl.float32)
    return total


@triton.jit
def _add_norm_kernel(
    update_ptr: tl.tensor,  # [PARTS, rows, SIZE]
    residual_ptr: tl.tensor,  # [rows, SIZE], or None
    weight_ptr: tl.tensor,  # [SIZE]
    eps: tl.tensor,
    total_ptr: tl.tensor,  # out [rows, SIZE]
    out_ptr: tl.tensor,  # out [rows, SIZE]
    scales_ptr: tl.tensor,  # out [rows], or None
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    exists = column < SIZE
    start_next(OVERLAP)
    weight = tl.load(weight_ptr + column, exists, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    x = _load_sum(update_ptr, row, column, exists, PARTS, SIZE)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + row * SIZE + column, exists, 0.0).to(tl.float32)
    tl.store(total_ptr + row * SIZE + column, x, exists)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight
    _store_row(x, out_ptr, scales_ptr, row, column, SIZE)


@triton.jit
def _quantize_kernel(
    x_ptr: tl.tensor,  # [rows, SIZE], or [rows, gate and up] if GATED
    x_stride: tl.tensor,
    out_ptr: tl.tensor,  # out [rows, SIZE]
    scales_ptr: tl.tensor,  # out [rows], or None
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    start_next(OVERLAP)
    await_inputs(OVERLAP)
    places = x_ptr + row * x_stride + column
    x = tl.load(places, column < SIZE, 0.0).to(tl.float32)
    if GATED:
        x *= tl.sigmoid(x) * tl.load(places + SIZE, column < SIZE, 0.0).to(tl.float32)
    _store_row(x, out_ptr, scales_ptr, row, column, SIZE)


def row_options(size: int, device: torch.device) -> dict[str, int]:
    """Returns launch options for one program a row. The warp count is a guess."""
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 32)
    return dict(SIZE=size, PADDED=padded, num_warps=warps, **overlap_options(device))


def add_norm_triton(
    update: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Scaled, torch.Tensor]:
    assert update.is_contiguous() and (residual is None or residual.is_contiguous())
    parts, rows, size = update.shape
    out, total = Scaled.empty(update, size, dtype), update.new_empty(rows, size)
    _add_norm_kernel[(rows,)](
        update,
        residual,
        weight,
        eps,
        total,
        *out,
        parts,
        **row_options(size, total.device),
    )
    return out, total


def add_norm_reference(
    update: torch.Tensor,  # [parts, rows, size]
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Scaled, torch.Tensor]:
    """Adds all parts of `update` to `residual`. Returns the RMS norm and the sum."""
    total = update.sum(0, dtype=torch.float32)
    if residual is not None:
        total += residual
    normed = torch.rms_norm(total, weight.shape, weight.float(), eps)
    return Scaled.of(normed, dtype), total.to(update.dtype)


add_norm = by_device(add_norm_triton, add_norm_reference)


def quantize_triton(x: torch.Tensor, dtype: torch.dtype, gated: bool) -> Scaled:
    assert x.stride(1) == 1
    size = x.shape[1] // (1 + gated)
    out = Scaled.empty(x, size, dtype)
    _quantize_kernel[(len(x),)](
        x, x.stride(0), *out, gated, **row_options(size, x.device)
    )
    return out


def quantize_reference(x: torch.Tensor, dtype: torch.dtype, gated: bool) -> Scaled:
    if gated:
        gates, x = x.float().chunk(2, 1)
        x = torch.nn.functional.silu(gates) * x
    return Scaled.of(x, dtype)


def quantize(x: torch.Tensor, dtype: torch.dtype, gated: bool = False) -> Scaled:
    """Returns `x` cast or quantized to `dtype`, after SiLU(gate) * up if `gated`."""
    if x.dtype == dtype and not gated:
        return Scaled(x)
    return (quantize_triton if x.is_cuda else quantize_reference)(x, dtype, gated)
