"""The transformer that all block drafters share. They differ in their heads."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.layers import BlockAttention, BlockLayer, normed
from vllm.model_executor.drafters.quantize_8bit import (
    Linear8BitMethod,
    input_dtype,
    project,
    quantize_layers,
)
from vllm.model_executor.kernels.burst.activations import Scaled, quantize
from vllm.model_executor.kernels.burst.scaled_gemm import scaled_gemm
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

PROJECTIONS = {"fc", "kernel_projection"}
PROJECTIONS |= {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}


class Backbone(nn.Module):
    """`write_context` caches the target's features, and `forward` runs the blocks.

    Its kernels are fused by hand, so it is not compiled.
    """

    def __init__(
        self,
        *,
        vllm_config: VllmConfig,
        draft: DraftDescription,
        prefix: str,
        quantization: QuantizationConfig | None,
    ):
        super().__init__()
        self.draft = draft
        self.mask_token_id = draft.mask_token_id
        self.dtype = torch.get_default_dtype()
        self.embedding_scale = draft.embedding_scale or 1.0
        self.embed_tokens = VocabParallelEmbedding(
            draft.vocab_size, draft.hidden_size, prefix=f"{prefix}.embed_tokens"
        )
        # In a prefill the anchor is a prompt token, which can be any of the target's.
        self.lacks_tokens = draft.vocab_size < vllm_config.model_config.get_vocab_size()
        self.mask_embedding: torch.Tensor | None = None
        self.fc = ReplicatedLinear(
            draft.feature_size,
            draft.hidden_size,
            bias=False,
            quant_config=quantization,
            prefix="fc",
            return_bias=False,
        )
        self.hidden_norm = RMSNorm(draft.hidden_size, draft.norm_eps)
        # Attention layers are known by name, so ours continue the target's numbers.
        first = vllm_config.model_config.get_total_num_hidden_layers()
        assert vllm_config.speculative_config is not None
        method = vllm_config.speculative_config.speculator_config
        assert isinstance(method, DFlashSpeculatorConfig)
        self.layers = nn.ModuleList(
            BlockLayer(
                draft,
                mask,
                vllm_config.cache_config,
                f"{prefix}.layers.{first + index}",
                quantization,
                f"layers.{index}",
                method.num_query_tokens,
            )
            for index, mask in enumerate(draft.layers)
        )
        self.norm = RMSNorm(draft.hidden_size, draft.norm_eps)
        # By parameter name: [layers, ...], the storage of that parameter in each layer.
        self.stacks: dict[str, torch.Tensor] = {}

    @property
    def attentions(self) -> list[BlockAttention]:
        return [cast(BlockLayer, layer).self_attn for layer in self.layers]

    def process_weights_after_loading(self) -> None:
        """Lay the layers' projections side by side in memory.

        One strided product then gives every layer's context K/V, with no second
        copy of the weights. A reload keeps the addresses that graphs captured.
        """
        names = ["k_norm.weight"]
        methods = {type(each.qkv_proj.quant_method) for each in self.attentions}
        if methods in ({UnquantizedLinearMethod}, {Linear8BitMethod}):
            names += ["qkv_proj.weight"]
            names += ["qkv_proj.weight_scale"] if Linear8BitMethod in methods else []
            names += ["qkv_proj.bias"] if self.draft.attention_bias else []
        for name in names:
            parts = [attention.get_parameter(name) for attention in self.attentions]
            if name not in self.stacks or self.stacks[name].dtype != parts[0].dtype:
                self.stacks[name] = parts[0].new_empty(len(parts), *parts[0].shape)
            for part, place in zip(parts, self.stacks[name], strict=True):
                part.data = place.copy_(part.data)

    def quantize_weights(self, dtype: torch.dtype) -> int:
        count = quantize_layers(self, PROJECTIONS, dtype)
        self.process_weights_after_loading()
        return count

    def write_context(
        self,
        # [tokens, tapped layers * target hidden size]
        features: torch.Tensor,
        # [tokens]
        positions: torch.Tensor,
        # For each layer, [tokens] cache slots, where -1 writes nothing.
        # None while there is no cache yet.
        slots: Sequence[torch.Tensor] | None,
    ) -> None:
        attentions = self.attentions
        first, k_norms = attentions[0], self.stacks["k_norm.weight"]
        x = quantize(features.to(self.dtype), input_dtype(self.fc))
        projected = self._project(project(self.fc, x, may_split=True))
        if slots and all(attention.fuses_write for attention in attentions):
            layers = list(map(BlockAttention.destination, attentions, slots))
            if len({(c.shape[1:], c.stride(), c.dtype) for c, *_ in layers}) == 1:
                first.write(projected, positions, k_norms, layers)
                return
        _, keys, values = first.split(projected, positions, k_norms)
        for index, layer_slots in enumerate(slots or ()):
            layer = attentions[index].attn
            layer.impl.do_kv_cache_update(  # type: ignore[attr-defined]
                layer, keys[index], values[index], layer.kv_cache, layer_slots
            )

    def _project(self, parts: torch.Tensor) -> torch.Tensor:
        """[layers, tokens, keys and values] of the context before its norm."""
        attentions, weights = self.attentions, self.stacks.get("qkv_proj.weight")
        kv_rows = slice(attentions[0].num_heads * self.draft.head_dim, None)
        dtype = parts.dtype if weights is None else input_dtype(attentions[0].qkv_proj)
        x, _ = normed(parts, None, self.hidden_norm, dtype)
        if weights is None:
            # Quantized weights mean nothing without their own scales and kernel.
            return torch.stack([a.qkv_proj(x.values)[:, kv_rows] for a in attentions])
        if (scales := self.stacks.get("qkv_proj.weight_scale")) is not None:
            stack = Scaled(weights[:, kv_rows], scales[:, kv_rows])
            projected = scaled_gemm(x, stack, None, parts.dtype)
        else:
            context = x.values.expand(len(attentions), -1, -1)
            projected = torch.bmm(context, weights[:, kv_rows].mT)
        if self.draft.attention_bias:
            projected += self.stacks["qkv_proj.bias"][:, None, kv_rows]
        return projected

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if self.lacks_tokens:
            input_ids = input_ids.clamp(max=self.embed_tokens.org_vocab_size - 1)
        update = self.embed_tokens(input_ids).to(self.dtype)
        if self.mask_embedding is not None:
            masked = input_ids[:, None] == self.mask_token_id
            update = torch.where(masked, self.mask_embedding, update)
        if self.embedding_scale != 1:
            update = update * self.embedding_scale
        update, residual = update[None], None
        for layer in self.layers:
            update, residual = layer(update, residual, positions)
        return normed(update, residual, self.norm, update.dtype)[0].values
