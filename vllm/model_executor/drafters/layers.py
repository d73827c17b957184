"""One decoder layer of a block drafter."""

import torch
from torch import nn

from vllm.config import CacheConfig
from vllm.model_executor.drafters.description import (
    ConvShape,
    DraftDescription,
    LayerMask,
)
from vllm.model_executor.kernels.burst.block_conv import block_conv
from vllm.model_executor.kernels.burst.norm_rope import norm_rope
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.model_loader.weight_utils import make_attention_sink
from vllm.model_executor.models.qwen3 import Qwen3MLP


class BlockConvolution(nn.Module):
    """Filters a sublayer's input and its output. The input gives both their taps."""

    def __init__(
        self,
        size: int,
        shape: ConvShape,
        width: int,
        quantization: QuantizationConfig | None,
        name: str,
    ):
        super().__init__()
        self.width = width
        taps = torch.empty(2, shape.taps, size)
        self.base_kernel = nn.Parameter(taps, requires_grad=False)
        self.kernel_projection = ReplicatedLinear(
            size,
            2 * shape.taps * shape.groups,
            bias=False,
            quant_config=quantization,
            prefix=f"{name}.kernel_projection",
            return_bias=False,
        )

    def forward(
        self, x: torch.Tensor, sublayer: nn.Module, *extra: torch.Tensor
    ) -> torch.Tensor:
        before, after = self.kernel_projection(x).chunk(2, 1)
        x = sublayer(block_conv(x, self.base_kernel[0], before, self.width), *extra)
        return block_conv(x, self.base_kernel[1], after, self.width)


class BlockAttention(nn.Module):
    """Attends from a block to itself and to the context in the paged cache."""

    def __init__(
        self,
        draft: DraftDescription,
        mask: LayerMask,
        cache: CacheConfig,
        prefix: str,
        quantization: QuantizationConfig | None = None,
        name: str = "self_attn",
    ):
        super().__init__()
        self.head_dim = draft.head_dim
        self.norm_eps = draft.norm_eps
        self.value_scale = draft.value_scale
        self.qkv_proj = QKVParallelLinear(
            draft.hidden_size,
            draft.head_dim,
            draft.num_heads,
            draft.num_kv_heads,
            bias=draft.attention_bias,
            quant_config=quantization,
            prefix=f"{name}.qkv_proj",
            return_bias=False,
        )
        self.o_proj = RowParallelLinear(
            draft.num_heads * draft.head_dim,
            draft.hidden_size,
            bias=draft.attention_bias,
            quant_config=quantization,
            prefix=f"{name}.o_proj",
            return_bias=False,
        )
        # Heads of this tensor-parallel rank.
        self.num_heads: int = self.qkv_proj.num_heads
        self.num_kv_heads: int = self.qkv_proj.num_kv_heads
        self.q_norm = RMSNorm(draft.head_dim, draft.norm_eps)
        self.k_norm = RMSNorm(draft.head_dim, draft.norm_eps)
        self.rope = get_rope(
            draft.head_dim, draft.max_positions, draft.rope_is_neox, dict(draft.rope)
        )
        self.attention_sink_bias = (
            make_attention_sink(self.num_heads) if draft.attention_sinks else None
        )
        self.attn = Attention(
            self.num_heads,
            draft.head_dim,
            draft.head_dim**-0.5,
            self.num_kv_heads,
            cache_config=cache,
            quant_config=quantization,
            per_layer_sliding_window=mask.window,
            prefix=f"{prefix}.attn",
            sinks=self.attention_sink_bias,
        )

    def split(
        self, projected: torch.Tensor, positions: torch.Tensor, k_norms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Turn [layers, tokens, projection] into q, k and v, ready for attention.

        The context's projection has no query heads.
        """
        heads = projected.unflatten(-1, (-1, self.head_dim))
        queries, keys = norm_rope(
            heads[:, :, : -self.num_kv_heads],
            self.q_norm.weight,
            k_norms,
            self.rope.cos_sin_cache,
            positions,
            self.num_kv_heads,
            self.norm_eps,
            self.rope.is_neox_style,
        )
        values = heads[:, :, -self.num_kv_heads :]
        if self.value_scale != 1:
            values = values * self.value_scale
        return queries, keys, values

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        projected = self.qkv_proj(hidden)[None]
        q, k, v = self.split(projected, positions, self.k_norm.weight[None])
        return self.o_proj(self.attn(*(x[0].flatten(1) for x in (q, k, v))))


class BlockLayer(nn.Module):
    """The cache knows it by `prefix`, and a quantization's rules by `name`."""

    def __init__(
        self,
        draft: DraftDescription,
        mask: LayerMask,
        cache: CacheConfig,
        prefix: str,
        quantization: QuantizationConfig | None = None,
        name: str = "layers.0",
        width: int = 1,
    ):
        super().__init__()
        self.input_layernorm = RMSNorm(draft.hidden_size, draft.norm_eps)
        self.self_attn = BlockAttention(
            draft, mask, cache, f"{prefix}.self_attn", quantization, f"{name}.self_attn"
        )
        self.post_attention_layernorm = RMSNorm(draft.hidden_size, draft.norm_eps)
        self.mlp = Qwen3MLP(
            draft.hidden_size,
            draft.intermediate_size,
            draft.activation,
            quant_config=quantization,
            prefix=f"{name}.mlp",
        )
        self.convolves = draft.convolution is not None
        if shape := draft.convolution:
            self.attention_conv, self.mlp_conv = (
                BlockConvolution(
                    draft.hidden_size, shape, width, quantization, f"{name}.{part}"
                )
                for part in ("attention_conv", "mlp_conv")
            )

    def forward(
        self, update: torch.Tensor, stream: torch.Tensor | None, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The next norm adds `update` to the residual `stream`."""
        if stream is None:
            normed, stream = self.input_layernorm(update), update
        else:
            normed, stream = self.input_layernorm(update, stream)
        if self.convolves:
            update = self.attention_conv(normed, self.self_attn, positions)
        else:
            update = self.self_attn(normed, positions)
        normed, stream = self.post_attention_layernorm(update, stream)
        if self.convolves:
            return self.mlp_conv(normed, self.mlp), stream
        return self.mlp(normed), stream
