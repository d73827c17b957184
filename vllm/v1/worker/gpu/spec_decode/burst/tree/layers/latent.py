"""Trees on dense latent attention (MLA), where a commit moves each token's latent.

vLLM's layer divides a batch into decodes, which read the latents as they are, and
prefills. In a step that may have trees, every short request counts as a decode, and
our kernel runs those. The backend runs long prefills, and all other steps.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.config.burst.plan import with_vllm_k
from vllm.forward_context import get_forward_context
from vllm.model_executor.drafters.layers import PLAIN_CACHE_DTYPES, cache_scales
from vllm.model_executor.kernels.burst import card_of
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonDecodeMetadata,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.attention.backends.burst.latent import (
    Latents,
    Queries,
    latent_attention,
    latent_geometry,
    takes_sizes,
)
from vllm.v1.attention.backends.burst.split_kv import (
    Geometry,
    SplitKVSchedule,
    schedule_splits,
)
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.paged import PagedLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import may_have_trees

# Our kernel takes a prefill of up to this many rows, as FlashMLA's decode kernel does.
# Reading latents takes about three times the arithmetic of a prefill's own attention.
MAX_LATENT_ROWS = 128
LATENT_BACKENDS = "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"
# Our kernel computes what these do. A subclass may compute something else.
KNOWN_IMPLS = (
    "vllm.platforms.portable.latent.PortableMLAImpl",
    "vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAImpl",
    "vllm.v1.attention.backends.mla.flashinfer_mla.FlashInferMLAImpl",
    "vllm.v1.attention.backends.mla.flashmla.FlashMLAImpl",
    "vllm.v1.attention.backends.mla.triton_mla.TritonMLAImpl",
)


@dataclass
class Step:
    """The family tells its layers' metadata builders whose kernel runs the decodes."""

    needs_our_kernel: bool = False


class TreeDecodeMetadata(MLACommonDecodeMetadata):
    """Marks the decodes that our kernel runs."""


class TreeLatentBuilder(MLACommonMetadataBuilder[MLACommonMetadata[Any]]):
    """Some backends would take trees of unequal sizes for prefills."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MAX_LATENT_ROWS

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ):
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self.step: Step = layer.tree_step
        self.stock = layer.get_attn_backend().__base__.get_builder_cls()(
            kv_cache_spec, layer_names, with_vllm_k(vllm_config, 0), device
        )
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, self.stock.metadata_cls
        )
        self.chunked_prefill_workspace = self.stock.chunked_prefill_workspace
        self.supports_draft_decode_metadata_update = (
            self.stock.supports_draft_decode_metadata_update
        )

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata[Any]) -> None:
        """A draft's later passes have one row a request, so the backend runs them."""
        self.stock.update_draft_decode_metadata(metadata)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLACommonMetadata[Any]:
        batch = common_attn_metadata
        if not self.step.needs_our_kernel or batch.max_query_len == 1:
            return self.stock.build(common_prefix_len, batch, fast_build)
        # The host knows only the sum of the trees' rows. That is enough to find the
        # first long prefill, since vLLM puts the requests with drafts first.
        metadata = super().build(common_prefix_len, batch, fast_build)
        if metadata.decode is not None:
            metadata.decode = TreeDecodeMetadata(**vars(metadata.decode))
        return metadata


@cache
def _with_trees(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    return subclass_attention_backend("Tree", backend, TreeLatentBuilder)


class TreeLatentAttention(PagedLayers):
    layers: Mapping[str, MLAAttention]
    handles = MLAAttention

    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        super().__init__(layers, inputs)
        device, num_reqs = self.buffers.device, self.buffers.max_num_reqs
        self.step = Step()
        self.splits: dict[Geometry, SplitKVSchedule] = {}
        self.scheduled_pass: object = None  # Its forward context.
        for layer in layers.values():
            shape = latent_geometry(
                layer.num_heads, layer.kv_lora_rank, card_of(device)
            )
            if shape not in self.splits:
                self.splits[shape] = SplitKVSchedule.allocate(shape, num_reqs, device)
            layer.tree_step = self.step
            layer.attn_backend = _with_trees(layer.attn_backend)
            impl = vars(layer.impl)
            impl["forward_mqa"] = partial(self._decode, layer.impl.forward_mqa, shape)
            if config := impl.get("_vllm_config"):
                # TRITON_MLA would reserve gigabytes for drafts that it never runs.
                impl["_vllm_config"] = with_vllm_k(config, 0)

    @classmethod
    def why_not(cls, layer: AttentionLayerBase, device: torch.device) -> str | None:
        if type(layer) is not MLAAttention:
            return f"the target's latent attention is {type(layer).__name__}"
        features = {
            "is sparse": layer.use_sparse or layer.indexer is not None,
            "has a window": layer.sliding_window is not None,
            "attends both ways": layer.non_causal_multi_token_decode,
            f"has latents of {layer.kv_lora_rank} and {layer.qk_rope_head_dim}": (
                not takes_sizes(layer.kv_lora_rank, layer.qk_rope_head_dim)
            ),
            f"has a {layer.kv_cache_dtype} cache that our kernel cannot read": (
                layer.kv_cache_dtype not in PLAIN_CACHE_DTYPES
                or any(scale.numel() > 1 for scale in cache_scales(layer))
            ),
        }
        if found := next((name for name, has in features.items() if has), None):
            return f"the target's latent attention {found}"
        impl = type(layer.impl)
        if f"{impl.__module__}.{impl.__qualname__}" not in KNOWN_IMPLS:
            return (
                f"the attention backend is {layer.attn_backend.get_name()} (trees need "
                f"one of {', '.join(LATENT_BACKENDS)})"
            )
        return None

    def cache_of(self, layer: Any) -> torch.Tensor:
        return layer.kv_cache[:, None]

    def prepare(self, batch: InputBatch | None) -> None:
        if batch is None or may_have_trees(batch):
            self.step.needs_our_kernel = True
            return
        # vLLM sorts a prefill that is as long as a whole tree before the decodes. A
        # backend may then run those as prefills, by lengths that are only upper bounds.
        rows = batch.num_scheduled_tokens
        self.step.needs_our_kernel = bool(rows[0] > 1 and rows.min() == 1)
        if self.step.needs_our_kernel:
            self.trees.slots.fill_(-1)

    def _schedule(self, latents: Latents) -> None:
        """The first layer of a pass does this, so that a CUDA graph records it."""
        if self.scheduled_pass is get_forward_context():
            return
        self.scheduled_pass = get_forward_context()
        starts, lengths = latents.query_starts, latents.seq_lens
        for shape, splits in self.splits.items():
            schedule_splits(starts, lengths, MAX_LATENT_ROWS, shape, splits.table)

    def _decode(
        self,
        stock: Callable[..., tuple[torch.Tensor, torch.Tensor | None]],
        shape: Geometry,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_cache: torch.Tensor,
        metadata: MLACommonMetadata[Any],
        layer: MLAAttention,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """This runs inside vLLM's attention op, which is never compiled."""
        decode = metadata.decode
        if not isinstance(decode, TreeDecodeMetadata):
            return stock(q, kv_cache, metadata, layer)
        if not isinstance(q, tuple):  # vLLM has joined the parts to quantize them.
            q = q[..., : layer.kv_lora_rank], q[..., layer.kv_lora_rank :]
        q_scale, cache_scale, _ = cache_scales(layer)
        starts = metadata.query_start_loc[: metadata.num_decodes + 1]
        latents = Latents(
            kv_cache, decode.block_table, starts, decode.seq_lens, cache_scale
        )
        self._schedule(latents)
        out = q[0].new_empty(q[0].shape, dtype=layer.act_dtype)
        queries, splits = Queries(*q, q_scale), self.splits[shape]
        latent_attention(queries, latents, self.trees, layer.scale, out, shape, splits)
        return out, None
