"""These GEMMs take a draft's 8-bit weights, which have a scale for each output.

FP8 weights take FP8 activations, and int8 weights take the model's own dtype.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from vllm.model_executor.kernels.burst.activations import FP8, Scaled, quantize
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.triton_utils import tl, triton

# Larger products are compute bound, and go to CUTLASS or cuBLAS. Those need a launch
# for each weight of a stack. No sweep of either limit is on record.
MAX_ROWS, MAX_ROWS_OF_A_STACK = 128, 512
# Both dimensions of a weight must be multiples of this, as CUTLASS requires.
ALIGNMENT = 16


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    stages: int
    splits: int = 1  # split-K: programs that share the depth of one tile


@triton.jit(do_not_specialize=["rows"])
def _scaled_gemm_kernel(
    x_ptr: tl.tensor,  # [rows, depth]
    x_scales_ptr: tl.tensor,  # [rows], or None
    weight_ptr: tl.tensor,  # [outputs, depth] for each part
    weight_scales_ptr: tl.tensor,  # [outputs] for each part
    bias_ptr: tl.tensor,  # [outputs], or None
    out_ptr: tl.tensor,  # out [parts, rows, outputs], or half as wide if GATED
    rows: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,  # how much of the depth one part covers
    # The next part starts this many columns on (split-K), or weight rows on (a stack).
    column_step: tl.tensor,
    row_step: tl.tensor,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile, part, lane = tl.program_id(1), tl.program_id(2), tl.arange(0, DEPTH)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    # A tile past the edge reads the last row again, which spares the loop a mask.
    stored = tl.minimum(output, outputs - 1).to(tl.int64)
    if GATED:  # Gate and up rows are interleaved, so that one tile has both.
        stored = stored // 2 + stored % 2 * (outputs // 2)
    stored += part * row_step
    factors = tl.load(weight_scales_ptr + stored)
    await_inputs(OVERLAP)
    start_next(OVERLAP)

    # The weights are the left operand, whose side of the tile cannot be small.
    left = weight_ptr + stored * depth + part * column_step + lane[None, :]
    right = x_ptr + row * depth + part * column_step + lane[:, None]
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(0, span, DEPTH):
        if EVEN:
            a, b = tl.load(left + start), tl.load(right + start, row < rows, 0.0)
        else:
            a = tl.load(left + start, start + lane[None, :] < span, 0.0)
            inside = (row < rows) & (start + lane[:, None] < span)
            b = tl.load(right + start, inside, 0.0)
        total = tl.dot(a.to(b.dtype), b, total)

    total *= factors
    if x_scales_ptr is not None:
        total *= tl.load(x_scales_ptr + row, row < rows, 0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + stored, part == 0, 0.0).to(tl.float32)
    if GATED:
        gates, values = tl.split(tl.reshape(total.T, [ROWS, OUTPUTS // 2, 2]))
        pair = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
        half = tl.multiple_of(outputs // 2, 8)
        out_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        gated = gates * tl.sigmoid(gates) * values
        tl.store(
            out_ptr + out_row * half + pair, gated, (out_row < rows) & (pair < half)
        )
    else:
        places = out_ptr + (part * rows + row) * outputs + output
        tl.store(places, total, (row < rows) & (output < outputs))


@cache
def card_limits(device: torch.device) -> tuple[int, int]:
    """Returns the SM count and a block's shared memory, an RTX 5090's without a GPU."""
    if device.type != "cuda":
        return 170, 99 << 10
    card: Any = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, card.shared_memory_per_block_optin


def choose_tiling(x: torch.Tensor, outputs: int, may_split: bool) -> Tiling:
    """An SM gets one deep pipeline, or several shallow ones if tiles outnumber SMs."""
    num_sms, memory = card_limits(x.device)
    rows, tiles = next((n for n in (16, 64) if n >= len(x)), 128), outputs // 64
    if len(x) > rows:  # These were set along with benchmarks.draft, on an H200.
        tiling = Tiling(rows, 128, 128, 3)
    elif tiles > num_sms and rows == 16:
        tiling = Tiling(rows, 64, 256, 3)
    elif tiles > num_sms:
        tiling = Tiling(rows, 64, 128, 3 if rows > 64 and tiles > 2 * num_sms else 4)
    elif may_split and x.shape[1] % 512 == 0 and 2 * tiles <= num_sms:
        tiling = Tiling(rows, 64, 256, 8, splits=2)
    else:
        tiling = Tiling(rows, 64, 256, 5)
    depth, column = tiling.depth, tiling.outputs + rows * x.itemsize
    while 3 * depth * column > memory:
        depth //= 2
    stages = min(tiling.stages, memory // (depth * column))
    return tiling._replace(depth=depth, stages=stages)


def scaled_gemm_triton(
    x: Scaled,
    weight: Scaled,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    may_split: bool,
    gated: bool = False,
) -> torch.Tensor:
    (rows, depth), outputs = x.values.shape, weight.values.shape[-2]
    assert x.values.is_contiguous() and weight.values.stride()[-2:] == (depth, 1)
    is_stack = weight.values.dim() == 3
    count = len(weight.values) if is_stack else 1
    tiling = choose_tiling(x.values, outputs * count, may_split and not is_stack)
    parts, span = count * tiling.splits, depth // tiling.splits
    out = x.values.new_empty(parts, rows, outputs // (1 + gated), dtype=dtype)
    grid = triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs), parts
    _scaled_gemm_kernel[grid](
        *x,
        *weight,
        bias,
        out,
        rows,
        outputs,
        depth,
        span,
        span % depth,
        weight.values.stride(0) // depth if is_stack else 0,
        GATED=gated,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        DEPTH=tiling.depth,
        EVEN=span % tiling.depth == 0,
        num_warps=tiling.outputs // 16,
        num_stages=tiling.stages,
        **overlap_options(out.device),
    )
    return out


def scaled_gemm_reference(
    x: Scaled, weight: Scaled, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    product = x.dequantize() @ weight.dequantize().mT
    if bias is not None:
        product += bias
    return product.to(dtype).view(-1, *product.shape[-2:])


def _large_gemm(
    x: Scaled, weight: Scaled, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    assert weight.scales is not None
    if dtype == torch.float32 and weight.values.dtype == FP8:  # CUTLASS has no fp32.
        product = _large_gemm(x, weight, None, torch.bfloat16).float()
        return product if bias is None else product + bias
    outputs, depth = weight.values.shape[-2:]
    stack = weight.values.view(-1, outputs, depth), weight.scales.view(-1, outputs, 1)
    out = x.values.new_empty(len(stack[0]), len(x.values), outputs, dtype=dtype)
    for part, values, scales in zip(out, *stack, strict=True):
        if values.dtype == FP8:
            assert x.scales is not None
            # vLLM's wrapper of this op allocates its result, which would cost a copy.
            torch.ops._C.cutlass_scaled_mm(  # noqa: SLF001
                part, x.values, values.T, x.scales[:, None], scales.T, bias
            )
        else:
            wide = torch.mul(values, scales, out=torch.empty_like(values, dtype=dtype))
            part.copy_(torch.nn.functional.linear(x.values, wide, bias))
    return out


def scaled_gemm(
    x: Scaled,
    weight: Scaled,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    may_split: bool = False,
) -> torch.Tensor:
    """Returns [parts, rows, outputs] that sum to the product, one unless `may_split`.

    A stack of weights takes no bias, and gives each weight's product as one part.
    """
    if not x.values.is_cuda:
        return scaled_gemm_reference(x, weight, bias, dtype)
    if len(x.values) > (MAX_ROWS if weight.values.dim() == 2 else MAX_ROWS_OF_A_STACK):
        return _large_gemm(x, weight, bias, dtype)
    return scaled_gemm_triton(x, weight, bias, dtype, may_split)


def gated_gemm(
    x: Scaled, weight: Scaled, dtype: torch.dtype, out_dtype: torch.dtype
) -> Scaled:
    """Returns SiLU(gate) * up of the product, rounded to `dtype` and `out_dtype`."""
    if x.values.is_cuda and len(x.values) <= MAX_ROWS:
        gated = scaled_gemm_triton(x, weight, None, dtype, False, gated=True)
        return quantize(gated[0], out_dtype)
    return quantize(scaled_gemm(x, weight, None, dtype)[0], out_dtype, gated=True)
