"""This module launches csrc/experts.cu, and through it csrc/fp8_experts.cu."""

import ctypes
import math
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import native
from vllm.model_executor.kernels.burst.moe.layout import (
    BLOCK,
    Experts,
    Format,
    Projection,
)
from vllm.model_executor.kernels.burst.scaled_gemm import card_limits

MAX_TOP_K = 16  # csrc/routes.cuh has room for this top-k.
# A block needs at most this much static shared memory, beside its stages.
STATIC_BYTES = 5 << 10
# A warp has this many chunks of FP4 weights in flight: AHEAD in csrc/experts.cu.
FP4_STAGES = 2


class Matrix(ctypes.Structure):
    _fields_ = native.fields(
        "words scales expert_factors output_factors", "outputs depth warps splits"
    )


class Job(ctypes.Structure):
    _fields_ = (
        *native.fields("x ids topk_weights gated out", ""),
        *((name, Matrix) for name in ("gate_up", "down")),
        *native.fields("", "format experts tokens top id_words hidden width"),
        ("limit", ctypes.c_float),
    )


def can_run(experts: Experts, top_k: int) -> bool:
    first, second = experts.gate_up, experts.down
    return (
        native.library(first.words.device) is not None
        and top_k <= MAX_TOP_K
        and first.format == second.format
        and (second.format == Format.MXFP4_FOR_FP8 or not second.has_output_factors)
        and all(
            weight.factors is None
            or weight.factors.dtype
            == (torch.bfloat16 if weight.has_output_factors else torch.float32)
            for weight in (first, second)
        )
    )


class LaunchConfig(NamedTuple):
    """Warps and blocks split a tile's depth, by rules measured on an H200."""

    warps: int  # in a block
    splits: int = 1  # blocks in a cluster


def gate_up_config(
    tiles: int, chunks: int, tokens: int, num_sms: int, in_fp8: bool
) -> LaunchConfig:
    if in_fp8:
        return LaunchConfig(8 if tiles <= num_sms else 4)
    if tokens > 8:
        return LaunchConfig(4)
    if 2 * tiles <= 3 * num_sms:
        return LaunchConfig(16)
    return LaunchConfig(8 if chunks >= 64 or tiles <= 2 * num_sms else 4)


def down_config(tiles: int, tokens: int, num_sms: int, in_fp8: bool) -> LaunchConfig:
    """A cluster has at most three blocks, since larger ones were slower."""
    if in_fp8:  # Each tile is four blocks.
        splits = max(1, min(3, num_sms // (4 * tiles)))
        return LaunchConfig(16 if tokens > 4 else 12, splits)
    if 2 * tiles > num_sms:
        return LaunchConfig(16)
    if 4 * tiles > num_sms:
        return LaunchConfig(12, 2)
    return LaunchConfig(12 if tokens > 8 else 16, 3)


def _matrix(weight: Projection, config: LaunchConfig, tokens: int) -> Matrix:
    """The result has fewer warps than `config` if shared memory is short."""
    warps = config.warps
    if weight.format != Format.FP8_BLOCKS:  # FP8 goes straight to registers.
        stage = 2560 + 144 * (16 if tokens > 8 else 8)  # sizeof(Stage) in csrc/
        room = card_limits(weight.words.device)[1] - STATIC_BYTES
        warps = min(warps, room // (FP4_STAGES * stage))
    by_output = weight.has_output_factors
    factors = (None, weight.factors) if by_output else (weight.factors, None)
    addresses = native.addresses(weight.words, weight.scales, *factors)
    return Matrix(*addresses, *weight.shape, warps, config.splits)


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    x, ids = native.aligned(x.contiguous()), ids.contiguous()
    (tokens, hidden), routes, width = x.shape, ids.numel(), experts.width
    topk_weights = topk_weights.float().contiguous()
    gated, out = x.new_empty(routes, tokens, width), x.new_empty(tokens, hidden)
    num_sms = card_limits(x.device)[0]
    in_fp8, tiles = experts.down.format == Format.FP8_BLOCKS, routes * width // 32
    first = gate_up_config(tiles, hidden // BLOCK, tokens, num_sms, in_fp8)
    second = down_config(hidden // BLOCK, tokens, num_sms, in_fp8)
    job = Job(
        *native.addresses(x, ids, topk_weights, gated, out),
        _matrix(experts.gate_up, first, tokens),
        _matrix(experts.down, second, tokens),
        experts.down.format,
        len(experts.down.words),
        *ids.shape,
        ids.itemsize // 4,
        hidden,
        width,
        math.inf if experts.limit is None else experts.limit,
    )
    native.launch("experts", job, x.device)
    return out
