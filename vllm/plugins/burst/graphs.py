"""Has a runner capture CUDA graphs for the sizes of step that a budget chooses."""

from functools import wraps
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.plugins.burst.trees import SHORT_PREFILL
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.spec_decode.burst.budget.menu import (
    GRAPH_ROWS,
    SPARE_ROWS,
    Menu,
)

FULL = CUDAGraphMode.FULL
# Coarser than the base's, since each graph costs start-up time and memory.
REQUESTS = 1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 1025, 64)
# Beyond this, a step with no drafts is better off with the base's attention.
SHORT_CONTEXT = 2048


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit] * (limit > 0)


def _has_decode_graphs(mode: CUDAGraphMode) -> bool:
    return mode.decode_mode() == FULL and mode.separate_routine()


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
    for rows in _up_to(GRAPH_ROWS, most_rows):
        requests = min(rows, manager.max_num_reqs)
        longest = min(max(rows, nodes), SHORT_PREFILL)
        graph = BatchExecutionDescriptor(FULL, rows, requests, max_query_len=longest)
        manager._capture_descs.setdefault(FULL, []).append(graph)
        for total in range(first, rows + 1):
            manager._candidates.setdefault((total, 0), []).insert(0, graph)
        first = rows + 1


def most_tree_rows(config: Any) -> int:
    """Of a graph with trees, or 0 if the config allows none."""
    compilation = config.compilation_config
    if not _has_decode_graphs(compilation.cudagraph_mode):
        return 0
    limit = decode_cudagraph_capture_max_tokens(compilation)
    each = min(config.model_config.max_model_len, SHORT_PREFILL)
    return min(limit, GRAPH_ROWS[-1], config.scheduler_config.max_num_seqs * each)


def thin_out_pieces(manager: Any) -> None:
    """With trees, few steps take the base's piecewise graphs, so fewer are captured."""
    pieces = manager._capture_descs.get(CUDAGraphMode.PIECEWISE, [])
    dropped = {graph for graph in pieces[1:] if graph.num_tokens not in GRAPH_ROWS}
    pieces[:] = [graph for graph in pieces if graph not in dropped]
    for (rows, _), graphs in manager._candidates.items():
        if dropped.intersection(graphs):
            graphs[:] = [[graph for graph in pieces if graph.num_tokens >= rows][-1]]


def admit_prefills(runner: Any) -> None:
    """Has steps with a short prefill replay the trees' graphs too.

    The base would launch each layer's attention from Python, and the GPU would wait.
    """
    gather = runner.gather_batch_req_state

    @wraps(gather)
    def gather_and_admit(*args: Any) -> Any:
        state, uniform_width = gather(*args)
        if state is not None and not state.decode_graph_eligible:
            fits = state.num_tokens <= most_tree_rows(runner.vllm_config)
            fits &= state.num_scheduled_tokens.max() <= SHORT_PREFILL
            lengths = runner.req_states.num_computed_tokens_np[state.idx_mapping_np]
            has_drafts = state.num_draft_tokens_np is not None
            if fits and (has_drafts or lengths.max() <= SHORT_CONTEXT):
                state = state._replace(decode_graph_eligible=True)
        return state, uniform_width

    runner.gather_batch_req_state = gather_and_admit


def extend(manager: Any, menu: Menu) -> None:
    if not _has_decode_graphs(manager.cudagraph_mode):
        return
    limit = decode_cudagraph_capture_max_tokens(manager.compilation_config)
    if menu.has_trees:
        manager._decode_descs.clear()
        manager._capture_descs[FULL] = []
        thin_out_pieces(manager)
        add_trees(manager, menu.most + 1, most_tree_rows(manager.vllm_config))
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
