"""Sorts a target's layers into families that run trees, or says why it cannot."""

import torch

from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.spec_decode.burst.tree.connectors import (
    why_connector_needs_chains,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs, TreeLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import TreeAttention
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.latent import TreeLatentAttention
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.recurrent import TreeRecurrence

# The first family that handles a layer's class gets the layer.
FAMILIES: tuple[type[TreeLayers], ...] = (
    TreeRecurrence,
    TreeLatentAttention,
    TreeAttention,
)


def _target_layers(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)  # type: ignore[type-abstract]
    return {name: layer for name, layer in layers.items() if not layer.is_draft_layer}


def _family_of(layer: AttentionLayerBase) -> type[TreeLayers]:
    return next(family for family in FAMILIES if isinstance(layer, family.handles))


def why_no_trees(
    config: VllmConfig, model: torch.nn.Module, device: torch.device
) -> str | None:
    """The plan has the causes that show before vLLM has finished its config."""
    for layer in _target_layers(config).values():
        if reason := _family_of(layer).why_not(layer, device):
            return reason
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return "cudagraph_mode is FULL"
    if compilation.pass_config.fuse_attn_quant:
        return "attention is fused with quantization"
    state = resolve_model_state_cls(config, model)
    if state not in (DefaultModelState, MambaHybridModelState):
        return f"the target prepares its own inputs, in {state.__name__}"
    return why_connector_needs_chains(config.kv_transfer_config)


def build_tree_layers(
    config: VllmConfig, model: torch.nn.Module, inputs: TreeInputs
) -> list[TreeLayers]:
    """This precedes vLLM's choice of a model state, for which it asks the model."""
    members: dict[type[TreeLayers], dict[str, AttentionLayerBase]] = {}
    for name, layer in _target_layers(config).items():
        members.setdefault(_family_of(layer), {})[name] = layer
    if state := next((f.model_state for f in members if f.model_state), None):
        vars(model)["get_model_state_cls"] = lambda: state
    return [family(layers, inputs) for family, layers in members.items()]
