"""Divides a batch between our kernels and vLLM's, which see no speculation."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.config.burst.plan import with_vllm_k
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.burst.recurrent import Requests
from vllm.v1.attention.backends.burst.recurrent.prefill import Prefills
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState


class TreeRequests:
    """Divides a step's requests into those with drafts, which come first, and others.

    A graph's kernels are launched for all requests, so each kind has its own row starts
    on the device, in which the other kind has no rows.
    """

    def __init__(self, max_rows: int, buffers: InputBuffers):
        self.max_rows, self.buffers = max_rows, buffers
        self.count = 0  # of the requests with drafts
        self.takes_all = False  # If not, vLLM's kernels run the others.
        self.starts, self.other_starts = (
            torch.zeros_like(buffers.query_start_loc) for _ in range(2)
        )

    def divide(self, batch: InputBatch | None) -> None:
        self.count, self.takes_all = (
            0,
            batch is not None and batch.decode_graph_eligible,
        )
        if batch is not None and batch.num_draft_tokens:
            assert batch.num_draft_tokens_per_req is not None
            self.count = int(np.flatnonzero(batch.num_draft_tokens_per_req)[-1]) + 1
        starts = self.buffers.query_start_loc
        if batch is None:  # No kernel has any rows while graphs are captured.
            starts = torch.zeros_like(starts)
        torch.minimum(starts, starts[self.count], out=self.starts)
        torch.maximum(starts, starts[self.count], out=self.other_starts)

    def drafted(self, num_reqs: int) -> Requests:
        return Requests(self.starts[: num_reqs + 1], self.buffers.seq_lens[:num_reqs])

    def others(self, num_reqs: int) -> Requests:
        starts = self.other_starts[: num_reqs + 1]
        return Requests(starts, self.buffers.seq_lens[:num_reqs])


class TreeMetadata(NamedTuple):
    """A step that our kernels take part in has this in place of the backend's own."""

    requests: Requests
    block_table: torch.Tensor
    num_rows: int  # that our kernels run
    prefills: Prefills | None = None
    rest: Any = None  # The backend's, for the rows that follow, if there are any.


def _after(batch: CommonAttentionMetadata, first: int) -> CommonAttentionMetadata:
    """Give the batch without the requests before `first`."""
    assert batch.is_prefilling is not None
    assert batch.seq_lens_cpu_upper_bound is not None
    row = int(batch.query_start_loc_cpu[first])
    starts = batch.query_start_loc_cpu[first : batch.num_reqs + 1] - row
    checkpoints = batch.mamba_prefill_checkpoints or {}
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc[first : batch.num_reqs + 1] - row,
        query_start_loc_cpu=starts,
        seq_lens=batch.seq_lens[first:],
        num_reqs=batch.num_reqs - first,
        num_actual_tokens=batch.num_actual_tokens - row,
        max_query_len=int(starts.diff().max()),
        max_seq_len=batch.max_seq_len,
        block_table_tensor=batch.block_table_tensor[first:],
        slot_mapping=batch.slot_mapping[row:],
        is_prefilling=batch.is_prefilling[first:],
        seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[first:],
        mamba_prefill_checkpoints={
            request - first: place for request, place in checkpoints.items()
        }
        or None,
    )


class TreeMetadataBuilder(AttentionMetadataBuilder[Any]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self.requests: TreeRequests = layer.tree_requests
        self.stock = layer.get_attn_backend().__base__.get_builder_cls()(
            kv_cache_spec, layer_names, with_vllm_k(vllm_config, 0), device
        )
        shape = self.requests.buffers.max_num_reqs, 2
        self.checkpoints = torch.zeros(shape, dtype=torch.int32, device=device)
        self.has_checkpoints = False

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        batch, count = common_attn_metadata, self.requests.count
        num_rows = int(batch.query_start_loc_cpu[count])
        assert num_rows <= self.requests.max_rows
        if self.requests.takes_all:
            self._store_checkpoints(batch)
            if batch.max_query_len > 1:
                return self._whole(batch)
        if not count:
            return self.stock.build(common_prefix_len, batch)
        if count == batch.num_reqs:
            return self._whole(batch)
        rest = self.stock.build(common_prefix_len, _after(batch, count))
        drafted = self.requests.drafted(count)
        return TreeMetadata(drafted, batch.block_table_tensor, num_rows, rest=rest)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Any:
        batch = common_attn_metadata
        if batch.max_query_len == 1:
            return self.stock.build_for_cudagraph_capture(batch)
        return self._whole(batch)

    def _whole(self, batch: CommonAttentionMetadata) -> TreeMetadata:
        return TreeMetadata(
            self.requests.drafted(batch.num_reqs),
            batch.block_table_tensor,
            batch.num_actual_tokens,
            Prefills(self.requests.others(batch.num_reqs), self.checkpoints),
        )

    def _store_checkpoints(self, batch: CommonAttentionMetadata) -> None:
        """Few steps have any, so the others copy nothing to the device."""
        wanted = batch.mamba_prefill_checkpoints or {}
        if wanted or self.has_checkpoints:
            table = [wanted.get(row, (0, 0)) for row in range(len(self.checkpoints))]
            async_tensor_h2d(table, out=self.checkpoints)
        self.has_checkpoints = bool(wanted)


@cache
def with_trees(stock: type[AttentionBackend]) -> type[AttentionBackend]:
    builder = {"get_builder_cls": staticmethod(lambda: TreeMetadataBuilder)}
    return type(f"Tree{stock.__name__}", (stock,), builder)


class TreeHybridModelState(MambaHybridModelState):
    """It still moves a request's running state from block to block."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.num_speculative_tokens = 0

    def postprocess_state(
        self,
        idx_mapping: torch.Tensor,
        num_sampled: torch.Tensor | int,
        num_computed_tokens: torch.Tensor | None = None,
    ) -> None:
        """The commit has left no drafts' states to choose among."""
