"""The cards that `explain` knows, and a platform that answers as one of them would."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_gib: int


CARDS = {
    name: Gpu(name, capability, memory_gib)
    for capability, memories in {
        (8, 0): {"A100": 80},
        (8, 6): {"A10": 24, "A40": 48, "RTX 3090": 24},
        (8, 9): {"L4": 24, "L40S": 48, "RTX 4090": 24},
        (9, 0): {"H100": 80, "H200": 140, "GH200": 96},
        (10, 0): {"B200": 180, "GB200": 186},
        (10, 3): {"B300": 268},
        (12, 0): {"RTX 5090": 32, "RTX PRO 6000": 96},
        (12, 1): {"GB10": 120},
    }.items()
    for name, memory_gib in memories.items()
}


def find_card(name: str | None) -> Gpu:
    """A name may be written as `nvidia-smi` does, or in any case and with no spaces."""
    from vllm.platforms import current_platform

    if name is None:
        if not (capability := current_platform.get_device_capability()):
            return CARDS["H100"]
        memory_gib = current_platform.get_device_total_memory() >> 30
        return Gpu(current_platform.get_device_name(), capability, memory_gib)
    for known, card in CARDS.items():
        if re.search(rf"\b{known.replace(' ', '[ _-]?')}\b", name, re.IGNORECASE):
            return card
    raise ValueError(f"The card {name!r} is not among {', '.join(CARDS)}.")


@contextmanager
def assume(card: Gpu, num_devices: int) -> Iterator[None]:
    """Have vLLM's defaults and our plan made as for a machine with such cards."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    def always(answer: Any) -> Any:
        return staticmethod(lambda *args, **kwargs: answer)

    answers = {
        "get_device_name": card.name,
        "get_device_capability": DeviceCapability(*card.capability),
        "get_device_total_memory": card.memory_gib << 30,
        "device_count": num_devices,
        "supports_fp8": card.capability >= (8, 9),
        "support_static_graph_mode": True,
    }
    if not current_platform.is_cuda():  # The portable platform would turn graphs off.
        answers["check_and_update_config"] = None
    real = type(current_platform)
    methods = {name: always(answer) for name, answer in answers.items()}
    current_platform.__class__ = type(real.__name__, (real,), methods)
    try:
        yield
    finally:
        current_platform.__class__ = real
