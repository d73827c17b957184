"""Moves what belongs to an accepted path to the rows that a chain would have had.

A node never comes before its depth, so in rising order nothing is overwritten early.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import Paths

COLUMNS = 2048


@triton.jit
def _move_kernel(
    base_ptr: tl.tensor,  # [pages, heads, PAGE, size]
    offsets_ptr: tl.tensor,  # [tensors] of others like it, or None
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    entry_stride: tl.tensor,
    size: tl.tensor,
    starts_ptr: tl.tensor,  # [requests] first row
    slots_ptr: tl.tensor,  # [rows] where each is, or None if in its own page
    paths: Paths,
    NODES: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request, flat = tl.program_id(0), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    places = base_ptr + (flat // size).to(tl.int64) * head_stride + flat % size
    if offsets_ptr is not None:
        places += tl.load(offsets_ptr + tl.program_id(1))
    start, exists = tl.load(starts_ptr + request).to(tl.int64), flat < HEADS * size
    for depth in range(1, tl.load(paths.lengths + request)):
        source, place = (
            start + tl.load(paths.nodes + request * NODES + depth),
            start + depth,
        )
        if source != place:
            if slots_ptr is not None:
                source = tl.load(slots_ptr + source).to(tl.int64)
                place = tl.load(slots_ptr + place).to(tl.int64)
            x = tl.load(
                places + source // PAGE * page_stride + source % PAGE * entry_stride,
                exists,
            )
            tl.store(
                places + place // PAGE * page_stride + place % PAGE * entry_stride,
                x,
                exists,
            )


class Movable:
    """Holds tensors of one layout and dtype: [pages, heads, page size, size]."""

    def __init__(self, tensors: Sequence[torch.Tensor]):
        first = tensors[0]
        assert first.stride(3) == 1
        self.tensors, self.offsets = tensors, None
        if len(tensors) > 1:
            gaps = [(x.data_ptr() - first.data_ptr()) // x.itemsize for x in tensors]
            self.offsets = torch.tensor(gaps, device="cpu").to(
                first.device, non_blocking=True
            )

    @classmethod
    def of_rows(cls, matrix: torch.Tensor) -> "Movable":
        return cls([matrix[:, None, None]])


def group_caches(
    config: KVCacheConfig, caches: Mapping[str, torch.Tensor]
) -> list[tuple[int, Movable]]:
    """Gather the layers' caches that can move in one launch, with their KV group."""
    alike: dict[tuple[Any, ...], dict[int, torch.Tensor]] = defaultdict(dict)
    for index, group in enumerate(config.kv_cache_groups):
        for cache in (caches[name] for name in group.layer_names if name in caches):
            layout = index, cache.shape, cache.stride(), cache.dtype
            alike[layout][cache.data_ptr()] = cache  # Layers may share a cache.
    return [(layout[0], Movable([*same.values()])) for layout, same in alike.items()]


def move_triton(
    what: Movable, starts: torch.Tensor, slots: torch.Tensor | None, paths: Paths
) -> None:
    first = what.tensors[0]
    _, heads, page, size = first.shape
    grid = len(paths.lengths), len(what.tensors), triton.cdiv(heads * size, COLUMNS)
    _move_kernel[grid](
        first,
        what.offsets,
        *first.stride()[:3],
        size,
        starts,
        slots,
        paths,
        NODES=paths.nodes.shape[1],
        PAGE=page,
        HEADS=heads,
        COLUMNS=COLUMNS,
    )


def move_reference(
    what: Movable, starts: torch.Tensor, slots: torch.Tensor | None, paths: Paths
) -> None:
    depths = torch.arange(paths.nodes.shape[1], device=starts.device)
    moved = (depths < paths.lengths[:, None]) & (paths.nodes != depths)
    first, page = starts[: len(moved), None].long(), what.tensors[0].shape[2]
    sources, places = (first + paths.nodes)[moved], (first + depths)[moved]
    if slots is not None:
        sources, places = slots[sources], slots[places]
    for x in what.tensors:
        x[places // page, :, places % page] = x[sources // page, :, sources % page]


def move(
    what: Movable, starts: torch.Tensor, slots: torch.Tensor | None, paths: Paths
) -> None:
    """A request's rows begin at its `starts`, and lie in the cache at their `slots`."""
    (move_triton if starts.is_cuda else move_reference)(what, starts, slots, paths)
