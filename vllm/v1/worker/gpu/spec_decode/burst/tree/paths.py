"""Turns a batch's rows into trees before the target, and into chains after it."""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.input_batch import InputBatch


class Rows(NamedTuple):
    slots: torch.Tensor  # [requests]
    query_starts: torch.Tensor  # [requests + 1] of tokens
    logit_starts: torch.Tensor  # [requests + 1]
    positions: torch.Tensor  # in and out [tokens]
    input_ids: torch.Tensor  # in and out [tokens]


class Paths(NamedTuple):
    nodes: torch.Tensor  # [requests, nodes] by depth, of those that were accepted
    lengths: torch.Tensor  # [requests] with the root. 0 for a request with no drafts


class Emission(NamedTuple):
    """Where the accepted paths are written as the step's result."""

    seq_lens: torch.Tensor  # [requests]
    prefill_lens: torch.Tensor  # [slots]
    # The fields of a `Verdict`.
    tokens: torch.Tensor
    num_sampled: torch.Tensor
    num_rejected: torch.Tensor


def may_have_trees(batch: InputBatch) -> bool:
    """Only a prefill with no drafts beside it, outside our graphs, is left to vLLM."""
    return bool(
        batch.num_draft_tokens or batch.decode_graph_eligible or not batch.has_prefill
    )


@triton.jit
def _assign_positions_kernel(
    rows: Rows,
    trees: Trees,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, LANES)
    slot, start = tl.load(rows.slots + request), tl.load(rows.query_starts + request)
    count = tl.load(rows.query_starts + request + 1) - start
    scored = tl.load(rows.logit_starts + request + 1) - tl.load(
        rows.logit_starts + request
    )
    is_tree = (count == scored) & (count > 1) & (count <= NODES) & (slot >= 0)
    tl.store(trees.slots + request, tl.where(is_tree, slot, -1))
    moved = is_tree & (node > 0) & (node < count)
    depths = tl.load(trees.depths + slot * NODES + node, moved, 0)
    root = tl.load(rows.positions + start, is_tree, 0)
    tl.store(rows.positions + start + node, root + depths, moved)


@triton.jit
def _find_accepted_paths_kernel(
    rows: Rows,
    drawn_ptr: tl.tensor,  # [logits] the target's token after each
    drawn_stride: tl.tensor,
    trees: Trees,
    paths: Paths,
    masks_ptr: tl.tensor,  # in and out [slots] the lookup masks of `DraftStats`
    emission: Emission,  # or None
    NODES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, LANES)
    slot, start = tl.load(trees.slots + request), tl.load(rows.query_starts + request)
    first = tl.load(rows.logit_starts + request)
    scored, is_tree = tl.load(rows.logit_starts + request + 1) - first, slot >= 0
    exists, at = is_tree & (node < scored), slot * NODES + node
    parents = tl.load(trees.parents + at, exists, 0)
    tokens = tl.load(rows.input_ids + start + node, exists, -1)
    wanted = tl.load(drawn_ptr + (first + parents) * drawn_stride)
    is_wrong, root = tokens != wanted, tl.load(rows.positions + start)
    if emission is not None:
        # A step that starts inside the prefill has placeholders for drafts.
        prefill_len = tl.load(emission.prefill_lens + tl.load(rows.slots + request))
        is_wrong |= root < prefill_len
    is_wrong &= exists & (node > 0)
    wrong = tl.sum(is_wrong.to(tl.int64) << node.to(tl.int64))
    accepted = exists & (tl.load(trees.ancestors + at, exists, 0) & wrong == 0)
    depths = tl.load(trees.depths + at, exists, 0)
    length = tl.max(tl.where(accepted, depths, 0)) + 1
    bits = tl.load(masks_ptr + slot, is_tree, 0) >> node.to(tl.int64) & 1
    masks = tl.sum(tl.where(accepted, bits << depths.to(tl.int64), 0))
    masks |= tl.sum((accepted & (depths == 1) & (node > 1)).to(tl.int64))
    tl.debug_barrier()
    tl.store(masks_ptr + slot, masks, is_tree)
    tl.store(paths.lengths + request, tl.where(is_tree, length, 0))
    tl.store(paths.nodes + request * NODES + depths, node, accepted)
    tl.store(rows.positions + start + node, root + node, exists)
    if emission is None:
        tl.store(rows.input_ids + start + depths, tokens, accepted)
        tl.store(rows.input_ids + start + node, -1, exists & (node >= length))
    else:
        emits = tl.load(emission.seq_lens + request) >= prefill_len
        length, out = tl.where(emits, length, 0), emission.tokens + request * NODES
        given = emits & (accepted | (node == 0))
        drawn = tl.load(drawn_ptr + (first + node) * drawn_stride, given)
        tl.store(out + depths, drawn, given)
        tl.store(out + node, -1, (node >= length) & (node < NODES))
        tl.store(emission.num_sampled + request, length)
        tl.store(emission.num_rejected + request, tl.where(emits, scored - length, 0))


def _sizes(trees: Trees) -> tuple[int, int]:
    return trees.depths.shape[1], triton.next_power_of_2(trees.depths.shape[1])


def assign_positions_triton(rows: Rows, trees: Trees) -> None:
    _assign_positions_kernel[(len(rows.slots),)](
        rows, trees, *_sizes(trees), num_warps=1
    )


def find_accepted_paths_triton(
    rows: Rows,
    drawn: torch.Tensor,
    trees: Trees,
    paths: Paths,
    masks: torch.Tensor,
    emission: Emission | None = None,
) -> None:
    _find_accepted_paths_kernel[(len(rows.slots),)](
        rows,
        drawn,
        drawn.stride(0),
        trees,
        paths,
        masks,
        emission,
        *_sizes(trees),
        num_warps=1,
    )


def assign_positions_reference(rows: Rows, trees: Trees) -> None:
    for request, slot in enumerate(rows.slots.tolist()):
        start, end = rows.query_starts[request : request + 2].tolist()
        scored = int(rows.logit_starts[request + 1] - rows.logit_starts[request])
        fits = 1 < end - start == scored <= trees.depths.shape[1]
        is_tree = fits and slot >= 0
        trees.slots[request] = slot if is_tree else -1
        if is_tree:
            rows.positions[start:end] = (
                rows.positions[start] + trees.depths[slot, :scored]
            )


def find_accepted_paths_reference(
    rows: Rows,
    drawn: torch.Tensor,
    trees: Trees,
    paths: Paths,
    masks: torch.Tensor,
    emission: Emission | None = None,
) -> None:
    for request, slot in enumerate(trees.slots[: len(rows.slots)].tolist()):
        start, end = rows.query_starts[request : request + 2].tolist()
        first, last = rows.logit_starts[request : request + 2].tolist()
        tokens, wanted = rows.input_ids[start:end].tolist(), drawn[first:last].tolist()
        path, paths.lengths[request] = [0], 0
        if slot >= 0:
            root, parents = int(rows.positions[start]), trees.parents[slot].tolist()
            has_placeholders = emission and root < emission.prefill_lens[slot]
            for node, parent in enumerate(
                parents[: 1 if has_placeholders else end - start]
            ):
                if node and parent == path[-1] and tokens[node] == wanted[parent]:
                    path.append(node)
            paths.nodes[request, : len(path)] = torch.tensor(path)
            paths.lengths[request] = len(path)
            rows.positions[start:end] = torch.arange(root, root + end - start)
            bits = int(masks[slot])
            masks[slot] = sum((bits >> n & 1) << i for i, n in enumerate(path))
            masks[slot] |= len(path) > 1 and path[1] > 1
            if emission is None:
                rows.input_ids[start:end] = -1
                chain = torch.tensor([tokens[node] for node in path])
                rows.input_ids[start : start + len(path)] = chain
        if emission:
            emits = (
                emission.seq_lens[request] >= emission.prefill_lens[rows.slots[request]]
            )
            given = [wanted[node] for node in path if emits]
            emission.tokens[request] = -1
            emission.tokens[request, : len(given)] = torch.tensor(given)
            emission.num_sampled[request] = len(given)
            emission.num_rejected[request] = len(given) and last - first - len(given)


def assign_positions(rows: Rows, trees: Trees) -> None:
    """Mark the requests whose rows are a tree, and give those positions by depth."""
    run = assign_positions_triton if rows.slots.is_cuda else assign_positions_reference
    run(rows, trees)


def find_accepted_paths(
    rows: Rows,
    drawn: torch.Tensor,
    trees: Trees,
    paths: Paths,
    masks: torch.Tensor,
    emission: Emission | None = None,
) -> None:
    """Find each accepted path, and leave it as the request's drafts, ended by -1.

    With an `emission`, that is filled instead.
    """
    run = find_accepted_paths_triton if drawn.is_cuda else find_accepted_paths_reference
    run(rows, drawn, trees, paths, masks, emission)
