"""Runs a block draft's attention with our kernel, where vLLM has chosen FlashInfer.

For a block that attends both ways, FlashInfer's builder waits for the GPU in every
step, and on most cards allows no CUDA graph. FlashInfer still lays out the cache.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.attention.backends.burst.split_kv import Geometry
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import (
    TreeAttention,
    is_on_flashinfer,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.launcher import (
    Launcher,
    geometry_of,
    paged_of,
    softmax_of,
)


@dataclass
class Blocks:
    block_table: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor


class BlocksBuilder(AttentionMetadataBuilder[Blocks]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)

    def update_draft_decode_metadata(self, metadata: Blocks) -> None:
        """The metadata has only views of the draft's own buffers."""

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Blocks:
        batch = common_attn_metadata
        return Blocks(batch.block_table_tensor, batch.query_start_loc, batch.seq_lens)


@cache
def _with_blocks(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    return subclass_attention_backend("Block", backend, BlocksBuilder)


class BlockAttentionLayers:
    """Holds the draft's layers that our kernel runs. A block has `width` rows."""

    def __init__(self, layers: Iterable[Attention], width: int, device: torch.device):
        """This precedes vLLM's metadata builders."""
        self.width, self.device = width, device
        self.layers = [
            layer
            for layer in layers
            if is_on_flashinfer(layer) and not TreeAttention.why_not(layer, device)
        ]
        for layer in self.layers:
            layer.attn_backend = _with_blocks(layer.attn_backend)

    def bind(self, causal: dict[str, bool], max_num_reqs: int) -> None:
        """`causal` is by the name of a layer."""
        nodes = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        no_slots = nodes.new_full((max_num_reqs,), -1)
        self.launcher = Launcher(Trees(nodes, nodes, nodes.long(), no_slots))
        for layer in self.layers:
            shape, is_causal = geometry_of(layer, self.device), causal[layer.layer_name]
            if not is_causal:  # Every row then has the window of the block's first.
                window = shape.window and shape.window + self.width - 1
                shape = shape._replace(group=shape.group * self.width, window=window)
            forward = partial(self._forward, self.launcher.add(shape), is_causal)
            vars(layer.impl)["forward"] = forward

    def _forward(
        self,
        shape: Geometry,
        is_causal: bool,
        *args: Any,
        output: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        layer, query, _, _, _, blocks = args
        if blocks is None:  # vLLM is profiling memory.
            return output.zero_()
        softmax, width = softmax_of(layer), self.width
        if is_causal:
            paged = paged_of(layer, blocks)
            self.launcher.attend(query, paged, softmax, output, shape, width)
            return output
        # Rows that all see the same keys are one row with more heads.
        blocks = replace(blocks, query_start_loc=blocks.query_start_loc // width)
        if softmax.sinks is not None:
            sinks = softmax.sinks.view(shape.kv_heads, -1).repeat(1, width)
            softmax = softmax._replace(sinks=sinks.flatten())
        by_head, places = (
            x.unflatten(0, (-1, width))
            .unflatten(2, (shape.kv_heads, -1))
            .swapaxes(1, 2)
            for x in (query, output)
        )
        joined = by_head.contiguous().flatten(1, 3)
        result, paged = output.new_empty(joined.shape), paged_of(layer, blocks)
        # The kernel reads `query_start_loc` before it waits for the launch before it.
        self.launcher.attend(
            joined, paged, softmax, result, shape, 1, may_start_early=False
        )
        places.copy_(result.view(places.shape))
        return output
