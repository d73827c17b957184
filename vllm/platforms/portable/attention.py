"""Paged decoder attention in PyTorch: causal or not, with windows, sinks and caps."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass
class Sequence:
    rows: slice
    length: int
    pages: torch.Tensor
    causal: bool
    biases: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def bias(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """[queries, keys], -inf where hidden. It starts at the first key in view."""
        if window not in self.biases:
            first = self.length - (self.rows.stop - self.rows.start)
            reach = window or self.length
            keys = torch.arange(max(0, first - reach + 1), self.length)
            distance = torch.arange(first, self.length)[:, None] - keys
            seen = (distance < reach) & (distance > (-1 if self.causal else -reach))
            self.biases[window] = seen.to(dtype).log()
        return self.biases[window]


class Sequences(list[Sequence]):
    """With the names that vLLM's backends give to the whole batch."""

    def __init__(self, sequences: Iterable[Sequence], batch: CommonAttentionMetadata):
        super().__init__(sequences)
        self.block_table, self.seq_lens = batch.block_table_tensor, batch.seq_lens
        self.query_start_loc = batch.query_start_loc
        self.max_query_len, self.batch = batch.max_query_len, batch


class PortableAttentionBuilder(AttentionMetadataBuilder[list[Sequence]]):
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        metadata[:] = self.build(0, metadata.batch)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> list[Sequence]:
        batch, page_size = common_attn_metadata, self.kv_cache_spec.block_size
        starts = batch.query_start_loc.tolist()
        causal = torch.as_tensor(batch.causal).expand(batch.num_reqs).tolist()
        sequences = [
            Sequence(
                slice(starts[i], starts[i + 1]),
                length,
                batch.block_table_tensor[i, : -(-length // page_size)].long(),
                causal[i],
            )
            for i, length in enumerate(batch.seq_lens.tolist())
            if length and starts[i] < starts[i + 1]
        ]
        return Sequences(sequences, batch)


def _scales(layer: Any) -> tuple[float, float]:
    """What an FP8 cache's keys and values are multiplied by."""
    return layer._k_scale_float, layer._v_scale_float  # noqa: SLF001


class PortableAttentionImpl(AttentionImpl[Any]):
    """The cache is [pages, KV heads, page size, key and value]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ):
        if alibi_slopes is not None or attn_type != AttentionType.DECODER:
            raise NotImplementedError("ALiBi and encoder attention need a GPU.")
        if kv_cache_dtype not in ("auto", "float16", "bfloat16", *FP8_CACHES):
            raise NotImplementedError(f"kv_cache_dtype={kv_cache_dtype} needs a GPU.")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale
        self.kv_cache_dtype, self.fp8 = kv_cache_dtype, FP8_CACHES.get(kv_cache_dtype)
        self.window, self.sinks = sliding_window, sinks
        self.logits_soft_cap = logits_soft_cap

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.fp8:
            limit = torch.finfo(self.fp8).max
            key, value = (
                (x / scale).clamp(-limit, limit).to(self.fp8).view(kv_cache.dtype)
                for x, scale in zip((key, value), _scales(layer), strict=True)
            )
        entries = torch.cat((key, value), -1)[: len(slot_mapping)].to(kv_cache.dtype)
        if slot_mapping.min() < 0:
            real = slot_mapping >= 0
            entries, slot_mapping = entries[real], slot_mapping[real]
        page_size = kv_cache.shape[2]
        kv_cache[slot_mapping // page_size, :, slot_mapping % page_size] = entries

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: list[Sequence] | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()
        for sequence in attn_metadata or ():
            bias = sequence.bias(self.window, query.dtype)
            cached = kv_cache[sequence.pages].transpose(0, 1).flatten(1, 2)
            in_view = cached[None, :, sequence.length - bias.shape[1] : sequence.length]
            stored = in_view.view(self.fp8 or in_view.dtype)
            k, v = stored.to(query.dtype).tensor_split([self.head_size], -1)
            if self.fp8:
                key_scale, value_scale = _scales(layer)
                k, v = k * key_scale, v * value_scale
            q = query[None, sequence.rows].transpose(1, 2)
            output[sequence.rows] = self._attend(q, k, v, bias)[0].transpose(0, 1)
        return output

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        if not self.logits_soft_cap and self.sinks is None:
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias, scale=self.scale, enable_gqa=True
            )
        k, v = (
            x.repeat_interleave(q.shape[1] // x.shape[1], 1).float() for x in (k, v)
        )
        scores = q.float() @ k.mT * self.scale
        if cap := self.logits_soft_cap:
            scores = torch.tanh(scores / cap) * cap
        scores += bias
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks[:, None, None])
        return (scores - total).exp() @ v


class PortableAttention(AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # It has to be a member of AttentionBackendEnum.

    @staticmethod
    def get_impl_cls() -> type[PortableAttentionImpl]:
        return PortableAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[PortableAttentionBuilder]:
        return PortableAttentionBuilder

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """MiMo announces it, but the cache's shape already tells."""
