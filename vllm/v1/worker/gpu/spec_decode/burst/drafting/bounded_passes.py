"""Bounds what the passes of MTP and EAGLE attend to, for one step at a time.

The first pass reads the target's own page tables and lengths, which the target has
finished with. Cache slots come from other tables, so the writes do not notice.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from vllm.config.burst.plan import EnginePlan
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.drafting.recent_context import (
    Bound,
    drop_pages,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import KNOWN_IMPLS
from vllm.v1.worker.utils import AttentionGroup


def why_unbounded(layers: Mapping[str, Any]) -> str | None:
    for layer in layers.values():
        if type(layer) is not Attention:
            return f"the draft has {type(layer).__name__} layers"
        # These read the tables and lengths on the device, after the metadata is built.
        if type(layer.impl).__name__ not in KNOWN_IMPLS:
            return f"the draft's attention backend is {layer.attn_backend.get_name()}"
        if layer.sliding_window:
            return "the draft has a sliding window"
    return None


class BoundedPasses:
    def __init__(
        self,
        plan: EnginePlan,
        layers: set[str],
        target_groups: Sequence[Sequence[AttentionGroup]],
        tables: BlockTables,
        dropped: torch.Tensor,
    ):
        """`dropped` gets the tokens that each request's passes leave out."""
        self.dropped, self.tables = dropped, tables
        self.lookahead = plan.num_lookahead_tokens
        self.groups = [g for g in chain(*target_groups) if layers & {*g.layer_names}]
        self.pages = [
            (tables.input_block_tables[index], tables.block_sizes[index])
            for index in sorted({group.kv_cache_group_id for group in self.groups})
        ]
        assert plan.options.draft_context is not None
        # The lengths count the rejected drafts, and the passes to come.
        self.max_rows = plan.options.draft_context + plan.max_drafts
        unit = math.lcm(*(size for _, size in self.pages))
        self.bound = Bound(self.max_rows + self.lookahead, unit)

    def applies_to(self, batch: InputBatch) -> bool:
        """A long prefill's own rows would lie on the pages that go."""
        longest = int(batch.seq_lens_cpu_upper_bound[: batch.num_reqs].max())
        is_long = longest + self.lookahead > self.bound.longest
        return is_long and batch.num_scheduled_tokens.max() <= self.max_rows

    @contextmanager
    def shortened(
        self, batch: InputBatch, metadata: dict[str, Any], max_len: int
    ) -> Iterator[None]:
        lengths = batch.seq_lens[: batch.num_reqs]
        dropped = self.dropped[: batch.num_reqs]
        ends = (lengths + self.lookahead).clamp_(max=max_len)
        dropped.copy_(ends)
        drop_pages(self.pages, ends, self.bound)
        lengths.sub_(dropped.sub_(ends))
        for group in self.groups:
            table = self.tables.input_block_tables[group.kv_cache_group_id]
            group.map_to_kernel_block_table(table)
            group.update_draft_decode_metadata(metadata)
        yield
        lengths.add_(dropped)
        dropped.zero_()
