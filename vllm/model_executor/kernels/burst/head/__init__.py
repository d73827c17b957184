"""These kernels find an LM head's likeliest tokens without writing all its logits."""

from vllm.model_executor.kernels.burst import by_device
from vllm.model_executor.kernels.burst.head import kernels, reference
from vllm.model_executor.kernels.burst.head.reference import PICKS_PER_BUCKET
from vllm.model_executor.kernels.burst.head.sketch import GROUP, Sketch

__all__ = ["GROUP", "PICKS_PER_BUCKET", "Sketch", "candidates", "keep_best"]

candidates = by_device(kernels.candidates, reference.candidates)
keep_best = by_device(kernels.keep_best, reference.keep_best)
