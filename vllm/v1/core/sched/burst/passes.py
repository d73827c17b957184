"""Chooses how many passes a drafter that makes one token a pass runs for its trees.

A pass is worth running if it gains more tokens than its time would at the best rate.
The constants are guesses, checked against the simulated drafts in the tests.
"""

from collections import deque
from typing import NamedTuple, cast

import numpy as np

from vllm.v1.core.sched.burst.budget import TRIAL_STEPS, Budget, Load
from vllm.v1.core.sched.burst.costs import StepCosts, Timing
from vllm.v1.spec_decode.burst.step_sizes import StepSizes

# Once in so many steps, a few run one more pass than the best, to keep its evidence.
TRIAL_PERIOD = 64
# Evidence keeps this much of its weight from one step to the next. Few steps accept a
# deep draft, so it must last longer than the evidence for rows.
DECAY = 0.995
# A pass is taken to gain this share of what the one before it does. That counts as
# much as so many steps of one request.
PRIOR_RATIO, PRIOR_WEIGHT = 0.8, 4
# A pass's time is the least of so many samples, since a late host can only add to it.
MIN_SAMPLES, MAX_SAMPLES = 3, 16


class PassResults(NamedTuple):
    """What the trees of one step gained."""

    num_reqs: int
    tokens: list[int]  # for each pass that ran, less those that the lookup had too
    seconds: float | None  # of one later pass


class PassCosts(StepCosts):
    """It observes steps without their later passes, and adds those that it chose."""

    def __init__(self, sizes: StepSizes, context: float):
        super().__init__(sizes, context)
        self.num_passes, self.pass_seconds = sizes.depth, 0.0
        self.pass_samples: deque[float] = deque(maxlen=MAX_SAMPLES)
        self.offered, self.gained = np.zeros((2, sizes.depth))

    def observe(self, timing: Timing) -> None:
        """A step's later passes cannot be taken off before their time is known."""
        may_have_passes = self.sizes.has_trees and self.sizes.depth > 1
        has_passes = may_have_passes and timing.rows > timing.num_reqs
        if not has_passes or len(self.pass_samples) >= MIN_SAMPLES:
            super().observe(timing)

    def observe_passes(self, results: PassResults) -> None:
        self.offered *= DECAY
        self.gained *= DECAY
        self.offered[: len(results.tokens)] += results.num_reqs
        self.gained[: len(results.tokens)] += results.tokens
        if results.seconds is not None:
            self.pass_samples.append(results.seconds)
            if len(self.pass_samples) >= MIN_SAMPLES:
                self.pass_seconds = min(self.pass_samples)

    def choose_passes(self, price: float) -> None:
        """`price` is the tokens of one request that a second of passes must gain."""
        gain, profits = 1.0, []
        for offered, gained in np.stack([self.offered, self.gained], 1).tolist():
            prior = PRIOR_WEIGHT * PRIOR_RATIO * gain
            gain = (gained + prior) / (offered + PRIOR_WEIGHT)
            profits.append(gain - price * self.pass_seconds)
        # Only the next pass has had trials.
        self.num_passes = 1 + int(np.cumsum(profits[: self.num_passes + 1]).argmax())

    def times(
        self, num_reqs: int, rows: np.ndarray, prefill_rows: int | np.ndarray
    ) -> np.ndarray:
        later = (rows > num_reqs) * ((self.num_passes - 1) * self.pass_seconds)
        return super().times(num_reqs, rows, prefill_rows) + later


class PassBudget(Budget):
    costs_type = PassCosts

    def pass_costs(self, load: Load) -> PassCosts:
        return cast(PassCosts, self._costs(load))

    def passes(self, load: Load) -> int:
        costs, num_reqs = self.pass_costs(load), load.num_reqs
        rates = self._outlook(costs, num_reqs).rates
        if len(rates) > 1:
            best = 1 + int(rates[1:].argmax())
            width = self.sizes.choices(num_reqs).rows[best] / num_reqs - 1
            costs.choose_passes(rates[best] / self._net_share(width))
        is_trial = self.step % TRIAL_PERIOD < TRIAL_STEPS
        return min(costs.num_passes + is_trial, self.sizes.depth)

    def _net_share(self, width: float) -> float:
        """Give the share of a pass's tokens that would be lost without it.

        Its rows would go to other nodes, each about as likely as the last verified.
        """
        last = min(int(width), self.sizes.max_drafts - 1)
        marginal = self.expected[last + 1] - self.expected[last]
        mean = np.interp(width + 1, self.rows_each, self.expected) / width
        return max(1 - marginal / mean, 0.25)
