"""The drafter's layers in vLLM's paged KV cache."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from vllm.model_executor.drafters.description import LayerMask
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables, make_slot_mappings
from vllm.v1.worker.gpu.spec_decode.burst.drafting.layout import Pages
from vllm.v1.worker.gpu.spec_decode.burst.drafting.recent_context import (
    Bound,
    drop_pages,
)
from vllm.v1.worker.utils import AttentionGroup


class DraftCache:
    """Layers with different windows live in different KV groups, on different pages."""

    def __init__(
        self,
        layers: dict[str, LayerMask],
        config: KVCacheConfig,
        groups: Sequence[Sequence[AttentionGroup]],
        tables: BlockTables,
        max_tokens: int,
        device: torch.device,
    ):
        self.tables = tables
        self.windows = [mask.window for mask in layers.values()]
        group_of = {
            name: index
            for index, kv_group in enumerate(config.kv_cache_groups)
            for name in kv_group.layer_names
        }
        self.layer_groups = [group_of[name] for name in layers]
        # By KV group. vLLM has one causality for all the layers of a group, so
        # where they disagree (without the hybrid manager) all see the whole block.
        self.causal = {
            index: all(
                mask.causal for name, mask in layers.items() if group_of[name] == index
            )
            for index in self.layer_groups
        }
        self.causal_layers = {name: self.causal[group_of[name]] for name in layers}
        slots = make_slot_mappings(len(self.causal), max_tokens, device)
        self.context_slots = dict(zip(self.causal, slots, strict=True))

        self.pages = {}
        for group in chain(*groups):
            index = group.kv_cache_group_id
            table, size = tables.input_block_tables[index], tables.block_sizes[index]
            stride = (group.kernel_block_stride or 0) * (group.kernel_block_size or 0)
            self.pages[index] = Pages(table, table.stride(0), size, stride or size)
            builder = group.get_metadata_builder()
            windowed = any(layers[name].window for name in group.layer_names)
            if windowed and hasattr(builder, "aot_schedule"):
                # FlashAttention plans ahead for the target's window, not for ours.
                builder.aot_schedule = False

    def __iter__(self) -> Iterator[tuple[Pages, torch.Tensor, torch.Tensor]]:
        """Each KV group's pages, context slots and block slots."""
        for index, pages in self.pages.items():
            yield pages, self.context_slots[index], self.tables.slot_mappings[index]

    def layer_slots(self, rows: slice) -> list[torch.Tensor]:
        return [self.context_slots[index][rows] for index in self.layer_groups]

    def bound(self, recent: int | None) -> Bound | None:
        """None where there is nothing to gain. Layers with a window keep all of it."""
        if recent is None or all(self.windows):
            return None
        unit = math.lcm(*(pages.size for pages in self.pages.values()))
        return Bound(max(recent, *(window or 0 for window in self.windows)), unit)

    def drop_pages(self, seq_lens: torch.Tensor, bound: Bound) -> None:
        tables = [(pages.table, pages.size) for pages in self.pages.values()]
        drop_pages(tables, seq_lens, bound)
