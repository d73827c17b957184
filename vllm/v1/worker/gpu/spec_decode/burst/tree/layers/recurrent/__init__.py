"""Trees on gated delta nets and Mamba2, with one state for each request.

To vLLM these layers do not speculate: their pages have no room for drafts, and its own
kernels run long prefills and plain decoding. Ours run the requests that have drafts,
and the short prefills that share a graph with them.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.burst.recurrent import Heads, Record
from vllm.v1.attention.backends.burst.recurrent.commit import (
    Accepted,
    AllStates,
    commit,
)
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs, TreeLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.recurrent.layers import (
    SUBCLASSES,
    TreeRecurrentLayer,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.recurrent.metadata import (
    TreeHybridModelState,
    TreeRequests,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import Paths


class TreeRecurrence(TreeLayers):
    layers: Mapping[str, TreeRecurrentLayer]
    handles = MambaBase
    model_state = TreeHybridModelState

    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        super().__init__(layers, inputs)
        self.requests = TreeRequests(inputs.max_rows, inputs.buffers)
        self.alike: dict[Heads, list[TreeRecurrentLayer]] = defaultdict(list)
        for layer in layers.values():
            # A layer is only known to be one of these once the model has built it.
            layer.__class__ = SUBCLASSES[type(layer)]
            layer.take_trees(inputs.trees, self.requests)
            self.alike[layer.heads].append(layer)
        self.records: dict[Heads, Record] = {}
        self.states: dict[Heads, AllStates] = {}
        for heads, members in self.alike.items():
            like = members[0].conv1d.weight.data
            record = Record.allocate(len(members), inputs.max_rows, heads, like)
            self.records[heads] = record
            for index, member in enumerate(members):
                member.record = record.of_layer(index)

    @classmethod
    def why_not(cls, layer: AttentionLayerBase, device: torch.device) -> str | None:
        if (subclass := SUBCLASSES.get(type(layer))) is None:
            return f"the target's recurrent layers are {type(layer).__name__}"
        return subclass.why_not(layer)

    def bind(self, config: KVCacheConfig, block_tables: BlockTables) -> None:
        tables = {
            name: block_tables.input_block_tables[index]
            for index, group in enumerate(config.kv_cache_groups)
            for name in group.layer_names
        }
        for heads, members in self.alike.items():
            states = [layer.states(tables[layer.prefix]) for layer in members]
            self.states[heads] = AllStates(states)

    def prepare(self, batch: InputBatch | None) -> None:
        self.requests.divide(batch)

    def commit(self, paths: Paths, num_rejected: torch.Tensor) -> None:
        requests = self.requests.drafted(self.requests.count)
        accepted = Accepted(self.trees.slots, paths.nodes, num_rejected)
        for heads, record in self.records.items():
            commit(heads, self.states[heads], requests, accepted, record)
