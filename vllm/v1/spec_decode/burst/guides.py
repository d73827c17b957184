"""What the scheduler, which has the grammars, tells the runner about them.

A *guide* is a grammar's automaton over bytes, as a table that the planner can walk.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm.v1.core.sched.output import GrammarOutput

# A byte leads to a state, or is forbidden. In the state `LOST`, anything may follow.
FORBIDDEN, LOST = -1, 0
# A guide has a row for each state. Its first 256 columns have the state after each
# byte. Then come *hints*, which are tokens that the grammar makes likely or -1, and
# their weights as fp32 bits, where all of the draft's candidates together weigh 1.
# States that allow the same few bytes have one *kind*. Free text has the kind 0.
NUM_HINTS = 4
HINTS, WEIGHTS, KIND = 256, 256 + NUM_HINTS, 256 + 2 * NUM_HINTS
ROW_SIZE = KIND + 1


class GuideUpdate(NamedTuple):
    # By request: its guide's number, and the state before this step's tokens.
    states: dict[str, tuple[int, int]]
    # By number: the guides that the last update did not name. Others are forgotten.
    tables: dict[int, np.ndarray]
    # This is sent once. Token t's bytes lie in it from entry t up to entry t + 1.
    spellings: np.ndarray | None


@dataclass(slots=True)
class TreeGrammarOutput(GrammarOutput):
    """Nodes share the rows of `grammar_bitmask`. One with no row is not masked."""

    # For each request, this has the row of each of its nodes. The root is node 0.
    rows: list[dict[int, int]]
    guides: GuideUpdate
