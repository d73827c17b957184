"""This GEMM multiplies a few 16-bit rows by FP8 weights with a scale for each block.

The weights are dequantized on their way to the tensor cores, so the rows are never
quantized: that saves a launch, and their rounding.
"""

import ctypes

import torch

from vllm.model_executor.kernels.burst import native
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.model_executor.kernels.burst.scaled_gemm import card_limits
from vllm.triton_utils import tl, triton

BLOCK = tl.constexpr(128)
ROWS = tl.constexpr(16)
# Each warp takes its own block of the depth. The warp count is a guess. The stages and
# the tile width were revised along with benchmarks.linear, which ran on an H200.
WARPS, MAX_STAGES = tl.constexpr(4), 3


@triton.jit(do_not_specialize=["rows"])
def _block_gemm_kernel(
    x_ptr: tl.tensor,  # [rows, depth]
    weight_ptr: tl.tensor,  # [outputs, depth]
    scales_ptr: tl.tensor,  # see `block_factors`
    out_ptr: tl.tensor,  # out [rows, outputs]
    rows: tl.tensor,
    outputs: tl.tensor,
    blocks: tl.tensor,  # of the depth
    x_stride: tl.tensor,
    scales_row_stride: tl.tensor,
    scales_column_stride: tl.tensor,
    PACKED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    warp, lane = tl.arange(0, WARPS)[:, None, None], tl.arange(0, BLOCK)
    stored = tl.minimum(output, outputs - 1)[None, :, None]
    left = weight_ptr + stored.to(tl.int64) * blocks * BLOCK + lane[None, None, :]
    right = x_ptr + row[None, None, :] * x_stride + lane[None, :, None]
    if PACKED:
        scales_ptr += stored * scales_row_stride
    else:
        scales_ptr += tl.program_id(1) * OUTPUTS // BLOCK * scales_row_stride
    await_inputs(OVERLAP)
    start_next(OVERLAP)

    # Sharing the depth among warps fills the card from a narrow layer, with no atomics.
    totals = tl.zeros([WARPS, OUTPUTS, ROWS], tl.float32)
    for first in tl.range(0, blocks, WARPS, num_stages=STAGES):
        block = first + warp
        inside = block < blocks
        a = tl.load(left + block * BLOCK, inside, 0.0)
        b = tl.load(right + block * BLOCK, inside & (row < rows)[None, None, :], 0.0)
        if PACKED:
            word = tl.load(scales_ptr + block // 4 * scales_column_stride, inside, 0)
            exponent = word >> block % 4 * 8 & 255
            factor = (exponent << 23).to(tl.float32, bitcast=True)
        else:
            factor = tl.load(scales_ptr + block * scales_column_stride, inside, 0.0)
        # A direct cast from FP8 to bf16 would be slower than the loads that feed it.
        a = a.to(tl.float16).to(tl.float32).to(b.dtype)
        totals += factor * tl.dot(a, b, input_precision="ieee")

    places = out_ptr + row[None, :] * outputs + output[:, None]
    wanted = (row < rows)[None, :] & (output < outputs)[:, None]
    tl.store(places, tl.sum(totals, 0), wanted)


def is_packed(scales: torch.Tensor) -> bool:
    return scales.dtype == torch.int32


def can_read(weight: torch.Tensor, scales: torch.Tensor) -> bool:
    """Returns whether the tensors are in a layout that `block_factors` can read."""
    if weight.dim() != 2 or weight.dtype != FP8 or not weight.is_contiguous():
        return False
    outputs, blocks = len(weight), weight.shape[1] / BLOCK.value
    if is_packed(scales):
        return blocks % 1 == 0 and scales.shape == (outputs, -(-blocks // 4))
    shape = triton.cdiv(outputs, BLOCK.value), blocks
    return scales.dtype == torch.float32 and scales.shape == shape


def block_factors(scales: torch.Tensor, outputs: int, blocks: int) -> torch.Tensor:
    """Returns [outputs, blocks] scales, from a checkpoint's fp32 ones or packed ones.

    On Blackwell, DeepGEMM gives each output its own exponents, four to an int32.
    """
    if not is_packed(scales):
        return scales.repeat_interleave(BLOCK.value, 0)[:outputs]
    exponents = scales.flatten().view(torch.uint8).view(outputs, -1)[:, :blocks]
    return (exponents.float() - 127).exp2()


def dequantize_blocks(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns the dequantized weight, [outputs, depth] in fp32."""
    blocks = weight.float().unflatten(1, (-1, BLOCK.value))
    return (blocks * block_factors(scales, *blocks.shape[:2])[..., None]).flatten(1)


def block_gemm_reference(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    return (x.float() @ dequantize_blocks(weight, scales).T).to(x.dtype)


def block_gemm_triton(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    x = x if x.stride(1) == 1 else x.contiguous()
    (outputs, depth), (num_sms, memory) = weight.shape, card_limits(x.device)
    # Every program reads all of `x`, so tiles are as wide as still fills the card.
    tile = 32 if outputs >= 64 * num_sms else 16
    stage = WARPS.value * BLOCK.value * (tile + ROWS.value * x.itemsize)
    out = x.new_empty(len(x), outputs)
    _block_gemm_kernel[triton.cdiv(len(x), ROWS.value), triton.cdiv(outputs, tile)](
        x,
        weight,
        scales,
        out,
        len(x),
        outputs,
        depth // BLOCK.value,
        x.stride(0),
        *scales.stride(),
        PACKED=is_packed(scales),
        OUTPUTS=tile,
        # Two programs share a multiprocessor where it has the memory.
        STAGES=max(2, min(MAX_STAGES, memory // (2 * stage) + 1)),
        num_warps=WARPS.value,
        **overlap_options(x.device),
    )
    return out


class Job(ctypes.Structure):
    _fields_ = native.fields(
        "x weight scales out",
        "rows outputs depth x_stride scales_row_stride scales_column_stride "
        "tiles warps ahead",
    )


def cuda_tiling(x: torch.Tensor, outputs: int) -> tuple[int, int, int]:
    """Returns a thread block's 16-output tiles, its warps, and their prefetch depth.

    The rules were measured on an H200. The wider the layer, the smaller a thread block
    must be for all of them to run at once.
    """
    per_sm, blocks = outputs / 16 / card_limits(x.device)[0], x.shape[1] // BLOCK.value
    has_two_groups = len(x) > 8
    if per_sm > 5:
        tiles, warps = 2, 5 if has_two_groups else 6
    elif per_sm > 4:
        tiles, warps = 1, 4 if has_two_groups else 6
    elif per_sm > 3.5:
        tiles, warps = 2, 8
    elif per_sm > 2:
        tiles, warps = 1, 6 if has_two_groups else 8
    else:
        tiles, warps = 1, 16
    return tiles, min(warps, blocks), 1 if per_sm > 1 else 2 if has_two_groups else 4


def block_gemm_cuda(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    x, out = native.aligned(x), x.new_empty(len(x), len(weight))
    sizes = len(x), *weight.shape, x.stride(0), *scales.stride()
    tiling = cuda_tiling(x, len(weight))
    job = Job(*native.addresses(x, weight, scales, out), *sizes, *tiling)
    native.launch("block_gemm", job, x.device)
    return out


def block_gemm(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Returns [rows, outputs], from the CUDA kernel where that is built and applies."""
    suits_cuda = x.dtype == torch.bfloat16 and not is_packed(scales)
    if suits_cuda and 0 < len(x) <= ROWS.value and native.library(x.device):
        return block_gemm_cuda(x, weight, scales)
    return (block_gemm_triton if x.is_cuda else block_gemm_reference)(x, weight, scales)
