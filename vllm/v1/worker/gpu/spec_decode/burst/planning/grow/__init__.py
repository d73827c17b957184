"""Grows each request's tree from its likeliest prefixes, best first.

A node's children are the draft's candidates for the next position, and the lookup's
next token if the node lies on the lookup's path. A sampled request's candidates are
ranked with the very noise that the target will draw with. Penalties count the node's
own ancestors, as the verifier's do. A grammar's guide strikes out children, and adds
others.
"""

from vllm.model_executor.kernels.burst import by_device
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    Candidates,
    PlanStats,
    Requests,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.kernel import grow_trees_triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.reference import (
    grow_trees_reference,
)

__all__ = ["Candidates", "PlanStats", "Requests", "grow_trees"]

# It writes the trees and their tokens. A request that needs a chain keeps its `out`.
grow_trees = by_device(grow_trees_triton, grow_trees_reference)
