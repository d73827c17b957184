"""Runs a draft's attention on the rows of a step with trees."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import TreeAttention
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import Paths


class ChainAttention(TreeAttention):
    """A draft reads each accepted path as a chain, in the rows that its tree had.

    Only the device knows how many rows each request has, and one CUDA graph serves
    every split of them. Our kernel allows that, where a backend's own may not.
    """

    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        chains = inputs.trees._replace(slots=torch.full_like(inputs.trees.slots, -1))
        super().__init__(layers, inputs._replace(trees=chains))

    @classmethod
    def why_not_all(
        cls, layers: Iterable[AttentionLayerBase], device: torch.device
    ) -> str | None:
        reason = next(filter(None, (cls.why_not(x, device) for x in layers)), None)
        return reason and reason.replace("the target", "the draft")

    def commit(self, paths: Paths, num_rejected: torch.Tensor) -> None:
        """The draft runs after the commit, and writes the path's K and V in place."""
