"""Sorts a target's layers into families that run trees, or says why it cannot."""

import torch

from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import TreeAttention

# The first family that accepts a layer gets it.
FAMILIES: tuple[type[TreeLayers], ...] = (TreeAttention,)


def _target_layers(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)  # type: ignore[type-abstract]
    return {name: layer for name, layer in layers.items() if not layer.is_draft_layer}


def why_no_trees(
    config: VllmConfig, model: torch.nn.Module, device: torch.device
) -> str | None:
    """The plan has the causes that show before vLLM has finished its config."""
    for layer in _target_layers(config).values():
        if all(reasons := [family.why_not(layer, device) for family in FAMILIES]):
            return reasons[0]
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return "cudagraph_mode is FULL"
    if compilation.pass_config.fuse_attn_quant:
        return "attention is fused with quantization"
    if (state := resolve_model_state_cls(config, model)) is not DefaultModelState:
        return f"the target prepares its own inputs, in {state.__name__}"
    return None


def build_tree_layers(
    config: VllmConfig, trees: Trees, buffers: InputBuffers
) -> list[TreeLayers]:
    members: dict[type[TreeLayers], dict[str, AttentionLayerBase]] = {}
    for name, layer in _target_layers(config).items():
        family = next(f for f in FAMILIES if not f.why_not(layer, buffers.device))
        members.setdefault(family, {})[name] = layer
    return [family(layers, trees, buffers) for family, layers in members.items()]
