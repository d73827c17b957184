"""Sorts a target's layers into families that run trees, or says why it cannot."""

from collections.abc import Mapping

import torch
from torch import nn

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

Layers = Mapping[str, AttentionLayerBase]
Families = tuple[type[TreeLayers], ...]
# The first family that handles a layer's class gets the layer.
DRAFT_FAMILIES: Families = TreeLatentAttention, TreeAttention
FAMILIES: Families = TreeRecurrence, *DRAFT_FAMILIES


def _target_layers(config: VllmConfig) -> Layers:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)  # type: ignore[type-abstract]
    return {name: layer for name, layer in layers.items() if not layer.is_draft_layer}


def _sort(layers: Layers, families: Families) -> Mapping[type[TreeLayers], Layers]:
    members: dict[type[TreeLayers], dict[str, AttentionLayerBase]] = {}
    for name, layer in layers.items():
        family = next(each for each in families if isinstance(layer, each.handles))
        members.setdefault(family, {})[name] = layer
    return members


def _why_not_all(
    layers: Layers, families: Families, device: torch.device
) -> str | None:
    for family, members in _sort(layers, families).items():
        for layer in members.values():
            if reason := family.why_not(layer, device):
                return reason
    return None


def why_config_needs_chains(config: VllmConfig) -> str | None:
    """These causes show only once vLLM has finished its config, after the plan."""
    compilation = config.compilation_config
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return "cudagraph_mode is FULL"
    if compilation.pass_config.fuse_attn_quant:
        return "attention is fused with quantization"
    if config.kernel_config.monokernel:  # Such a decode has its own attention.
        return "monokernel is on"
    return why_connector_needs_chains(config.kv_transfer_config)


def why_no_trees(
    config: VllmConfig, model: nn.Module, draft_layers: Layers, device: torch.device
) -> str | None:
    """`draft_layers` are those that run on the target's rows."""
    if reason := _why_not_all(_target_layers(config), FAMILIES, device):
        return reason
    if reason := _why_not_all(draft_layers, DRAFT_FAMILIES, device):
        return reason.replace("the target", "the draft")
    state = resolve_model_state_cls(config, model)
    if state not in (DefaultModelState, MambaHybridModelState):
        return f"the target prepares its own inputs, in {state.__name__}"
    return why_config_needs_chains(config)


def build_tree_layers(
    config: VllmConfig, model: nn.Module, inputs: TreeInputs
) -> list[TreeLayers]:
    """This precedes vLLM's choice of a model state, for which it asks the model."""
    members = _sort(_target_layers(config), FAMILIES)
    if state := next((f.model_state for f in members if f.model_state), None):
        vars(model)["get_model_state_cls"] = lambda: state
    return [family(layers, inputs) for family, layers in members.items()]


def build_draft_layers(layers: Layers, inputs: TreeInputs) -> list[TreeLayers]:
    """A draft reads each accepted path as a chain, in the rows that its tree had.

    Only the device knows how many rows each request has, which our kernels allow and a
    backend's may not. The draft runs after the commit, so its own cache needs none.
    """
    chains = inputs.trees._replace(slots=torch.full_like(inputs.trees.slots, -1))
    inputs = inputs._replace(trees=chains)
    members = _sort(layers, DRAFT_FAMILIES)
    return [family(own, inputs) for family, own in members.items()]
