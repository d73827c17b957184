"""Launches our attention kernel for vLLM's layers, with each pass's schedule."""

from dataclasses import dataclass
from typing import Protocol

import torch

from vllm.forward_context import get_forward_context
from vllm.model_executor.drafters.layers import cache_scales, typed_cache
from vllm.model_executor.kernels.burst import card_of
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.burst.split_kv import (
    Geometry,
    SplitKVSchedule,
    choose_tiling,
    schedule_splits,
)
from vllm.v1.attention.backends.burst.tree import (
    Launch,
    Paged,
    Softmax,
    Trees,
    tree_attention,
)

# These are the fewest rows that a matrix product takes.
DECODE_QUERIES = 16


@dataclass
class Step:
    """A step with trees gives our kernel each request of up to `max_rows`."""

    max_rows: int = 0  # The step has no trees.


class Requests(Protocol):
    """These are the names in FlashAttention's and Triton's metadata."""

    block_table: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor


def geometry_of(layer: Attention, device: torch.device) -> Geometry:
    widest = max(layer.head_size, layer.head_size_v)
    return Geometry(
        layer.num_kv_heads,
        layer.num_heads // layer.num_kv_heads,
        layer.head_size_v,
        layer.sliding_window,
        choose_tiling(widest, layer.dtype.itemsize, card_of(device)),
    )


def decode_geometry(shape: Geometry) -> Geometry:
    """With no drafts a tree's tile is mostly padding, which costs a small card time."""
    if shape.group > DECODE_QUERIES:
        return shape
    tiling = shape.tiling._replace(queries=DECODE_QUERIES, wide_queries=DECODE_QUERIES)
    return shape._replace(tiling=tiling)


def paged_of(layer: Attention, requests: Requests) -> Paged:
    return Paged(
        typed_cache(layer),
        requests.block_table,
        requests.query_start_loc,
        requests.seq_lens,
        *cache_scales(layer),
    )


def softmax_of(layer: Attention) -> Softmax:
    impl = vars(layer.impl)
    return Softmax(impl["scale"], impl["logits_soft_cap"], impl["sinks"])


class Launcher:
    """The layers of one geometry share a schedule, which the first of them makes."""

    def __init__(self, trees: Trees):
        self.trees, self.device = trees, trees.slots.device
        self.splits: dict[Geometry, SplitKVSchedule] = {}
        # By geometry, the forward context and the `max_rows` of the latest schedule.
        self.scheduled: dict[Geometry, tuple[object, int]] = {}

    def add(self, shape: Geometry) -> Geometry:
        if shape not in self.splits:
            num_reqs = len(self.trees.slots)
            self.splits[shape] = SplitKVSchedule.allocate(shape, num_reqs, self.device)
        return shape

    def attend(
        self,
        query: torch.Tensor,
        paged: Paged,
        softmax: Softmax,
        output: torch.Tensor,
        shape: Geometry,
        max_rows: int,
        may_start_early: bool = True,
    ) -> None:
        """A CUDA graph records the schedule's kernel too."""
        splits, context = self.splits[shape], get_forward_context()
        latest, its_rows = self.scheduled.get(shape, (None, 0))
        if latest is not context or its_rows != max_rows:
            self.scheduled[shape], may_start_early = (context, max_rows), False
            starts, lengths = paged.query_starts, paged.seq_lens
            schedule_splits(starts, lengths, max_rows, shape, splits.table)
        launch = Launch(shape, splits, max_rows, may_start_early)
        tree_attention(query, paged, self.trees, softmax, output, launch)
