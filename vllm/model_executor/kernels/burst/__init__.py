"""These kernels serve drafters and quantized targets. Each has a PyTorch reference."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def _tensors(arguments: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, tuple | list):
            yield from _tensors(tuple(argument))


def by_device(kernel: Callable[P, R], reference: Callable[P, R]) -> Callable[P, R]:
    """Runs `kernel` if a call's first tensor is on a GPU, and otherwise `reference`."""

    def run(*args: P.args, **named: P.kwargs) -> R:
        return (kernel if next(_tensors(args)).is_cuda else reference)(*args, **named)

    return run


class Card(NamedTuple):
    num_sms: int
    shared_bytes: int  # that one program may use


@cache
def card_of(device: torch.device) -> Card:
    """Without a GPU this gives a small card, for Triton's interpreter."""
    if device.type != "cuda":
        return Card(8, 99 << 10)
    card: Any = torch.cuda.get_device_properties(device)
    return Card(card.multi_processor_count, card.shared_memory_per_block_optin)
