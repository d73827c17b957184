"""One decoder layer of a block drafter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from vllm.config import CacheConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.drafters.description import (
    ConvShape,
    DraftDescription,
    LayerMask,
)
from vllm.model_executor.drafters.quantize_8bit import (
    input_dtype,
    project,
    project_gated,
)
from vllm.model_executor.kernels.burst.activations import (
    FP8,
    Scaled,
    add_norm,
    quantize,
)
from vllm.model_executor.kernels.burst.block_conv import block_conv
from vllm.model_executor.kernels.burst.cache_write import (
    Destination,
    Rotation,
    cache_write,
    norm_rope,
)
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
from vllm.platforms import current_platform

PLAIN_BACKENDS = (
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV"),
)
PLAIN_CACHE_DTYPES = "auto", "float16", "bfloat16", "fp8", "fp8_e4m3"


def cache_scales(layer: Any) -> list[torch.Tensor]:
    """Of queries, keys and values. Every attention backend reads these names."""
    return [layer._q_scale, layer._k_scale, layer._v_scale]  # noqa: SLF001


def has_plain_pages(layer: Attention, device: torch.device) -> bool:
    """Say whether the backend keeps keys beside values, and reads device tables."""
    # The portable platform's backend has no name.
    return device.type == "cpu" or layer.attn_backend.get_name() in PLAIN_BACKENDS


def typed_cache(layer: Attention) -> torch.Tensor:
    """Triton has no E4M3 before sm_89, so our kernels take its bytes there."""
    cache = layer.kv_cache
    if cache.itemsize > 1:
        return cache
    takes_bytes = cache.is_cuda and not current_platform.supports_fp8()
    return cache.view(torch.uint8 if takes_bytes else FP8)


def has_plain_cache(layer: Attention, device: torch.device) -> bool:
    """Whether our kernels can read and write this layer's cache."""
    return (
        has_plain_pages(layer, device)
        and layer.kv_cache_dtype in PLAIN_CACHE_DTYPES
        and all(scale.numel() == 1 for scale in cache_scales(layer))
    )


def normed(
    update: torch.Tensor,
    residual: torch.Tensor | None,
    norm: RMSNorm,
    dtype: torch.dtype,
) -> tuple[Scaled, torch.Tensor]:
    return add_norm(update, residual, norm.weight, norm.variance_epsilon, dtype)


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
        self,
        x: torch.Tensor,
        sublayer: Callable[..., torch.Tensor],
        *extra: torch.Tensor,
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
        quantization: QuantizationConfig | None,
        name: str,
    ):
        super().__init__()
        self.head_dim = draft.head_dim
        self.norm_eps = draft.norm_eps
        self.value_scale = draft.value_scale
        self.fuses_write = False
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

    def _rotation(self, positions: torch.Tensor, k_norms: torch.Tensor) -> Rotation:
        table, neox = self.rope.cos_sin_cache, self.rope.is_neox_style
        q_norm = self.q_norm.weight
        return Rotation(q_norm, k_norms, table, positions, self.norm_eps, neox)

    def split(
        self, projected: torch.Tensor, positions: torch.Tensor, k_norms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Turn [layers, tokens, projection] into q, k and v, ready for attention.

        The context's projection has no query heads.
        """
        heads = projected.unflatten(-1, (-1, self.head_dim))
        rotation = self._rotation(positions, k_norms)
        queries, keys = norm_rope(heads, rotation, self.num_kv_heads)
        values = heads[:, :, -self.num_kv_heads :]
        if self.value_scale != 1:
            values = values * self.value_scale
        return queries, keys, values

    def destination(self, slots: torch.Tensor) -> Destination:
        return Destination(typed_cache(self.attn), slots, *cache_scales(self.attn)[1:])

    def write(
        self,
        projected: torch.Tensor,
        positions: torch.Tensor,
        k_norms: torch.Tensor,
        layers: Sequence[Destination],
    ) -> torch.Tensor:
        """Do as `split` does, but write keys and values straight to the cache."""
        attn = self.attn
        in_fp8 = attn.query_quant is not None and attn.impl.supports_quant_query_input
        return cache_write(
            projected.unflatten(-1, (-1, self.head_dim)),
            self._rotation(positions, k_norms),
            layers,
            self.value_scale,
            cache_scales(attn)[0] if in_fp8 else None,
        )

    def attend(self, x: Scaled, positions: torch.Tensor) -> torch.Tensor:
        """The heads' outputs, before their projection."""
        projected, k_norms = project(self.qkv_proj, x), self.k_norm.weight[None]
        by_layer = get_forward_context().slot_mapping
        assert isinstance(by_layer, dict)
        slots = by_layer.get(self.attn.layer_name)
        if slots is None or not self.fuses_write:
            parts = self.split(projected, positions, k_norms)
            return self.attn(*(part[0].flatten(1) for part in parts))
        queries = self.write(projected, positions, k_norms, [self.destination(slots)])
        return self.attn(queries, None, None, output_dtype=projected.dtype)

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = quantize(hidden, input_dtype(self.qkv_proj))
        return self.o_proj(self.attend(x, positions))


class BlockLayer(nn.Module):
    """The cache knows it by `prefix`, and a quantization's rules by `name`."""

    def __init__(
        self,
        draft: DraftDescription,
        mask: LayerMask,
        cache: CacheConfig,
        prefix: str,
        quantization: QuantizationConfig | None,
        name: str,
        width: int,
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
        self,
        update: torch.Tensor,
        residual: torch.Tensor | None,
        positions: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The next norm adds `update` to `residual`.

        An update is [parts, rows, size], and stands for the sum of its parts.
        """
        attention, mlp = self.self_attn, self.mlp
        if self.convolves:
            dtype = update.dtype
            x, residual = normed(update, residual, self.input_layernorm, dtype)
            parts = self.attention_conv(x.values, attention, positions)[None]
            x, residual = normed(parts, residual, self.post_attention_layernorm, dtype)
            parts = self.mlp_conv(x.values, self._mlp)[None]
        else:
            dtype = input_dtype(attention.qkv_proj)
            x, residual = normed(update, residual, self.input_layernorm, dtype)
            x = quantize(attention.attend(x, positions), input_dtype(attention.o_proj))
            parts = project(attention.o_proj, x, may_split=True)
            dtype = input_dtype(mlp.gate_up_proj)
            x, residual = normed(parts, residual, self.post_attention_layernorm, dtype)
            parts = project(mlp.down_proj, self._gated(x), may_split=True)
        return parts, residual

    def _gated(self, x: Scaled) -> Scaled:
        return project_gated(self.mlp.gate_up_proj, x, input_dtype(self.mlp.down_proj))

    def _mlp(self, hidden: torch.Tensor) -> torch.Tensor:
        x = quantize(hidden, input_dtype(self.mlp.gate_up_proj))
        return project(self.mlp.down_proj, self._gated(x))[0]
