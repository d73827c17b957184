"""Divides a batch between our kernels and vLLM's, which see no speculation."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from vllm.config import VllmConfig
from vllm.config.burst.plan import with_vllm_k
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.burst.recurrent import Requests
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState


@dataclass
class TreeRequests:
    """Says how many requests, from the first, our kernels run in this step."""

    max_rows: int
    count: int = 0


class TreeMetadata(NamedTuple):
    """A step with drafts has this in place of the backend's own metadata."""

    requests: Requests
    block_table: torch.Tensor
    num_rows: int
    rest: Any  # The backend's, for the rows that follow, or None if there are none.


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

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        batch, count = common_attn_metadata, self.requests.count
        if not count:
            return self.stock.build(common_prefix_len, batch)
        num_rows = int(batch.query_start_loc_cpu[count])
        assert num_rows <= self.requests.max_rows
        if num_rows == batch.query_start_loc_cpu[batch.num_reqs]:
            return self._first(batch, count, num_rows, None)
        rest = self.stock.build(common_prefix_len, _after(batch, count))
        return self._first(batch, count, num_rows, rest)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Any:
        batch = common_attn_metadata
        if batch.max_query_len == 1:
            return self.stock.build_for_cudagraph_capture(batch)
        return self._first(batch, batch.num_reqs, batch.num_actual_tokens, None)

    def _first(
        self, batch: CommonAttentionMetadata, count: int, num_rows: int, rest: Any
    ) -> TreeMetadata:
        requests = Requests(batch.query_start_loc[: count + 1], batch.seq_lens[:count])
        return TreeMetadata(requests, batch.block_table_tensor, num_rows, rest)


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
