"""The experts take two launches. A *route* is one top-k choice of one token.

Every program reads all the choices, so nothing is sorted. The first route to an expert
multiplies for all the tokens that chose it, and its other routes do not.
"""

from typing import Any

import torch

from vllm.model_executor.kernels.burst.moe.layout import BLOCK, Experts, Projection
from vllm.model_executor.kernels.burst.moe.product import multiply
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.model_executor.kernels.burst.scaled_gemm import card_limits
from vllm.triton_utils import tl, triton


@triton.jit
def _find_tokens(
    ids_ptr: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns this route's expert, all routes, which match it, and each token's first.

    For a token that did not choose the expert, that is a route past the last.
    """
    expert = tl.load(ids_ptr + tl.program_id(1))
    token = tl.arange(0, ROWS)[:, None]
    choice = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    routes = token * TOP_K + choice
    ids = tl.load(ids_ptr + routes, (token < tokens) & (choice < TOP_K), -1)
    matches = (ids == expert) & (expert >= 0) & (expert < experts)
    return expert, routes, matches, tl.min(tl.where(matches, routes, ROWS * TOP_K), 1)


@triton.jit(do_not_specialize=["tokens"])
def _gate_up_kernel(
    x_ptr: tl.tensor,  # [tokens, HIDDEN]
    ids_ptr: tl.tensor,  # [tokens, TOP_K]
    gated_ptr: tl.tensor,  # out [tokens * TOP_K, WIDTH]
    arrivals_ptr: tl.tensor,  # out [HIDDEN / 64] zeros, for the next kernel
    tokens: tl.tensor,
    experts: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    LIMIT: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    MATRIX: tl.constexpr,
    OCTETS: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, route = tl.program_id(0) * (OCTETS // 2), tl.program_id(1)
    await_inputs(OVERLAP)
    start_next(OVERLAP)
    if first + route == 0:
        tile = tl.arange(0, triton.next_power_of_2(HIDDEN // 64))
        tl.store(arrivals_ptr + tile, 0, tile < HIDDEN // 64)
    expert, _, _, slots = _find_tokens(ids_ptr, tokens, experts, TOP_K, ROWS)
    if tl.min(slots) == route:
        is_live = slots < ROWS * TOP_K
        inputs = x_ptr, tl.arange(0, ROWS) * HIDDEN, is_live
        weight = words_ptr, scales_ptr, factors_ptr, expert, first
        both = multiply(*weight, *inputs, HIDDEN, WIDTH, MATRIX, OCTETS, WARPS)
        gates, values = both.reshape(ROWS, 2, OCTETS * 4).permute(0, 2, 1).split()
        if LIMIT is not None:
            gates, values = tl.minimum(gates, LIMIT), tl.clamp(values, -LIMIT, LIMIT)
        index = tl.arange(0, OCTETS * 4)[None, :]
        output = first // 8 * 64 + first % 8 + index // 8 + index % 8 * 8
        places = gated_ptr + slots[:, None] * WIDTH + output
        tl.store(places, gates * tl.sigmoid(gates) * values, is_live[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _down_kernel(
    gated_ptr: tl.tensor,  # [tokens * TOP_K, WIDTH]
    ids_ptr: tl.tensor,  # [tokens, TOP_K]
    topk_weights_ptr: tl.tensor,  # [tokens, TOP_K]
    parts_ptr: tl.tensor,  # scratch [tokens * TOP_K, HIDDEN] fp32
    arrivals_ptr: tl.tensor,  # [HIDDEN / 64] routes that have written each tile's part
    out_ptr: tl.tensor,  # out [tokens, HIDDEN]
    tokens: tl.tensor,
    experts: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    MATRIX: tl.constexpr,
    OCTETS: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile, route = tl.program_id(0), tl.program_id(1)
    output = tile * 64 + tl.arange(0, 64)[None, :]
    # The routing is final: the first kernel awaited it before it let this one start.
    expert, routes, matches, slots = _find_tokens(ids_ptr, tokens, experts, TOP_K, ROWS)
    routed = tl.sum(tl.load(topk_weights_ptr + routes, matches, 0.0).to(tl.float32), 1)
    is_first, is_covered = tl.min(slots) == route, tl.max((slots == route).to(tl.int32))
    await_inputs(OVERLAP)
    start_next(OVERLAP)
    if is_first:
        is_live = slots < ROWS * TOP_K
        inputs = gated_ptr, slots * WIDTH, is_live
        weight = words_ptr, scales_ptr, factors_ptr, expert, tile * OCTETS
        part = multiply(*weight, *inputs, WIDTH, 0, MATRIX, OCTETS, WARPS)
        part = part.permute(0, 2, 1).reshape(ROWS, 64) * routed[:, None]
        tl.store(parts_ptr + slots[:, None] * HIDDEN + output, part, is_live[:, None])
    elif is_covered == 0:  # The id is invalid, or the token has chosen it already.
        tl.store(parts_ptr + route * HIDDEN + output, 0.0)

    # Whichever route is last adds the parts, and always in the same order.
    tl.debug_barrier()
    if tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == tokens * TOP_K - 1:
        token = tl.arange(0, ROWS)[:, None]
        total = tl.zeros([ROWS, 64], tl.float32)
        for choice in tl.static_range(TOP_K):
            places = parts_ptr + (token * TOP_K + choice) * HIDDEN + output
            total += tl.load(places, token < tokens, 0.0, cache_modifier=".cg")
        tl.store(out_ptr + token * HIDDEN + output, total, token < tokens)


def _arguments(
    weight: Projection, depth: int, programs: int, octets: int, rows: int
) -> dict[str, Any]:
    """The launch gets enough warps to fill the card. The thresholds are guesses."""
    device = weight.words.device
    num_sms, memory = card_limits(device)
    step, warps = 512 // octets, 1
    while warps < 8 and depth % (2 * warps * step) == 0:
        steps = depth // (warps * step)
        if steps <= 2 or (steps <= 16 and programs * warps > 8 * num_sms):
            break
        warps *= 2
    stage = warps * (2048 + 256 + 2 * rows * step)  # bytes of weights, scales and rows
    outputs, size = weight.scales.shape[2], weight.words.stride(0) * 8
    return dict(
        experts=len(weight.words),
        words_ptr=weight.words,
        scales_ptr=weight.scales.view(torch.int16),
        factors_ptr=weight.factors,
        ROWS=rows,
        MATRIX=(weight.format.value, outputs, size, weight.has_output_factors),
        OCTETS=octets,
        WARPS=warps,
        num_warps=warps,
        num_stages=1 + min(3, depth // (warps * step), memory // stage),
        **overlap_options(device),
    )


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    x, ids, topk_weights = x.contiguous(), ids.contiguous(), topk_weights.contiguous()
    (tokens, hidden), routes, width = x.shape, ids.numel(), experts.width
    rows = max(8, triton.next_power_of_2(tokens))
    sizes = dict(HIDDEN=hidden, WIDTH=width, TOP_K=ids.shape[1])
    gated, out = x.new_empty(routes, width), torch.empty_like(x)
    parts = x.new_empty(routes, hidden, dtype=torch.float32)
    arrivals = x.new_empty(hidden // BLOCK, dtype=torch.int32)

    # Narrow tiles spread a few routes more evenly over the SMs. The 4 is a guess.
    octets = 4 if routes * width // 32 < 4 * card_limits(x.device)[0] else 8
    tiles = width // (4 * octets)
    named = _arguments(experts.gate_up, hidden, tiles * routes, octets, rows)
    _gate_up_kernel[tiles, routes](
        x, ids, gated, arrivals, tokens, LIMIT=experts.limit, **sizes, **named
    )
    named = _arguments(experts.down, width, len(arrivals) * routes, 8, rows)
    _down_kernel[len(arrivals), routes](
        gated, ids, topk_weights, parts, arrivals, out, tokens, **sizes, **named
    )
    return out
