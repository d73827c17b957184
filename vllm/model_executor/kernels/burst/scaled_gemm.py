"""Products with 8-bit weights, for so few rows that reading them is the whole cost.

FP8 weights take FP8 activations, and int8 weights take the model's own dtype.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from vllm.model_executor.kernels.burst.activations import FP8, Scaled
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.triton_utils import tl, triton

# Above the last, the tensor cores are the limit, and the libraries are faster.
ROW_TILES = 16, 64, 128
OUTPUT_TILE = 64
# Both sides of a weight divide by this.
ALIGNMENT = 16


class Tiling(NamedTuple):
    rows: int
    depth: int
    stages: int
    splits: int  # programs that share the depth of one tile


@triton.jit(do_not_specialize=["rows"])
def _scaled_gemm_kernel(
    x_ptr: tl.tensor,  # [rows, K]
    x_scales_ptr: tl.tensor,  # [rows], or None
    weight_ptr: tl.tensor,  # [N, K] for each part
    weight_scales_ptr: tl.tensor,  # [N] for each part
    bias_ptr: tl.tensor,  # [N], or None
    out_ptr: tl.tensor,  # out [parts, rows, N]
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    # A part is either SPAN of the depth, or the weight that is STACKED rows further.
    SPAN: tl.constexpr,
    STACKED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    part, lane = tl.program_id(1), tl.arange(0, DEPTH)
    row = tl.arange(0, ROWS)[None, :]
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    # A tile past the edge reads the last row again, which spares the loop a mask.
    stored = tl.minimum(output, N - 1).to(tl.int64) + part * STACKED
    factors = tl.load(weight_scales_ptr + stored)
    await_inputs(OVERLAP)
    start_next(OVERLAP)

    # The weights are the left operand, whose side of the tile cannot be small.
    first = part * (SPAN % K)
    left = weight_ptr + stored * K + first + lane[None, :]
    right = x_ptr + row * K + first + lane[:, None]
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(0, SPAN, DEPTH):
        if SPAN % DEPTH == 0:
            a, b = tl.load(left + start), tl.load(right + start, row < rows, 0.0)
        else:
            a = tl.load(left + start, start + lane[None, :] < SPAN, 0.0)
            inside = (row < rows) & (start + lane[:, None] < SPAN)
            b = tl.load(right + start, inside, 0.0)
        total = tl.dot(a.to(b.dtype), b, total)

    total *= factors
    if x_scales_ptr is not None:
        total *= tl.load(x_scales_ptr + row, row < rows, 0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + stored, part == 0, 0.0).to(tl.float32)
    places = out_ptr + (part * rows + row) * N + output
    tl.store(places, total, (row < rows) & (output < N))


@cache
def _limits(device: torch.device) -> tuple[int, int]:
    """Multiprocessors, and the shared memory of each. Without a GPU, an RTX card's."""
    if device.type != "cuda":
        return 170, 99 << 10
    card: Any = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, card.shared_memory_per_block_optin


def choose_tiling(x: torch.Tensor, tiles: int, may_split: bool) -> Tiling:
    """One deep pipeline on each multiprocessor, or else several shallow ones."""
    processors, memory = _limits(x.device)
    rows = next(size for size in ROW_TILES if size >= len(x))
    splits = 1
    if may_split and x.shape[1] % 512 == 0 and 2 * tiles <= processors:
        splits = 2
    if tiles > processors:
        depth, stages = {16: (256, 3), 64: (128, 4), 128: (128, 3)}[rows]
    else:
        depth, stages = 256, 8 if splits > 1 else 5
    column = OUTPUT_TILE + rows * x.itemsize
    while 3 * depth * column > memory:
        depth //= 2
    return Tiling(rows, depth, min(stages, memory // (depth * column)), splits)


def scaled_gemm_triton(
    x: Scaled,
    weight: Scaled,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    may_split: bool,
) -> torch.Tensor:
    (rows, depth), outputs = x.values.shape, weight.values.shape[-2]
    assert x.values.is_contiguous() and weight.values.stride()[-2:] == (depth, 1)
    is_stack, tiles = weight.values.dim() == 3, triton.cdiv(outputs, OUTPUT_TILE)
    count = len(weight.values) if is_stack else 1
    tiling = choose_tiling(x.values, tiles * count, may_split and not is_stack)
    out = x.values.new_empty(count * tiling.splits, rows, outputs, dtype=dtype)
    _scaled_gemm_kernel[tiles, len(out)](
        *x,
        *weight,
        bias,
        out,
        rows,
        N=outputs,
        K=depth,
        SPAN=depth // tiling.splits,
        STACKED=weight.values.stride(0) // depth if is_stack else 0,
        ROWS=tiling.rows,
        OUTPUTS=OUTPUT_TILE,
        DEPTH=tiling.depth,
        num_stages=tiling.stages,
        **overlap_options(out.device),
    )
    return out


def scaled_gemm_reference(
    x: Scaled, weight: Scaled, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    product = x.widened() @ weight.widened().mT
    if bias is not None:
        product += bias
    return product.to(dtype).view(-1, *product.shape[-2:])


def _large_gemm(
    x: Scaled, weight: Scaled, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    assert weight.scales is not None
    outputs, depth = weight.values.shape[-2:]
    stack = weight.values.view(-1, outputs, depth), weight.scales.view(-1, outputs, 1)
    out = x.values.new_empty(len(stack[0]), len(x.values), outputs, dtype=dtype)
    for part, values, scales in zip(out, *stack, strict=True):
        if values.dtype == FP8:
            assert x.scales is not None
            # The base's wrapper allocates its result, which would cost a copy.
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
    """[parts, rows, outputs] whose sum is the product: one part unless `may_split`.

    A stack of weights, which takes no bias, gives a part for each.
    """
    if not x.values.is_cuda:
        return scaled_gemm_reference(x, weight, bias, dtype)
    if len(x.values) > ROW_TILES[-1]:
        return _large_gemm(x, weight, bias, dtype)
    return scaled_gemm_triton(x, weight, bias, dtype, may_split)
