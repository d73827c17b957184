"""Has a runner capture CUDA graphs for the sizes of step that a budget chooses."""

from functools import wraps
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.spec_decode.burst.budget.menu import SPARE_ROWS, TREE_ROWS, Menu

FULL = CUDAGraphMode.FULL
# Coarser than the base's, since each graph costs start-up time and memory.
REQUESTS = 1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 1025, 64)


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit] * (limit > 0)


def add_chains(manager: Any, width: int, most_rows: int) -> None:
    """`width` is the rows of each request."""
    by_requests: list[BatchExecutionDescriptor] = []
    for count in _up_to(REQUESTS, min(manager.max_num_reqs, most_rows // width)):
        graph = BatchExecutionDescriptor(FULL, count * width, count, width)
        by_requests += [graph] * (count + 1 - len(by_requests))
        manager._capture_descs.setdefault(FULL, []).append(graph)
    manager._decode_descs[width, 0, 1] = by_requests


def add_trees(manager: Any, nodes: int, most_rows: int) -> None:
    """Our attention reads each request's rows on the device, so only totals differ."""
    first = 1
    for rows in _up_to(TREE_ROWS, min(most_rows, manager.max_num_reqs * nodes)):
        requests = min(rows, manager.max_num_reqs)
        graph = BatchExecutionDescriptor(FULL, rows, requests, max_query_len=nodes)
        manager._capture_descs.setdefault(FULL, []).append(graph)
        for total in range(first, rows + 1):
            manager._candidates.setdefault((total, 0), []).insert(0, graph)
        first = rows + 1


def extend(manager: Any, menu: Menu) -> None:
    mode = manager.cudagraph_mode
    if mode.decode_mode() != FULL or not mode.separate_routine():
        return
    limit = decode_cudagraph_capture_max_tokens(manager.compilation_config)
    if menu.has_trees:
        manager._decode_descs.clear()
        manager._capture_descs[FULL] = []
        add_trees(manager, menu.most + 1, min(limit, 2 * SPARE_ROWS))
    for drafts in [0] if menu.has_trees else menu.short_chains:
        add_chains(manager, drafts + 1, min(limit, 2 * SPARE_ROWS))
    # Smaller graphs then fit in the memory of the largest.
    manager._capture_descs[FULL].sort(key=lambda graph: -graph.num_tokens)


def attach(runner: Any, menu: Menu) -> None:
    initialize = runner.initialize_kv_cache

    @wraps(initialize)
    def initialize_kv_cache(*args: Any, **named: Any) -> None:
        initialize(*args, **named)
        extend(runner.cudagraph_manager, menu)
        # MTP's first pass has the target's rows.
        if manager := getattr(runner.speculator, "prefill_cudagraph_manager", None):
            extend(manager, menu)

    runner.initialize_kv_cache = initialize_kv_cache
