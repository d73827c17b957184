"""What passes between the scheduler, the model runner and the front end in a step.

Each message extends the one that vLLM sends that way.
"""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.spec_decode.metrics import SpecDecodingStats

# Tree nodes are counted in bins of probability, five to each halving. The last bin
# takes all below 2 ** -12.6, where a node is not worth a row on any card.
NUM_BINS, BINS_PER_OCTAVE = 64, 5

# A draft goes to the scheduler's grammars as one integer. The bits from this one up
# count the nodes between it and its parent, so a chain's drafts are just its tokens.
SKIP_SHIFT = 32

Message = TypeVar("Message")


@dataclass
class StepTimes:
    """The device's time for some speculative steps, by part of the step."""

    num_steps: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def add(self, other: "StepTimes") -> None:
        self.num_steps += other.num_steps
        for part, seconds in other.seconds.items():
            self.seconds[part] = self.seconds.get(part, 0.0) + seconds


class PassReport(NamedTuple):
    """From a drafter that makes one token a pass."""

    num_passes: int  # that grew the trees which this step verified
    seconds: float | None  # of one pass after the first, if a new sample has come in


class StepReport(NamedTuple):
    """Its arrays are copied from the device, and are ready when the tokens are."""

    has_trees: bool
    # If the step verified drafts, these two are those of `DraftStats`.
    prob_histogram: np.ndarray | None = None
    lookup_masks: np.ndarray | None = None
    slots: np.ndarray | None = None  # [requests] indices into `lookup_masks`
    # With `time_steps`, this has the steps whose times came in since the last report.
    times: StepTimes | None = None
    has_custom_processor: np.ndarray | None = None  # [requests] None if none has
    passes: PassReport | None = None


@dataclass
class BudgetedOutput(SchedulerOutput):
    """The scheduled drafts are only room. The runner cuts the trees to this total."""

    num_decode_rows: int = 0
    # For a drafter that makes one token a pass. It holds until another step says.
    num_passes: int = 0


@dataclass(slots=True)
class ReportedOutput(ModelRunnerOutput):
    report: StepReport = field(default=StepReport(False))


@dataclass(slots=True)
class BurstSpecDecodingStats(SpecDecodingStats):
    # vLLM's own counts go by depth. This one has every branch of a tree.
    num_verified_nodes: int = 0
    # The accepted tokens that the lookup found, and the draft had not put first.
    num_lookup_tokens: int = 0
    # The requests that have newly got a chain in place of a tree.
    num_chain_requests: int = 0
    times: StepTimes | None = None


def extend(message: Any, kind: type[Message], **ours: Any) -> Message:
    """Copy one of vLLM's messages into our subclass of it."""
    theirs = {each.name: getattr(message, each.name) for each in fields(message)}
    return kind(**theirs, **ours)
