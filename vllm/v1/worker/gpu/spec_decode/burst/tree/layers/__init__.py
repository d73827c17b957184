"""The interface between the runner and one family of the target's layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import Paths


class TreeInputs(NamedTuple):
    trees: Trees
    buffers: InputBuffers
    max_rows: int  # of all the requests that decode in a step with drafts


class TreeLayers(ABC):
    """Runs a tree through all the target's layers of one family."""

    # The family answers for the layers of this class, and of its subclasses.
    handles: ClassVar[type]
    # This replaces vLLM's model state, if the family keeps its state in another way.
    model_state: ClassVar[type[ModelState] | None] = None

    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        self.layers, self.trees, self.buffers = layers, inputs.trees, inputs.buffers

    def use_trees(self, trees: Trees) -> None:
        """Have the passes that are launched or captured from now on read these."""
        self.trees = trees

    @classmethod
    @abstractmethod
    def why_not(cls, layer: AttentionLayerBase, device: torch.device) -> str | None:
        """Say why this family cannot run a tree through `layer`, if it cannot."""

    @abstractmethod
    def bind(self, config: KVCacheConfig, block_tables: BlockTables) -> None:
        """Find the layers' caches, which vLLM has just allocated."""

    @abstractmethod
    def prepare(self, batch: InputBatch | None) -> None:
        """Get ready for the target's pass, or with None for the capture of graphs."""

    @abstractmethod
    def commit(self, paths: Paths, num_rejected: torch.Tensor) -> None:
        """Leave each layer's state as if only the accepted rows had been run."""
