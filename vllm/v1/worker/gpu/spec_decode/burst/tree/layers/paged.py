"""What the families with a paged KV cache share: a commit only moves its entries."""

from collections.abc import Mapping
from typing import Any

import torch

from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs, TreeLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.moves import Movable, group_caches, move
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import Paths


class PagedLayers(TreeLayers):
    def __init__(self, layers: Mapping[str, Any], inputs: TreeInputs):
        super().__init__(layers, inputs)
        self.caches: list[tuple[int, Movable]] = []  # With the KV group of each.

    def cache_of(self, layer: Any) -> torch.Tensor:
        """Give a layer's cache as [pages, KV heads, page size, channels]."""
        return layer.kv_cache

    def bind(self, config: KVCacheConfig, block_tables: BlockTables) -> None:
        self.block_tables = block_tables
        caches = {name: self.cache_of(layer) for name, layer in self.layers.items()}
        self.caches = group_caches(config, caches)

    def commit(self, paths: Paths, num_rejected: torch.Tensor) -> None:
        """Keys were rotated for their depth, so they need only move."""
        starts, slots = self.buffers.query_start_loc, self.block_tables.slot_mappings
        for group, caches in self.caches:
            move(caches, starts, slots[group], paths)
