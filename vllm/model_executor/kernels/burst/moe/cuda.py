"""Launches csrc/experts.cu, and through it csrc/fp8_experts.cu."""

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

MOST_CHOICES = 16
# Of shared memory, beside the stages.
STATIC_BYTES = 5 << 10
# A warp has this many chunks of FP4 weights in flight: AHEAD in csrc/experts.cu.
FP4_STAGES = 2


class Matrix(ctypes.Structure):
    _fields_ = native.fields(
        "words scales expert_factors output_factors", "outputs depth warps splits"
    )


class Job(ctypes.Structure):
    _fields_ = (
        *native.fields("x ids shares gated out", ""),
        *((name, Matrix) for name in ("gate_up", "down")),
        *native.fields("", "format experts tokens top id_words hidden width"),
        ("limit", ctypes.c_float),
    )


def can_run(experts: Experts, top: int) -> bool:
    first, second = experts.gate_up, experts.down
    return (
        native.library(first.words.device) is not None
        and top <= MOST_CHOICES
        and first.format == second.format
        and (second.format == Format.MXFP4_FOR_FP8 or not second.has_output_factors)
        and all(
            weight.factors is None
            or weight.factors.dtype
            == (torch.bfloat16 if weight.has_output_factors else torch.float32)
            for weight in (first, second)
        )
    )


class Sharing(NamedTuple):
    """How a tile's depth is shared out. The rules for it were measured on an H200."""

    warps: int  # of a block
    splits: int = 1  # blocks of a cluster


def share_gate_up(
    tiles: int, chunks: int, tokens: int, processors: int, in_fp8: bool = False
) -> Sharing:
    if in_fp8:
        return Sharing(8 if tiles <= processors else 4)
    if tokens > 8:
        return Sharing(4)
    if 2 * tiles <= 3 * processors:
        return Sharing(16)
    return Sharing(8 if chunks >= 64 or tiles <= 2 * processors else 4)


def share_down(
    tiles: int, tokens: int, processors: int, in_fp8: bool = False
) -> Sharing:
    """Clusters of more than three were slower."""
    if in_fp8:  # Each tile is four blocks.
        splits = max(1, min(3, processors // (4 * tiles)))
        return Sharing(16 if tokens > 4 else 12, splits)
    if 2 * tiles > processors:
        return Sharing(16)
    if 4 * tiles > processors:
        return Sharing(12, 2)
    return Sharing(12 if tokens > 8 else 16, 3)


def _matrix(weight: Projection, sharing: Sharing, tokens: int) -> Matrix:
    """With fewer warps, where the card has too little shared memory."""
    warps = sharing.warps
    if weight.format != Format.FP8_BLOCKS:  # Those have no stages.
        stage = 2560 + 144 * (16 if tokens > 8 else 8)
        room = card_limits(weight.words.device)[1] - STATIC_BYTES
        warps = min(warps, room // (FP4_STAGES * stage))
    by_output = weight.has_output_factors
    factors = (None, weight.factors) if by_output else (weight.factors, None)
    addresses = native.addresses(weight.words, weight.scales, *factors)
    return Matrix(*addresses, *weight.shape, warps, sharing.splits)


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    x, ids = native.aligned(x.contiguous()), ids.contiguous()
    (tokens, hidden), routes, width = x.shape, ids.numel(), experts.width
    shares = shares.float().contiguous()
    gated, out = x.new_empty(routes, tokens, width), x.new_empty(tokens, hidden)
    processors = card_limits(x.device)[0]
    in_fp8, tiles = experts.down.format == Format.FP8_BLOCKS, routes * width // 32
    first = share_gate_up(tiles, hidden // BLOCK, tokens, processors, in_fp8)
    second = share_down(hidden // BLOCK, tokens, processors, in_fp8)
    job = Job(
        *native.addresses(x, ids, shares, gated, out),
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
