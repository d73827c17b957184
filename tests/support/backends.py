"""Prints vLLM's attention backends and limits of graphs on each card, with no GPU.

Empty modules stand in for vLLM's compiled ones, so it needs a process of its own.
"""

import json
import sys
from dataclasses import asdict
from types import ModuleType
from unittest.mock import patch

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.entrypoints.burst.explain.cards import CARDS, assume
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig

COMPILED = "_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in (2, 3))
LAYERS = {
    "target": dict(head_size=128),
    "block draft": dict(head_size=128, use_non_causal=True),
    "latent": dict(head_size=576, use_mla=True),
}


def describe(config):
    from vllm.platforms.cuda import CudaPlatformBase

    def choose(cache, layer):
        layer = AttentionSelectorConfig(
            dtype=torch.bfloat16, kv_cache_dtype=cache, block_size=None, **layer
        )
        capability = current_platform.get_device_capability()
        valid, _ = CudaPlatformBase.get_valid_backends(capability, layer, 32)
        return valid[0].backend.name if valid else None

    card = classmethod(lambda *_, **__: current_platform.get_device_capability())
    cuda = type("Cuda", (CudaPlatformBase,), {"get_device_capability": card})()
    return {
        kind: {cache: choose(cache, layer) for cache in ("auto", "fp8")}
        for kind, layer in LAYERS.items()
    } | {"graphs": asdict(cuda.get_cudagraph_capture_defaults(config))}


def main():
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in COMPILED})
    # Its import needs a GPU, and vLLM ranks it after FLASHINFER_MLA.
    sys.modules["vllm.v1.attention.backends.mla.cutlass_mla"] = None
    choices, config = {}, VllmConfig()
    config.scheduler_config.max_num_seqs = 256
    for card in CARDS.values():
        with (
            assume(card, 1),
            patch.object(type(current_platform), "is_cuda", lambda _: True),
            set_current_vllm_config(config),
        ):
            choices[card.name] = describe(config)
    print(json.dumps(choices))


if __name__ == "__main__":
    main()
