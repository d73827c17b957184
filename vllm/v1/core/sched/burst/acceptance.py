"""How many drafts a request can expect to have accepted, for each number verified.

Evidence decays with every step, back towards an optimistic prior. That is how a draft
that was switched off is tried again, and only as often as keeps it just out of favour.
The constants are guesses, checked against the simulated drafts in the tests.
"""

from abc import ABC, abstractmethod

import numpy as np

from vllm.v1.spec_decode.burst.messages import BINS_PER_OCTAVE, NUM_BINS

# Evidence keeps this much of its weight from one step to the next.
DECAY = 0.98
# The prior counts as much as this many steps of one request.
PRIOR_WEIGHT = 0.25
# The mean rate of all positions counts as this many samples of each position.
POOLING = 4
BIN_PROBS = np.exp2(-(np.arange(NUM_BINS) + 0.5) / BINS_PER_OCTAVE)


def _from_zero(sums: np.ndarray) -> np.ndarray:
    """Put a zero in front, in less of the host's time than `np.append` takes."""
    result = np.zeros(len(sums) + 1)
    result[1:] = sums
    return result


class AcceptanceModel(ABC):
    @abstractmethod
    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        histogram: np.ndarray | None,
        decay: float,
    ) -> None:
        """The counts have an entry for each step of a request that had drafts."""

    @abstractmethod
    def expected(self) -> np.ndarray:
        """Give the drafts accepted, for 0 up to `max_drafts` verified."""


class ChainAcceptance(AcceptanceModel):
    """Counts how often each position was right, given that those before it were."""

    def __init__(self, max_drafts: int):
        self.reached, self.right = np.zeros((2, max_drafts))

    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        histogram: np.ndarray | None,
        decay: float,
    ) -> None:
        positions = np.arange(len(self.right))[:, None]
        reached = positions < np.minimum(verified, accepted + 1)
        self.reached = decay * self.reached + reached.sum(1)
        self.right = decay * self.right + (positions < accepted).sum(1)

    def expected(self) -> np.ndarray:
        mean = self.right.sum() + 0.8 * PRIOR_WEIGHT
        mean /= self.reached.sum() + PRIOR_WEIGHT
        rates = (self.right + POOLING * mean) / (self.reached + POOLING)
        return _from_zero(rates.cumprod().cumsum())


class TreeAcceptance(AcceptanceModel):
    """Sums the planner's probabilities, scaled by how its recent predictions held.

    The number verified is a mean, since a batch's likeliest nodes may be anyone's.
    """

    def __init__(self, max_drafts: int):
        self.widths = np.arange(max_drafts + 1)
        self.prior = PRIOR_WEIGHT * 0.75 * np.log1p(self.widths)
        self.curves, self.num_trees = np.zeros(max_drafts + 1), 0.0
        self.predicted = self.accepted = 0.0
        self.histogram = np.zeros(NUM_BINS, dtype=np.int64)

    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        histogram: np.ndarray | None,
        decay: float,
    ) -> None:
        self.curves, self.num_trees = decay * self.curves, decay * self.num_trees
        self.predicted, self.accepted = decay * self.predicted, decay * self.accepted
        if histogram is None or not len(verified):
            return
        nodes = _from_zero(histogram - self.histogram)
        self.histogram = histogram.copy()
        if not (num_trees := nodes[-1] / self.widths[-1]):
            return
        probs = _from_zero(((nodes[1:] - nodes[:-1]) * BIN_PROBS).cumsum())
        curve = np.interp(self.widths * num_trees, nodes, probs) / num_trees
        self.curves += len(verified) * curve
        self.num_trees += len(verified)
        width = verified.sum() / len(verified)
        self.predicted += len(verified) * np.interp(width, self.widths, curve)
        self.accepted += accepted.sum()

    def expected(self) -> np.ndarray:
        held = (self.accepted + PRIOR_WEIGHT) / (self.predicted + PRIOR_WEIGHT)
        return held * (self.curves + self.prior) / (self.num_trees + PRIOR_WEIGHT)
