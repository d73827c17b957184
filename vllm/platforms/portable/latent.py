"""Dense multi-head latent attention (MLA) in PyTorch, under vLLM's own MLA layer."""

from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

FP8 = torch.float8_e4m3fn
CACHE_DTYPES = "auto", "float16", "bfloat16", "fp8", "fp8_e4m3"


class PortableMLAMetadata(MLACommonMetadata[Any]):
    def __post_init__(self) -> None:
        """vLLM admits only the sizes of head that its kernels have."""


class PortableMLABuilder(MLACommonMetadataBuilder[PortableMLAMetadata]):
    """Requests that decode together have one number of rows, as in TRITON_MLA."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.metadata_cls = PortableMLAMetadata

    def update_draft_decode_metadata(self, metadata: PortableMLAMetadata) -> None:
        """The metadata has only views of the buffers that a draft step advances."""


def _widened(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x.float() * scale if x.dtype == FP8 else x.float()


def _read(
    cache: torch.Tensor, pages: torch.Tensor, length: int, scale: torch.Tensor
) -> torch.Tensor:
    used = pages[: -(-length // cache.shape[1])]
    return _widened(cache[used].flatten(0, 1)[:length], scale)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
) -> torch.Tensor:
    """Each is [tokens, heads, size], and the queries are those of the last keys."""
    visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(0, 1)


class PortableMLAImpl(MLACommonImpl[PortableMLAMetadata]):
    """The cache is [pages, page size, latent and rotary part]."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if self.kv_cache_dtype not in CACHE_DTYPES:
            dtype = self.kv_cache_dtype
            raise NotImplementedError(f"MLA with kv_cache_dtype={dtype} needs a GPU.")

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        rows = (slot_mapping >= 0).nonzero()[:, 0]
        entries = torch.cat([kv_c_normed[rows], k_pe[rows, 0]], 1)
        if kv_cache.itemsize == 1:
            limit = torch.finfo(FP8).max
            entries = (entries / k_scale).clamp(-limit, limit).to(FP8).view(torch.uint8)
        slots, page_size = slot_mapping[rows], kv_cache.shape[1]
        kv_cache[slots // page_size, slots % page_size] = entries.to(kv_cache.dtype)

    def forward_mha(  # type: ignore[override]
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: PortableMLAMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """A prefill projects the latents to each head's keys and values."""
        prefill = attn_metadata.prefill
        assert prefill is not None
        context = prefill.chunked_context
        new = torch.cat([kv_c_normed, k_pe[:, 0]], 1)
        for i, (start, end) in enumerate(pairwise(prefill.query_start_loc.tolist())):
            length = context.context_lens_list[i] if context else 0
            old = _read(kv_c_and_k_pe_cache, prefill.block_table[i], length, k_scale)
            entries = torch.cat([old.to(new.dtype), new[start:end]])
            latent, rope = entries.tensor_split([self.kv_lora_rank], 1)
            heads = self.kv_b_proj(latent)[0].unflatten(1, (self.num_heads, -1))
            k, v = heads.tensor_split([self.qk_nope_head_dim], 2)
            k = torch.cat([k, rope[:, None].expand(-1, self.num_heads, -1)], 2)
            output[start:end] = _attend(q[start:end], k, v, self.scale).flatten(1)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: PortableMLAMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        """The queries have absorbed that projection, so they read the latents."""
        decode = attn_metadata.decode
        assert decode is not None
        q_scale, k_scale = layer._q_scale, layer._k_scale  # noqa: SLF001
        joined = _widened(torch.cat(q, 2) if isinstance(q, tuple) else q, q_scale)
        q = joined.unflatten(0, (attn_metadata.num_decodes, -1))
        out = torch.zeros(*q.shape[:3], self.kv_lora_rank, dtype=layer.act_dtype)
        for i, length in enumerate(decode.seq_lens.tolist()):
            if length:  # A request of none is padding.
                k = _read(kv_c_and_k_pe_cache, decode.block_table[i], length, k_scale)
                v = k[:, : self.kv_lora_rank]
                out[i] = _attend(q[i], k[:, None], v[:, None], self.scale)
        return out.flatten(0, 1), None


class PortableMLA(MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # It has to be a member of AttentionBackendEnum.

    @staticmethod
    def get_impl_cls() -> type[PortableMLAImpl]:
        return PortableMLAImpl

    @staticmethod
    def get_builder_cls() -> type[PortableMLABuilder]:
        return PortableMLABuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # vLLM reads this as any size.
