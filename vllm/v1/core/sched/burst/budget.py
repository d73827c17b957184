"""Chooses how many drafts each step verifies, for the most tokens a second."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from vllm.v1.core.sched.burst.acceptance import DECAY, ChainAcceptance, TreeAcceptance
from vllm.v1.core.sched.burst.costs import StepCosts
from vllm.v1.spec_decode.burst.step_sizes import Choices, StepSizes

# Of every 32 steps, the last 4 may time a neighbour of the best size. Four is one more
# than a size needs to count.
ROUND_STEPS, TRIAL_STEPS = 32, 4
# Below this mean context, attention is too small a part of a step to tell loads apart.
MIN_CONTEXT = 1024


class Load(NamedTuple):
    num_reqs: int  # that decode
    mean_context: float = 0

    @property
    def bucket(self) -> tuple[int, int]:
        """Loads in one bucket share their measured times."""
        context = max(self.mean_context, MIN_CONTEXT)
        return round(2 * math.log2(self.num_reqs)), int(math.log2(context))


class Budget:
    def __init__(self, sizes: StepSizes):
        self.sizes, self.step = sizes, 0
        model = TreeAcceptance if sizes.has_trees else ChainAcceptance
        self.acceptance = model(sizes.max_drafts)
        self.expected = self.acceptance.expected()
        self.costs: dict[tuple[int, int], StepCosts] = defaultdict(StepCosts)

    def width(self, load: Load) -> int:
        """Give the drafts to schedule for each request. With 0, no draft pass runs."""
        choices = self.sizes.choices(load.num_reqs)
        rates = self._tokens(load, choices.rows) / self._times(load, choices)
        return int(choices.widths[self._best_or_trial(load, choices, rates, 0)])

    def rows(self, load: Load, prefill_rows: int) -> int:
        """Give the rows of all requests that decode, once their trees are drafted."""
        choices = self.sizes.choices(load.num_reqs)
        if len(choices.rows) == 1:
            return load.num_reqs
        tokens = self._tokens(load, choices.rows)
        rates = tokens / self._times(load, choices)
        if not prefill_rows:
            return int(choices.rows[self._best_or_trial(load, choices, rates, 1)])
        # Beside a prefill every row costs time. A row is worth that time only if it
        # gains more tokens than the same time would in a step with no prefill.
        worth = (tokens / choices.prior_times)[rates.argmax()]
        rows = self.sizes.rows_beside(prefill_rows, load.num_reqs)
        times = self.sizes.prior_time(rows + prefill_rows, load.num_reqs)
        return int(rows[(self._tokens(load, rows) - worth * times).argmax()])

    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        histogram: np.ndarray | None,
        num_steps: int = 1,
    ) -> None:
        self.step += num_steps
        self.acceptance.observe(verified, accepted, histogram, DECAY**num_steps)
        self.expected = self.acceptance.expected()

    def observe_time(self, load: Load, rows: int, seconds: float) -> None:
        """The time is that of a step with no prefill, and of its draft pass."""
        choices = self.sizes.choices(load.num_reqs)
        if rows in (offered := choices.rows.tolist()):
            index = offered.index(rows)
            ratio = seconds / float(choices.prior_times[index])
            self.costs[load.bucket].observe(choices.sizes[index], ratio, self.step)

    def _tokens(self, load: Load, rows: np.ndarray) -> np.ndarray:
        widths = rows / load.num_reqs - 1
        return 1 + np.interp(widths, np.arange(len(self.expected)), self.expected)

    def _times(self, load: Load, choices: Choices) -> np.ndarray:
        return choices.prior_times * self.costs[load.bucket].of(choices.sizes)

    def _best_or_trial(
        self, load: Load, choices: Choices, rates: np.ndarray, first: int
    ) -> int:
        best = first + int(rates[first:].argmax())
        if self.step % ROUND_STEPS >= ROUND_STEPS - TRIAL_STEPS:
            # A step with no draft may be much quicker on the host than its prior.
            plain = [0] * bool(rates[best] < 2 * rates[0])
            for index in (best, *plain, best - 1, best + 1):
                if first <= index < len(rates) and self.costs[load.bucket].is_due(
                    choices.sizes[index], self.step
                ):
                    return index
        return best
