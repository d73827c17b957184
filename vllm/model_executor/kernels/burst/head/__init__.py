"""These kernels find an LM head's likeliest tokens without writing all its logits."""

import torch

from vllm.model_executor.kernels.burst.head import kernels, reference
from vllm.model_executor.kernels.burst.head.reference import PICKS_PER_BUCKET
from vllm.model_executor.kernels.burst.head.sketch import GROUP, Sketch

__all__ = ["GROUP", "PICKS_PER_BUCKET", "Sketch", "candidates", "keep_best"]


def candidates(
    hidden: torch.Tensor, sketch: Sketch, head: torch.Tensor, buckets: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows of `head` that each bucket picks, and their exact logits."""
    assert buckets * PICKS_PER_BUCKET <= sketch.groups <= sketch.tokens
    path = kernels if hidden.is_cuda else reference
    return path.candidates(hidden, sketch, head, buckets)


def keep_best(
    rows: torch.Tensor, logits: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each position's `count` best candidates, best first and NaN last."""
    return (kernels if rows.is_cuda else reference).keep_best(rows, logits, count)
