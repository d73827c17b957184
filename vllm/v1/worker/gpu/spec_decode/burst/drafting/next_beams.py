"""Makes the beams that a pass chose the rows of the next pass, in one launch.

A request's beams form a tree whose root is its last row of the first pass. The nodes
follow the root in the draft's cache, in the order of their passes.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import Beams

COLUMNS = tl.constexpr(512)


class Scored(NamedTuple):
    """Where the pass that has just run stands."""

    roots: torch.Tensor  # [requests] the position of each root
    depth: torch.Tensor  # a scalar
    # [rows, size] what the layer feeds back. A later pass's may be `NextBeams.hidden`.
    hidden: torch.Tensor | None


class NextBeams(NamedTuple):
    """Buffers at fixed addresses. A `draft_model` has neither of the last two."""

    drafts: torch.Tensor  # [requests, K] the chain
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    # These three have a row for each beam.
    input_ids: torch.Tensor
    positions: torch.Tensor
    places: torch.Tensor  # in the request's cache
    hidden: torch.Tensor | None
    dropped: torch.Tensor | None  # what a bounded context leaves out of `seq_lens`


@triton.jit
def _lay_out_beams_kernel(
    beams: Beams,
    scored: Scored,
    hidden_stride: tl.tensor,
    trees: Trees,
    out: NextBeams,
    LENGTH: tl.constexpr,
    BEAMS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    request, beam = tl.program_id(0).to(tl.int64), tl.arange(0, BEAMS)
    depth, row = tl.load(scored.depth), request * BEAMS + beam
    level = request * LENGTH + depth
    parents = tl.load(beams.parents + level * BEAMS + beam)
    if tl.program_id(1) == 0:
        tl.store(out.drafts + level, tl.load(beams.chosen + level * BEAMS))
    if depth == LENGTH - 1:
        return
    if out.hidden is not None:
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        source = tl.where(depth > 0, request * BEAMS + parents, request)[:, None]
        x = tl.load(scored.hidden + source * hidden_stride + column, column < SIZE)
        tl.debug_barrier()
        tl.store(out.hidden + row[:, None] * SIZE + column, x, column < SIZE)
    if tl.program_id(1) == 0:
        root, first_node = tl.load(scored.roots + request), 1 + depth * BEAMS
        node = first_node + beam
        tree = trees.ancestors + request * (1 + (LENGTH - 1) * BEAMS)
        line = tl.load(tree + first_node - BEAMS + parents, depth > 0, 1)
        tl.store(tree + node, line | tl.full([BEAMS], 1, tl.int64) << node)
        tl.store(trees.first_node, first_node, request == 0)
        tl.store(out.input_ids + row, tl.load(beams.chosen + level * BEAMS + beam))
        tl.store(out.positions + row, root + depth + 1)
        tl.store(out.places + row, root + node)
        length = root + first_node + BEAMS
        if out.dropped is not None:
            length -= tl.load(out.dropped + request)
        tl.store(out.seq_lens + request, length)
        tl.store(out.query_starts + request + 1, (request + 1) * BEAMS)


def lay_out_beams_triton(
    beams: Beams, scored: Scored, trees: Trees, out: NextBeams
) -> None:
    stride, size = 0, 1
    if scored.hidden is not None:
        assert scored.hidden.stride(1) == 1
        stride, size = scored.hidden.stride(0), scored.hidden.shape[1]
    assert out.drafts.is_contiguous()
    _lay_out_beams_kernel[len(scored.roots), triton.cdiv(size, COLUMNS.value)](
        beams, scored, stride, trees, out, *beams.parents.shape[1:], size
    )


def lay_out_beams_reference(
    beams: Beams, scored: Scored, trees: Trees, out: NextBeams
) -> None:
    count, depth, width = len(scored.roots), int(scored.depth), beams.parents.shape[2]
    out.drafts[:count, depth] = beams.chosen[:count, depth, 0]
    if depth == out.drafts.shape[1] - 1:
        return
    rows, roots = slice(count * width), scored.roots[:, None]
    parents, first_node = beams.parents[:count, depth].long(), 1 + depth * width
    requests = torch.arange(count, device=roots.device)
    nodes = torch.arange(first_node, first_node + width, device=roots.device)
    if scored.hidden is not None and out.hidden is not None:
        sources = requests[:, None] * (width if depth else 1) + parents
        out.hidden[rows] = scored.hidden[sources.flatten()]
    above = (first_node - width + parents).clamp(min=0)
    lines = trees.ancestors[:count].gather(1, above)
    trees.ancestors[:count, nodes] = lines | 1 << nodes
    assert trees.first_node is not None
    trees.first_node.fill_(first_node)
    out.input_ids[rows] = beams.chosen[:count, depth].flatten()
    out.positions[rows] = (roots + depth + 1).expand(-1, width).flatten()
    out.places[rows] = (roots + nodes).flatten()
    dropped = 0 if out.dropped is None else out.dropped[:count]
    out.seq_lens[:count] = scored.roots + first_node + width - dropped
    out.query_starts[1 : count + 1] = (requests + 1) * width


lay_out_beams = by_device(lay_out_beams_triton, lay_out_beams_reference)


def empty_trees(
    num_reqs: int, depth: int, num_beams: int, device: torch.device
) -> Trees:
    """Give the trees that `lay_out_beams` fills. Attention reads no parents."""
    nodes = torch.arange(1 + (depth - 1) * num_beams, dtype=torch.int32, device=device)
    depths = ((nodes + num_beams - 1) // num_beams).repeat(num_reqs, 1)
    slots = torch.arange(num_reqs, dtype=torch.int32, device=device)
    ancestors = torch.ones_like(depths, dtype=torch.int64)
    return Trees(torch.zeros_like(depths), depths, ancestors, slots, nodes.new_ones(()))
