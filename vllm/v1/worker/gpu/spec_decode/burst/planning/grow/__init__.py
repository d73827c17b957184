"""Grows each request's tree from its likeliest prefixes, best first.

A node's children are the draft's candidates for the next position, and the lookup's
next token if the node lies on the lookup's path. A sampled request's candidates are
ranked with the very noise that the target will draw with. Penalties count the node's
own ancestors, as the verifier's do. A grammar's guide strikes out children, and adds
others.
"""

import torch

from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    Candidates,
    PlanStats,
    Requests,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.kernel import grow_trees_triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.reference import (
    grow_trees_reference,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.guides import Guides
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import Penalties


def grow_trees(
    candidates: Candidates,
    found: torch.Tensor,
    matches: torch.Tensor,
    requests: Requests,
    trees: Trees,
    out: torch.Tensor,
    stats: PlanStats,
    penalties: Penalties | None = None,
    guides: Guides | None = None,
) -> None:
    """Write `trees` and their tokens. A request that needs a chain keeps its `out`."""
    run = grow_trees_triton if out.is_cuda else grow_trees_reference
    run(candidates, found, matches, requests, trees, out, stats, penalties, guides)
