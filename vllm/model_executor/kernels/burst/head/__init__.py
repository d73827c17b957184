"""Finds the likeliest rows of a vocabulary head without writing its logits."""

import torch

from vllm.model_executor.kernels.burst.head import kernels, reference
from vllm.model_executor.kernels.burst.head.reference import PICKS
from vllm.model_executor.kernels.burst.head.sketch import GROUP, Sketch

__all__ = ["GROUP", "PICKS", "Sketch", "candidates", "keep_best"]


def candidates(
    hidden: torch.Tensor, sketch: Sketch, head: torch.Tensor, hands: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """[len(hidden), hands * PICKS] different rows of `head`, and their exact logits."""
    assert hands * PICKS <= sketch.groups <= sketch.tokens
    path = kernels if hidden.is_cuda else reference
    return path.candidates(hidden, sketch, head, hands)


def keep_best(
    rows: torch.Tensor, logits: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `count` best candidates of each position, best first. NaN comes last."""
    return (kernels if rows.is_cuda else reference).keep_best(rows, logits, count)
