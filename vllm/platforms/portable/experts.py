"""Mixture-of-experts layers in PyTorch, for unquantized SiLU experts and gpt-oss's."""

from typing import Any

import torch
from torch.nn.functional import linear

from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

ACTIVATIONS = {MoEActivation.SILU: SiluAndMul, MoEActivation.SWIGLUOAI: SwigluOAIAndMul}


@UnquantizedFusedMoEMethod.register_oot
class PortableExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        plain = layer.activation in ACTIVATIONS and not (
            layer.apply_router_weight_on_input
            or layer.expert_map is not None
            or getattr(layer, "swiglu_limit", None)
        )
        if not plain:
            raise NotImplementedError(
                "Without a GPU, experts must be gpt-oss's or SiLU ones with no clamp, "
                "and have no expert parallelism."
            )
        self.activate = ACTIVATIONS[layer.activation]().forward_native

    def forward_native(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """vLLM's runner adds the shared experts."""
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique():
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            first, second = None, None
            if self.moe.has_bias:
                first, second = layer.w13_bias[expert], layer.w2_bias[expert]
            inner = linear(x[tokens], layer.w13_weight[expert], first)
            result = linear(self.activate(inner), layer.w2_weight[expert], second)
            total.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
        return total.to(x.dtype)
