"""Has vLLM capture a CUDA graph for each size of step that the budget chooses.

This is the one file that uses the private tables of vLLM's `CudaGraphManager`.
"""

from dataclasses import replace
from itertools import chain

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.burst.plan import get_plan
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.spec_decode.burst.step_sizes import GRAPH_ROWS, SPARE_ROWS, StepSizes
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
)
from vllm.v1.worker.gpu.model_runner import BatchReqState
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import MAX_PREFILL_ROWS
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.latent import MAX_LATENT_ROWS
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

FULL = CUDAGraphMode.FULL
# These counts are coarser than vLLM's, since a graph costs start-up time and memory.
NUM_REQS = 1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 1025, 64)
# Past `GRAPH_ROWS`, trees get a graph every so many rows, where the config allows it.
LARGE_GRAPH_STEP = 512
# Over a longer context, vLLM's prefill attention gains more than a graph saves. It is
# an estimate, from the time that our kernel takes for each key.
MAX_PREFILL_CONTEXT = 2048
# These backends launch the same kernels for any batch. `AttentionCGSupport.ALWAYS` does
# not promise that: DeepSeek-V4's splits a batch into decodes and prefills on the host.
ANY_BATCH_BUILDERS = (
    *("FlashAttentionMetadataBuilder", "TritonAttentionMetadataBuilder"),
    *("TritonAttentionDiffKVMetadataBuilder", "BlocksBuilder"),
    "PortableAttentionBuilder",
)


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit] * (limit > 0)


def _has_decode_graphs(mode: CUDAGraphMode) -> bool:
    return mode.decode_mode() == FULL and mode.separate_routine()


def _has_connector(config: VllmConfig) -> bool:
    """A connector's prefills cannot replay a full graph.

    It may load or save a prompt between layers, or by the forward context.
    """
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.is_kv_transfer_instance


def _max_request_rows(config: VllmConfig) -> int:
    """Give the most rows of one request that our attention takes."""
    return MAX_LATENT_ROWS if config.model_config.use_mla else MAX_PREFILL_ROWS


def max_tree_rows(config: VllmConfig) -> int:
    """Give the rows of the largest graph with trees, or 0 if there are none."""
    compilation = config.compilation_config
    if not _has_decode_graphs(compilation.cudagraph_mode):
        return 0
    each = min(config.model_config.max_model_len, _max_request_rows(config))
    num_reqs = get_plan(config.speculative_config).max_num_reqs
    rows = min(decode_cudagraph_capture_max_tokens(compilation), num_reqs * each)
    return rows if rows <= GRAPH_ROWS[-1] else rows - rows % LARGE_GRAPH_STEP


def fits_tree_graph(
    state: BatchReqState, requests: RequestState, config: VllmConfig
) -> bool:
    """Say whether a step with a prefill should replay one of the trees' graphs.

    vLLM would launch each layer's attention from Python, and the GPU would wait.
    """
    if _has_connector(config):
        return False
    if state.num_tokens > min(max_tree_rows(config), GRAPH_ROWS[-1]):
        return False
    if state.num_scheduled_tokens.max() > _max_request_rows(config):
        return False
    longest = requests.num_computed_tokens_np[state.idx_mapping_np].max()
    return state.num_draft_tokens_np is not None or longest <= MAX_PREFILL_CONTEXT


def _add_chains(manager: CudaGraphManager, width: int, max_num_reqs: int) -> None:
    """`width` is the rows of each request."""
    by_num_reqs: list[BatchExecutionDescriptor] = []
    for num_reqs in _up_to(NUM_REQS, max_num_reqs):
        graph = BatchExecutionDescriptor(FULL, num_reqs * width, num_reqs, width)
        by_num_reqs += [graph] * (num_reqs + 1 - len(by_num_reqs))
        manager._capture_descs.setdefault(FULL, []).append(graph)
    manager._decode_descs[width, 0, 1] = by_num_reqs


def _add_trees(manager: CudaGraphManager, num_nodes: int, max_num_reqs: int) -> None:
    """Our attention reads each request's rows on the device, so only totals differ."""
    max_rows, first = max_tree_rows(manager.vllm_config), 1
    large = range(GRAPH_ROWS[-1] + LARGE_GRAPH_STEP, max_rows, LARGE_GRAPH_STEP)
    for rows in _up_to((*GRAPH_ROWS, *large), max_rows):
        longest = min(max(rows, num_nodes), _max_request_rows(manager.vllm_config))
        # vLLM gives a dummy run as many requests as its graph has, and drafts for all
        # of them. More than `max_num_reqs` would overrun the draft's buffers.
        num_reqs = min(rows, max_num_reqs)
        graph = BatchExecutionDescriptor(FULL, rows, num_reqs, max_query_len=longest)
        manager._capture_descs.setdefault(FULL, []).append(graph)
        for total in range(first, rows + 1):
            manager._candidates.setdefault((total, 0), []).insert(0, graph)
        first = rows + 1


def _replace_candidates(
    manager: CudaGraphManager,
    replacements: dict[BatchExecutionDescriptor, BatchExecutionDescriptor],
) -> None:
    for candidates in manager._candidates.values():
        candidates[:] = [replacements.get(graph, graph) for graph in candidates]


def _thin_out_piecewise(manager: CudaGraphManager) -> None:
    """With trees, few steps take vLLM's piecewise graphs, so fewer are captured.

    One is dropped only if the next larger pads no further than a tree's graph would.
    """
    kept: list[BatchExecutionDescriptor] = []
    replacements = {}
    for graph in manager._capture_descs.get(CUDAGraphMode.PIECEWISE, []):
        rows = graph.num_tokens
        padded = next((size for size in GRAPH_ROWS if size >= rows), rows)
        if kept and kept[-1].num_tokens <= min(padded, 2 * rows - 1):
            replacements[graph] = kept[-1]
        else:
            kept.append(graph)
    if kept:
        manager._capture_descs[CUDAGraphMode.PIECEWISE] = kept
    _replace_candidates(manager, replacements)


def takes_any_batch(attn_groups: list[list[AttentionGroup]]) -> bool:
    """Say whether a graph of one mix of decodes and prefills is right for another."""
    builders = (
        each for group in chain(*attn_groups) for each in group.metadata_builders
    )
    return all(type(each).__name__ in ANY_BATCH_BUILDERS for each in builders)


def join_piecewise(manager: CudaGraphManager, max_num_reqs: int) -> None:
    """Capture each piecewise graph whole, for backends that can do so with any batch.

    With chains, a step with a prefill then costs the host one launch, as with trees.
    """
    if _has_connector(manager.vllm_config):
        return
    if not _has_decode_graphs(manager.cudagraph_mode):
        return
    whole = {
        graph: replace(
            graph, cg_mode=FULL, num_reqs=min(graph.num_tokens, max_num_reqs)
        )
        for graph in manager._capture_descs.pop(CUDAGraphMode.PIECEWISE, ())
    }
    manager._capture_descs.setdefault(FULL, []).extend(whole.values())
    _replace_candidates(manager, whole)


def add_step_sizes(
    manager: CudaGraphManager, sizes: StepSizes, max_num_reqs: int
) -> None:
    if not _has_decode_graphs(manager.cudagraph_mode):
        return
    if sizes.has_trees:
        manager._decode_descs.clear()
        manager._capture_descs[FULL] = []
        _thin_out_piecewise(manager)
        _add_trees(manager, sizes.max_drafts + 1, max_num_reqs)
    limit = decode_cudagraph_capture_max_tokens(manager.compilation_config)
    if sizes.has_trees:
        # A tree's graph leaves recurrent states to the commit, and a step with no
        # drafts has no commit. Such a step therefore needs graphs of its own.
        _add_chains(manager, 1, min(limit, max_num_reqs))
    for drafts in () if sizes.has_trees else sizes.short_chains:
        fitting = min(limit, 2 * SPARE_ROWS) // (drafts + 1)
        _add_chains(manager, drafts + 1, min(fitting, max_num_reqs))
    # The largest is captured first, and the others then fit in its memory.
    manager._capture_descs.get(FULL, []).sort(key=lambda graph: -graph.num_tokens)
