"""Quantized experts, for so few tokens that reading the weights is the whole cost."""

import torch

from vllm.model_executor.kernels.burst.moe import cuda, kernels, reference
from vllm.model_executor.kernels.burst.moe.layout import (
    BLOCK,
    Experts,
    Format,
    Projection,
)

__all__ = ["MOST_TOKENS", "Experts", "Format", "Projection", "fits", "run_experts"]

MOST_TOKENS = 16


def fits(hidden: int, width: int) -> bool:
    return hidden % (2 * BLOCK) == 0 and width % BLOCK == 0


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """Each token's sum over the experts in its row of `ids`, weighted by `shares`.

    An id that names no expert adds nothing.
    """
    assert 0 < len(x) <= MOST_TOKENS and fits(x.shape[1], experts.width)
    if x.dtype == torch.bfloat16 and cuda.can_run(experts, ids.shape[1]):
        return cuda.run_experts(x, experts, ids, shares)
    return (kernels if x.is_cuda else reference).run_experts(x, experts, ids, shares)
