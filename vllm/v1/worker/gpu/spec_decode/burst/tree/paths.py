"""Turns a batch's rows into trees before the target, and into chains after it."""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.tree import Trees


class Rows(NamedTuple):
    slots: torch.Tensor  # [requests]
    query_starts: torch.Tensor  # [requests + 1] of tokens
    logit_starts: torch.Tensor  # [requests + 1]
    positions: torch.Tensor  # in and out [tokens]
    input_ids: torch.Tensor  # in and out [tokens]


class Paths(NamedTuple):
    nodes: torch.Tensor  # [requests, nodes] by depth, of those that were accepted
    lengths: torch.Tensor  # [requests] with the root. 0 for a request with a chain


@triton.jit
def _spread_kernel(
    rows: Rows,
    is_chain_ptr: tl.tensor,  # [slots]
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
    is_tree &= tl.load(is_chain_ptr + slot, is_tree, 1) == 0
    tl.store(trees.slots + request, tl.where(is_tree, slot, -1))
    moved = is_tree & (node > 0) & (node < count)
    depths = tl.load(trees.depths + slot * NODES + node, moved, 0)
    root = tl.load(rows.positions + start, is_tree, 0)
    tl.store(rows.positions + start + node, root + depths, moved)


@triton.jit
def _follow_kernel(
    rows: Rows,
    drawn_ptr: tl.tensor,  # [logits] the target's token after each
    drawn_stride: tl.tensor,
    trees: Trees,
    paths: Paths,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, LANES)
    slot, start = tl.load(trees.slots + request), tl.load(rows.query_starts + request)
    if slot < 0:
        tl.store(paths.lengths + request, 0)
        return
    exists = node < tl.load(rows.query_starts + request + 1) - start
    at = slot * NODES + node
    parents = tl.load(rows.logit_starts + request) + tl.load(
        trees.parents + at, exists, 0
    )
    tokens = tl.load(rows.input_ids + start + node, exists, -1)
    right = (node == 0) | (tokens == tl.load(drawn_ptr + parents * drawn_stride))
    wrong = tl.sum(tl.where(exists & ~right, 1, 0).to(tl.int64) << node.to(tl.int64))
    accepted = exists & (tl.load(trees.ancestors + at, exists, 0) & wrong == 0)
    depths = tl.load(trees.depths + at, exists, 0)
    length, root = (
        tl.max(tl.where(accepted, depths, 0)) + 1,
        tl.load(rows.positions + start),
    )
    tl.debug_barrier()
    tl.store(paths.lengths + request, length)
    tl.store(paths.nodes + request * NODES + depths, node, accepted)
    tl.store(rows.input_ids + start + depths, tokens, accepted)
    tl.store(rows.input_ids + start + node, -1, exists & (node >= length))
    tl.store(rows.positions + start + node, root + node, exists)


def _sizes(trees: Trees) -> tuple[int, int]:
    return trees.depths.shape[1], triton.next_power_of_2(trees.depths.shape[1])


def spread_triton(rows: Rows, is_chain: torch.Tensor, trees: Trees) -> None:
    _spread_kernel[(len(rows.slots),)](
        rows, is_chain, trees, *_sizes(trees), num_warps=1
    )


def follow_triton(rows: Rows, drawn: torch.Tensor, trees: Trees, paths: Paths) -> None:
    _follow_kernel[(len(rows.slots),)](
        rows, drawn, drawn.stride(0), trees, paths, *_sizes(trees), num_warps=1
    )


def spread_reference(rows: Rows, is_chain: torch.Tensor, trees: Trees) -> None:
    for request, slot in enumerate(rows.slots.tolist()):
        start, end = rows.query_starts[request : request + 2].tolist()
        scored = int(rows.logit_starts[request + 1] - rows.logit_starts[request])
        fits = 1 < end - start == scored <= trees.depths.shape[1]
        is_tree = fits and slot >= 0 and not is_chain[slot]
        trees.slots[request] = slot if is_tree else -1
        if is_tree:
            rows.positions[start:end] = (
                rows.positions[start] + trees.depths[slot, :scored]
            )


def follow_reference(
    rows: Rows, drawn: torch.Tensor, trees: Trees, paths: Paths
) -> None:
    for request, slot in enumerate(trees.slots[: len(rows.slots)].tolist()):
        paths.lengths[request] = 0
        if slot < 0:
            continue
        start, end = rows.query_starts[request : request + 2].tolist()
        tokens, parents = (
            rows.input_ids[start:end].tolist(),
            trees.parents[slot].tolist(),
        )
        wanted, path = drawn[rows.logit_starts[request] :].tolist(), [0]
        for node in range(1, end - start):
            if parents[node] == path[-1] and tokens[node] == wanted[path[-1]]:
                path.append(node)
        chain = [tokens[node] for node in path] + [-1] * (end - start - len(path))
        paths.nodes[request, : len(path)] = torch.tensor(path)
        paths.lengths[request], rows.input_ids[start:end] = (
            len(path),
            torch.tensor(chain),
        )
        first = int(rows.positions[start])
        rows.positions[start:end] = torch.arange(first, first + end - start)


def spread(rows: Rows, is_chain: torch.Tensor, trees: Trees) -> None:
    """Marks the requests whose rows are a tree, and gives those positions by depth."""
    (spread_triton if is_chain.is_cuda else spread_reference)(rows, is_chain, trees)


def follow(rows: Rows, drawn: torch.Tensor, trees: Trees, paths: Paths) -> None:
    """Finds each accepted path, and leaves it as the request's drafts, ended by -1."""
    (follow_triton if drawn.is_cuda else follow_reference)(rows, drawn, trees, paths)
