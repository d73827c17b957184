"""These kernels run quantized experts on so few tokens that they are memory bound."""

import torch

from vllm.model_executor.kernels.burst.moe import cuda, kernels, reference
from vllm.model_executor.kernels.burst.moe.layout import (
    BLOCK,
    Experts,
    Format,
    Projection,
)

__all__ = ["MAX_TOKENS", "Experts", "Format", "Projection", "fits", "run_experts"]

MAX_TOKENS = 16


def fits(hidden: int, width: int) -> bool:
    return hidden % (2 * BLOCK) == 0 and width % BLOCK == 0


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    """Returns each token's weighted sum over the experts in its row of `ids`.

    An id that names no expert adds nothing.
    """
    assert 0 < len(x) <= MAX_TOKENS and fits(x.shape[1], experts.width)
    if x.dtype == torch.bfloat16 and cuda.can_run(experts, ids.shape[1]):
        return cuda.run_experts(x, experts, ids, topk_weights)
    path = kernels if x.is_cuda else reference
    return path.run_experts(x, experts, ids, topk_weights)
