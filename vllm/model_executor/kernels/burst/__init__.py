"""These kernels serve drafters and quantized targets. Each has a PyTorch reference."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def by_device(kernel: Callable[P, R], reference: Callable[P, R]) -> Callable[P, R]:
    """Runs `kernel` if a call's first tensor is on a GPU, and otherwise `reference`."""

    def run(*args: P.args, **named: P.kwargs) -> R:
        first: Any = args
        while not isinstance(first, torch.Tensor):  # It may be inside a tuple.
            first = first[0]
        return (kernel if first.is_cuda else reference)(*args, **named)

    return run
