"""Trees on plain attention: our kernel runs the layer, and a commit moves K and V."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from vllm.model_executor.drafters.layers import cache_scales, has_plain_cache
from vllm.model_executor.kernels.burst import card_of
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.burst.split_kv import (
    Geometry,
    SplitKVSchedule,
    choose_tiling,
    schedule_splits,
)
from vllm.v1.attention.backends.burst.tree import Launch, Paged, Softmax, tree_attention
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.paged import PagedLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import may_have_trees

# Our kernel also takes a prefill of up to this many rows, which saves a launch a layer.
# It is a guess at where the backend's own kernel would gain more.
MAX_PREFILL_ROWS = 1024
# A tile of wider heads would not fit in the shared memory of every card.
MAX_HEAD_SIZE = 256
# Our kernel computes what these do. A subclass may compute something else.
KNOWN_IMPLS = (
    *("FlashAttentionImpl", "FlashAttentionDiffKVImpl", "PortableAttentionImpl"),
    *("TritonAttentionImpl", "TritonAttentionDiffKVImpl"),
)


class TreeAttention(PagedLayers):
    layers: Mapping[str, Attention]
    handles = AttentionLayerBase

    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        super().__init__(layers, inputs)
        buffers = inputs.buffers
        self.is_needed = False
        self.launches: dict[Geometry, Launch] = {}
        for layer in self.layers.values():
            dims = layer.head_size, layer.head_size_v
            shape = Geometry(
                layer.num_kv_heads,
                layer.num_heads // layer.num_kv_heads,
                layer.head_size_v,
                layer.sliding_window,
                choose_tiling(max(dims), layer.dtype.itemsize, card_of(buffers.device)),
            )
            if shape not in self.launches:
                splits = SplitKVSchedule.allocate(
                    shape, buffers.max_num_reqs, buffers.device
                )
                self.launches[shape] = Launch(shape, splits, MAX_PREFILL_ROWS)
            # A backend can only be replaced for the whole process, and the one that
            # vLLM chose must still run the steps that have no trees.
            stock = layer.impl.forward
            vars(layer.impl)["forward"] = partial(self._forward, stock, shape)

    @classmethod
    def why_not(cls, layer: AttentionLayerBase, device: torch.device) -> str | None:
        if type(layer) is not Attention or layer.attn_type != AttentionType.DECODER:
            return f"the target has {type(layer).__name__} layers of another kind"
        impl = layer.impl
        if type(impl).__name__ not in KNOWN_IMPLS:
            return (
                f"the attention backend is {layer.attn_backend.get_name()} (trees need "
                "--attention-backend FLASH_ATTN or TRITON_ATTN)"
            )
        features = {
            "ALiBi": getattr(impl, "alibi_slopes", None) is not None,
            "chunks": getattr(impl, "chunk_lookback", -1) >= 0,
            f"heads wider than {MAX_HEAD_SIZE}": (
                max(layer.head_size, layer.head_size_v) > MAX_HEAD_SIZE
            ),
            f"a {layer.kv_cache_dtype} cache in a form that our kernel cannot read": (
                not has_plain_cache(layer, device)
            ),
        }
        found = next((name for name, has in features.items() if has), None)
        return found and f"the target's attention has {found}"

    def prepare(self, batch: InputBatch | None) -> None:
        self.is_needed = batch is None or may_have_trees(batch)
        max_rows = MAX_PREFILL_ROWS
        if batch is not None and batch.num_scheduled_tokens.max() > max_rows:
            # The backend's kernel runs anyway, so it gets every prefill.
            max_rows = self.trees.depths.shape[1]
        for shape, launch in self.launches.items():
            if launch.max_rows != max_rows:
                self.launches[shape] = launch._replace(max_rows=max_rows)

    def _schedule(self) -> None:
        starts, lengths = self.buffers.query_start_loc, self.buffers.seq_lens
        for shape, splits, max_rows, _ in self.launches.values():
            schedule_splits(starts, lengths, max_rows, shape, splits.table)

    def _forward(
        self,
        stock: Callable[..., torch.Tensor],
        shape: Geometry,
        *args: Any,
        output: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        """This runs inside vLLM's attention op, which is never compiled."""
        layer, query, _, _, cache, metadata = args
        if not self.is_needed or metadata is None or metadata.max_query_len == 1:
            return stock(*args, output=output, **kwargs)
        launch = self.launches[shape]
        if self.enter_pass():
            self._schedule()
            launch = launch._replace(may_start_early=False)
        if metadata.max_query_len > launch.max_rows:
            stock(*args, output=output, **kwargs)
        paged = Paged(
            cache.view(FP8) if cache.itemsize == 1 else cache,
            metadata.block_table,
            metadata.query_start_loc,
            metadata.seq_lens,
            *cache_scales(layer),
        )
        softmax = Softmax(
            layer.impl.scale, layer.impl.logits_soft_cap, layer.impl.sinks
        )
        tree_attention(query, paged, self.trees, softmax, output, launch)
        return output
