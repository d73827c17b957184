"""Divides a batch between our kernel and FlashInfer, which this module imports.

FlashInfer's own kernels are planned on the host, from exact lengths. After a step with
drafts only the device has a decode's length, so vLLM's builder would wait for it. Here
FlashInfer gets the prefills, whose lengths the host knows, and the decodes with no
drafts if its TRT-LLM or XQA kernel runs them, since those read lengths on the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.config.burst.plan import with_vllm_k
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.attention.backends.burst.split_kv import Geometry
from vllm.v1.attention.backends.flashinfer import (
    FlashInferBackend,
    FlashInferMetadata,
    FlashInferMetadataBuilder,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.launcher import (
    Launcher,
    Step,
    decode_geometry,
    geometry_of,
    paged_of,
    softmax_of,
)

# With no drafts a decode has one row, and two in the first pass of a `draft_model`.
DECODE_ROWS = 2


@dataclass
class DividedBatch:
    """Our kernel runs each request of up to `max_rows`, and FlashInfer the others."""

    block_table: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    max_rows: int
    prefills: FlashInferMetadata | None = None
    first_prefill_row: int = 0


def _requests_from(
    first: int, batch: CommonAttentionMetadata
) -> CommonAttentionMetadata:
    assert batch.seq_lens_cpu_upper_bound is not None
    row = int(batch.query_start_loc_cpu[first])
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc[first:] - row,
        query_start_loc_cpu=batch.query_start_loc_cpu[first:] - row,
        seq_lens=batch.seq_lens[first:],
        seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[first:],
        num_reqs=batch.num_reqs - first,
        num_actual_tokens=batch.num_actual_tokens - row,
        max_query_len=batch.max_query_len,
        max_seq_len=batch.max_seq_len,
        block_table_tensor=batch.block_table_tensor[first:],
        slot_mapping=batch.slot_mapping[row:],
    )


def _has_only_new_prompts(batch: CommonAttentionMetadata, rows: np.ndarray) -> bool:
    assert batch.seq_lens_cpu_upper_bound is not None
    return rows.min() > 1 and np.array_equal(batch.seq_lens_cpu_upper_bound, rows)


class TreeFlashInferBuilder(FlashInferMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ):
        # With no K, vLLM takes the host's lengths as exact, and does not wait.
        config = with_vllm_k(vllm_config, 0)
        super().__init__(kv_cache_spec, layer_names, config, device)
        self.reorder_batch_threshold = 1
        if not self.use_trtllm_decode_attention:  # Our kernel needs no update.
            self.supports_draft_decode_metadata_update = True
        layers = config.compilation_config.static_forward_context
        self.step: Step = layers[layer_names[0]].tree_step
        self.is_warm = False

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        return AttentionCGSupport.UNIFORM_BATCH

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> FlashInferMetadata:
        self.is_warm = True
        return super().build_for_cudagraph_capture(common_attn_metadata)

    def build(  # type: ignore[override]
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FlashInferMetadata | DividedBatch:
        batch = common_attn_metadata
        starts = batch.query_start_loc_cpu.numpy()
        rows = np.diff(starts)
        if not (max_rows := self._our_max_rows(batch, rows)):
            return super().build(common_prefix_len, batch, fast_build)
        divided = DividedBatch(
            batch.block_table_tensor, batch.query_start_loc, batch.seq_lens, max_rows
        )
        if rows.max() > max_rows:
            # The host knows only the sum of the trees' rows, but vLLM puts trees first.
            # If a decode comes after a prefill, our kernel overwrites its output.
            first = int(np.argmax(rows > max_rows))
            prefills = _requests_from(first, batch)
            divided.prefills = super().build(common_prefix_len, prefills, fast_build)
            divided.first_prefill_row = int(starts[first])
        return divided

    def _our_max_rows(self, batch: CommonAttentionMetadata, rows: np.ndarray) -> int:
        """Give 0 if FlashInfer runs the whole batch."""
        has_decode_kernel = self.use_trtllm_decode_attention
        if batch.max_query_len == 1:
            return 0 if has_decode_kernel else DECODE_ROWS
        if not self.is_warm and _has_only_new_prompts(batch, rows):
            # FlashInfer compiles its prefill on first use, so it gets the warm-up's.
            self.is_warm = True
            return 0
        if self.step.max_rows:
            return self.step.max_rows
        num_decodes = np.argmax(rows > 1) if has_decode_kernel else 0
        return 0 if rows[num_decodes:].min() > DECODE_ROWS else DECODE_ROWS


TreeFlashInferBackend = subclass_attention_backend(
    "Tree", FlashInferBackend, TreeFlashInferBuilder
)


def share_layer(layer: Attention, launcher: Launcher, step: Step) -> None:
    """Have our kernel and FlashInfer each run their part of `layer`."""
    shape = launcher.add(geometry_of(layer, launcher.device))
    shapes = shape, launcher.add(decode_geometry(shape))
    layer.attn_backend = TreeFlashInferBackend
    vars(layer)["tree_step"] = step
    stock = layer.impl.forward
    vars(layer.impl)["forward"] = partial(_forward, stock, launcher, shapes)


def _forward(
    stock: Callable[..., torch.Tensor],
    launcher: Launcher,
    shapes: tuple[Geometry, Geometry],
    *args: Any,
    output: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor:
    """This runs inside vLLM's attention op, which is never compiled."""
    layer, query, _, _, cache, batch = args
    if not isinstance(batch, DividedBatch):
        return stock(*args, output=output, **kwargs)
    if batch.prefills:
        rows = slice(batch.first_prefill_row, None)
        stock(layer, query[rows], None, None, cache, batch.prefills, output[rows])
    shape = shapes[batch.max_rows == DECODE_ROWS]
    paged, softmax = paged_of(layer, batch), softmax_of(layer)
    launcher.attend(query, paged, softmax, output, shape, batch.max_rows)
    return output
