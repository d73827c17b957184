"""The sizes of step that a budget chooses among, which are those with CUDA graphs."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from vllm.config.burst.plan import EnginePlan

# The rows of a step with trees. They follow the tiles of matrix products, whose cost
# hardly changes between two of these.
TREE_ROWS = 4, 8, 16, 32, 64, 96, *(n << i for i in range(8) for n in (128, 192))
# A step may have this many rows, or as many as chains of the draft's depth would.
# It is where vLLM's own graphs stop on most cards.
SPARE_ROWS = 512
# These have graphs with trees. They lie closer, since a prefill's rows are given.
GRAPH_ROWS = *TREE_ROWS[:6], *range(128, 1024, 64), *range(1024, 2049, 128)
# At this many rows, arithmetic takes as long as reading bf16 weights. It is an H200's
# ratio of peak operations to bandwidth.
RIDGE_ROWS = 200
# The keys and values of so many tokens take as long to read as an 8B target's weights.
# At so many rows of one request, attention's arithmetic takes as long as that reading.
WEIGHT_TOKENS, ATTENTION_RIDGE_ROWS = 100_000, 22


class Choices(NamedTuple):
    """Each array has an entry for each choice, rising. The first is plain decoding."""

    rows: np.ndarray
    widths: np.ndarray  # the most drafts of any one request


@dataclass(frozen=True)
class StepSizes:
    depth: int
    max_drafts: int
    max_num_tokens: int
    has_trees: bool
    # Recurrent layers keep a record of each row until the commit, 2 MB on a 27B.
    keeps_records: bool = False

    @classmethod
    def of(cls, plan: EnginePlan, has_trees: bool) -> Self:
        max_drafts = plan.max_drafts if has_trees else plan.depth
        records = has_trees and plan.has_recurrent_layers
        return cls(plan.depth, max_drafts, plan.max_num_tokens, has_trees, records)

    @property
    def short_chains(self) -> list[int]:
        """A chain may be cut to nothing, half a block, or a quarter of a long one."""
        half, quarter = (self.depth - 1) // 2, (self.depth - 3) // 4
        return [0] + [quarter] * (quarter >= 3) + [half] * (half >= 1)

    def max_rows(self, num_reqs: int) -> int:
        chains = 0 if self.keeps_records else num_reqs * (self.depth + 1)
        return min(max(SPARE_ROWS, chains), self.max_num_tokens)

    def prior_time(
        self, num_reqs: int, rows: Any, prefill_rows: Any, context: float = 0
    ) -> Any:
        """Guess a step's time, in steps of plain decoding for one request.

        `rows` are those of the requests that decode, and `context` is their mean length
        if they are long. Both counts of rows may be arrays.
        The constants are rough figures for an 8B target and its block draft. They give
        only a first shape to the curve, which the engine then learns.
        """
        total = rows + prefill_rows
        target = (1 + (total / RIDGE_ROWS) ** 3) ** (1 / 3)
        target += 0.004 * num_reqs + 0.0004 * total
        if context:
            arithmetic = rows / (num_reqs * ATTENTION_RIDGE_ROWS)
            reading = num_reqs * context / WEIGHT_TOKENS
            target += reading * (1 + arithmetic**3) ** (1 / 3)
        draft = 0.12 + 0.0005 * num_reqs * (self.depth + 1)
        return target + (rows > num_reqs) * draft

    def choices(self, num_reqs: int) -> Choices:
        return _choices(self, num_reqs)

    def rows_beside(self, prefill_rows: int, num_reqs: int) -> np.ndarray:
        """List the rows for trees that fill a graph exactly, beside this prefill."""
        least = prefill_rows + num_reqs
        most = prefill_rows + int(self.choices(num_reqs).rows[-1])
        beyond = range(max(GRAPH_ROWS[-1], least) // 64 * 64 + 64, most, 64)
        totals = [total for total in GRAPH_ROWS if least < total < most]
        return np.array([*totals, *beyond, most]) - prefill_rows


@lru_cache(4096)
def _choices(step: StepSizes, num_reqs: int) -> Choices:
    limit, whole = step.max_rows(num_reqs), num_reqs * (step.max_drafts + 1)
    if step.has_trees:
        sizes = np.array([0, *(n for n in TREE_ROWS if 1.5 * num_reqs <= n <= limit)])
        sizes = sizes[: np.searchsorted(sizes, whole) + 1]
        rows = sizes.clip(num_reqs, whole)
        even = -(-rows // num_reqs) - 1
        # A request with likely drafts may take about three times an even part, which
        # is a guess. The room that is scheduled leaves half of the step to prefills.
        roomy = np.minimum(3 * even + 4, step.max_num_tokens // (2 * num_reqs) - 1)
        widths = np.maximum(even, roomy).clip(max=step.max_drafts) * (sizes > 0)
    else:
        widths = np.unique([*step.short_chains, step.depth])
        widths = widths[(widths == 0) | (num_reqs * (widths + 1) <= limit)]
        rows = num_reqs * (widths + 1)
    return Choices(rows, widths)
