"""Prints the attention backend that vLLM would choose on each card, with no GPU.

Empty modules stand in for vLLM's compiled ones, so it needs a process of its own.
"""

import json
import sys
from itertools import product
from types import ModuleType
from unittest.mock import patch

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.entrypoints.burst.explain.cards import CARDS, assume
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig

COMPILED = "_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in (2, 3))


def choose(cache):
    from vllm.platforms.cuda import CudaPlatformBase

    layer = AttentionSelectorConfig(128, torch.bfloat16, cache, None)
    capability = current_platform.get_device_capability()
    valid, _ = CudaPlatformBase.get_valid_backends(capability, layer, 32)
    return valid[0].backend.name


def main():
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in COMPILED})
    choices, config = [], VllmConfig()
    for card, cache in product(CARDS.values(), ("auto", "fp8")):
        with (
            assume(card, 1),
            patch.object(type(current_platform), "is_cuda", lambda _: True),
            set_current_vllm_config(config),
        ):
            choices.append([card.name, cache, choose(cache)])
    print(json.dumps(choices))


if __name__ == "__main__":
    main()
