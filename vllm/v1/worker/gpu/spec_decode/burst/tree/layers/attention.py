"""Trees on plain attention: our kernel runs the layer, and a commit moves K and V."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from vllm.model_executor.drafters.layers import has_plain_cache
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.burst.split_kv import Geometry
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.launcher import (
    Launcher,
    Step,
    geometry_of,
    paged_of,
    softmax_of,
)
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
FLASHINFER = "vllm.v1.attention.backends.flashinfer"


def is_on_flashinfer(layer: Attention) -> bool:
    """We replace that backend's metadata builder, so a subclass does not count."""
    classes = layer.attn_backend, type(layer.impl)
    names = [f"{each.__module__}.{each.__qualname__}" for each in classes]
    return names == [f"{FLASHINFER}.FlashInferBackend", f"{FLASHINFER}.FlashInferImpl"]


class TreeAttention(PagedLayers):
    layers: Mapping[str, Attention]
    handles = AttentionLayerBase

    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        super().__init__(layers, inputs)
        self.step, self.launcher = Step(), Launcher(self.trees)
        for layer in self.layers.values():
            if is_on_flashinfer(layer):
                from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import flashinfer

                flashinfer.share_layer(layer, self.launcher, self.step)
                continue
            shape = self.launcher.add(geometry_of(layer, self.launcher.device))
            # A backend can only be replaced for the whole process, and the one that
            # vLLM chose must still run the steps that have no trees.
            stock = layer.impl.forward
            vars(layer.impl)["forward"] = partial(self._forward, stock, shape)

    @classmethod
    def why_not(cls, layer: AttentionLayerBase, device: torch.device) -> str | None:
        if type(layer) is not Attention or layer.attn_type != AttentionType.DECODER:
            return f"the target has {type(layer).__name__} layers of another kind"
        impl = layer.impl
        if type(impl).__name__ not in KNOWN_IMPLS and not is_on_flashinfer(layer):
            return (
                f"the attention backend is {layer.attn_backend.get_name()} (trees need "
                "vLLM's own FLASH_ATTN, FLASHINFER or TRITON_ATTN)"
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

    def use_trees(self, trees: Trees) -> None:
        self.trees = self.launcher.trees = trees

    def prepare(self, batch: InputBatch | None) -> None:
        self.step.max_rows = MAX_PREFILL_ROWS
        if batch is not None and not may_have_trees(batch):
            self.step.max_rows = 0
        elif batch is not None and batch.num_scheduled_tokens.max() > MAX_PREFILL_ROWS:
            # The backend's kernel runs anyway, so it gets every prefill. The first pass
            # of a `draft_model` has one row more than a tree.
            self.step.max_rows = self.trees.depths.shape[1] + 1

    def _forward(
        self,
        stock: Callable[..., torch.Tensor],
        shape: Geometry,
        *args: Any,
        output: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        """This runs inside vLLM's attention op, which is never compiled."""
        layer, query, *_, metadata = args
        max_rows = self.step.max_rows
        if not max_rows or metadata is None or metadata.max_query_len == 1:
            return stock(*args, output=output, **kwargs)
        if metadata.max_query_len > max_rows:
            stock(*args, output=output, **kwargs)
        paged, softmax = paged_of(layer, metadata), softmax_of(layer)
        self.launcher.attend(query, paged, softmax, output, shape, max_rows)
        return output
