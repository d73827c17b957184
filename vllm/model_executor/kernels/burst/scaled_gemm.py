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

# FP8 products with more rows go to vLLM's CUTLASS kernel, which needs a launch for each
# weight of a stack. No sweep of either limit is on record. Int8 has no such kernel.
MAX_FP8_ROWS, MAX_FP8_ROWS_OF_A_STACK = 128, 512
# Both dimensions of a weight must be multiples of this, as CUTLASS requires.
ALIGNMENT = 16


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    stages: int
    splits: int = 1  # split-K: programs that share the depth of one tile
    warps: int = 4
    group: int = 0  # row tiles that go through the weight together, or 0 for all


# Int8 products of over 128 rows are compute bound, and take the large tile if that
# still fills the card. Both tilings are guesses, from the usual ones for 16-bit GEMMs.
LARGE_INT8_TILING = Tiling(128, 256, 64, 3, warps=8, group=8)
SMALL_INT8_TILING = Tiling(128, 64, 64, 4, warps=4, group=8)


@triton.jit
def _int8_to_bf16(x: tl.tensor) -> tl.tensor:
    """Ampere's own cast is slower than its tensor cores, so this one moves bits.

    It subtracts 0x4300 | sign bit (128 or 256) from 0x4300 | low bits (128 + those).
    """
    return tl.inline_asm_elementwise(
        """{ .reg .b32 pair, low, sign, minus; mov.b32 minus, 0xBF80BF80;
        prmt.b32 pair, $2, 0x43, 0x4140; and.b32 low, pair, 0x437F437F;
        and.b32 sign, pair, 0x43804380; fma.rn.bf16x2 $0, sign, minus, low;
        prmt.b32 pair, $2, 0x43, 0x4342; and.b32 low, pair, 0x437F437F;
        and.b32 sign, pair, 0x43804380; fma.rn.bf16x2 $1, sign, minus, low; }""",
        "=r,=r,r",
        [x],
        tl.bfloat16,
        is_pure=True,
        pack=4,
    )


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
    GROUP: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile, part, lane = tl.program_id(1), tl.program_id(2), tl.arange(0, DEPTH)
    row_tile = tl.program_id(0)
    if GROUP:  # Many rows must take turns in the L2 cache, and need 64-bit offsets.
        height, width = tl.num_programs(0), tl.num_programs(1)
        row_tile, tile = tl.swizzle2d(0, tile * height + row_tile, height, width, GROUP)
        row_tile = row_tile.to(tl.int64)
    row = row_tile * ROWS + tl.arange(0, ROWS)[None, :]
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
        if GROUP and b.dtype == tl.bfloat16:
            a = _int8_to_bf16(a)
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
        out_row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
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
    if len(x) > rows and x.dtype != FP8:
        large = LARGE_INT8_TILING
        programs = triton.cdiv(len(x), large.rows) * triton.cdiv(outputs, large.outputs)
        tiling = large if 4 * programs >= 3 * num_sms else SMALL_INT8_TILING
    elif len(x) > rows:  # The rest were set along with benchmarks.draft, on an H200.
        tiling = Tiling(rows, 128, 128, 3, warps=8)
    elif tiles > num_sms and rows == 16:
        tiling = Tiling(rows, 64, 256, 3)
    elif tiles > num_sms:
        tiling = Tiling(rows, 64, 128, 3 if rows > 64 and tiles > 2 * num_sms else 4)
    elif may_split and x.shape[1] % 512 == 0 and 2 * tiles <= num_sms:
        tiling = Tiling(rows, 64, 256, 8, splits=2)
    else:
        tiling = Tiling(rows, 64, 256, 5)
    depth, column = tiling.depth, tiling.outputs + tiling.rows * x.itemsize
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
        GROUP=tiling.group,
        EVEN=span % tiling.depth == 0,
        num_warps=tiling.warps,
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


def _cutlass_gemm(
    x: Scaled, weight: Scaled, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    assert x.scales is not None and weight.scales is not None
    if dtype == torch.float32:  # CUTLASS cannot write fp32.
        product = _cutlass_gemm(x, weight, None, torch.bfloat16).float()
        return product if bias is None else product + bias
    outputs, depth = weight.values.shape[-2:]
    stack = weight.values.view(-1, outputs, depth), weight.scales.view(-1, outputs, 1)
    out = x.values.new_empty(len(stack[0]), len(x.values), outputs, dtype=dtype)
    for part, values, scales in zip(out, *stack, strict=True):
        # vLLM's wrapper of this op allocates its result, which would cost a copy.
        torch.ops._C.cutlass_scaled_mm(  # noqa: SLF001
            part, x.values, values.T, x.scales[:, None], scales.T, bias
        )
    return out


def _needs_cutlass(x: Scaled, weight: Scaled) -> bool:
    max_rows = MAX_FP8_ROWS if weight.values.dim() == 2 else MAX_FP8_ROWS_OF_A_STACK
    return weight.values.dtype == FP8 and len(x.values) > max_rows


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
    if _needs_cutlass(x, weight):
        return _cutlass_gemm(x, weight, bias, dtype)
    return scaled_gemm_triton(x, weight, bias, dtype, may_split)


def gated_gemm(
    x: Scaled, weight: Scaled, dtype: torch.dtype, out_dtype: torch.dtype
) -> Scaled:
    """Returns SiLU(gate) * up of the product, rounded to `dtype` and `out_dtype`."""
    if x.values.is_cuda and not _needs_cutlass(x, weight):
        gated = scaled_gemm_triton(x, weight, None, dtype, False, gated=True)
        return quantize(gated[0], out_dtype)
    return quantize(scaled_gemm(x, weight, None, dtype)[0], out_dtype, gated=True)
