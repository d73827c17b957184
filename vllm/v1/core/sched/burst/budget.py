"""Chooses how many drafts each step verifies, for the most tokens a second.

The prompts must be prefilled whatever the budget does, and more tokens a step only put
their rows into fewer steps. So a size's *rate* is its tokens over its *net time*: the
mean time of its steps, less what their prefills would add to other steps. A row is
worth verifying if it gains more tokens than its time would at the best rate.
"""

import math
from typing import NamedTuple

import numpy as np

from vllm.v1.core.sched.burst.acceptance import DECAY, ChainAcceptance, TreeAcceptance
from vllm.v1.core.sched.burst.costs import LONG_PREFILL, StepCosts, Timing
from vllm.v1.spec_decode.burst.step_sizes import StepSizes

# Of every 32 steps, the last 4 may time another size than the best. Four is one more
# than a size needs to count. The costs are fitted once those times are in.
ROUND_STEPS, TRIAL_STEPS = 32, 4
# A size is not tried while its time is known this well, which is as well as one more
# trial would measure it.
MIN_ERROR = 0.025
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

    @property
    def long_context(self) -> float:
        """Give the middle of the bucket's contexts, or 0 for the shortest bucket."""
        is_long = self.mean_context >= 2 * MIN_CONTEXT
        return 2 ** (self.bucket[1] + 0.5) if is_long else 0


class Outlook(NamedTuple):
    """What is expected of each of the choices under one load."""

    tokens: np.ndarray  # of one request in one step
    times: np.ndarray  # with no prefill
    rates: np.ndarray
    trial: int | None  # the choice to time now, in place of the best


class Budget:
    costs_type = StepCosts

    def __init__(self, sizes: StepSizes):
        self.sizes, self.step = sizes, 0
        model = TreeAcceptance if sizes.has_trees else ChainAcceptance
        self.acceptance = model(sizes.max_drafts)
        self.expected = self.acceptance.expected()
        self.rows_each = np.arange(1.0, sizes.max_drafts + 2)
        self.costs: dict[tuple[int, int], StepCosts] = {}
        # The host has little time, so these two are kept for a round of steps, and the
        # outlooks until the next observation.
        self.fitted: set[tuple[int, int]] = set()
        self.times: dict[tuple[StepCosts, int], tuple[np.ndarray, np.ndarray]] = {}
        self.outlooks: dict[tuple[StepCosts, int], Outlook] = {}

    def width(self, load: Load) -> int:
        """Give the drafts to schedule for each request. With 0, no draft pass runs."""
        _, _, rates, trial = self._outlook(self._costs(load), load.num_reqs)
        widths = self.sizes.choices(load.num_reqs).widths
        return int(widths[rates.argmax() if trial is None else trial])

    def rows(self, load: Load, prefill_rows: int) -> int:
        """Give the rows of all requests that decode, once their trees are drafted."""
        costs, num_reqs = self._costs(load), load.num_reqs
        offered = self.sizes.choices(num_reqs).rows
        if len(offered) == 1:
            return num_reqs
        tokens, times, rates, trial = self._outlook(costs, num_reqs)
        rows, tokens, times = offered[1:], tokens[1:], times[1:]
        if prefill_rows:
            rows = self.sizes.rows_beside(prefill_rows, num_reqs)
            tokens = self._tokens(num_reqs, rows)
            times = costs.times(num_reqs, rows, min(prefill_rows, LONG_PREFILL))
        if trial:  # It is too late for a trial of plain decoding, which is choice 0.
            return int(rows[np.abs(rows - offered[trial]).argmin()])
        return int(rows[(tokens - max(rates[1:].tolist()) * times).argmax()])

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
        self.outlooks.clear()
        if (self.step - TRIAL_STEPS) % ROUND_STEPS < num_steps:
            self.fitted.clear()
            self.times.clear()

    def observe_time(self, load: Load, timing: Timing) -> None:
        self._costs(load).observe(timing)

    def _costs(self, load: Load) -> StepCosts:
        if (bucket := load.bucket) not in self.fitted:
            if bucket not in self.costs:
                self.costs[bucket] = self.costs_type(self.sizes, load.long_context)
            self.costs[bucket].fit()
            self.fitted.add(bucket)
        return self.costs[bucket]

    def _tokens(self, num_reqs: int, rows: np.ndarray) -> np.ndarray:
        return 1 + np.interp(rows / num_reqs, self.rows_each, self.expected)

    def _outlook(self, costs: StepCosts, num_reqs: int) -> Outlook:
        if (key := (costs, num_reqs)) not in self.outlooks:
            rows = self.sizes.choices(num_reqs).rows
            tokens, trial = self._tokens(num_reqs, rows), None
            if key not in self.times:
                self.times[key] = _times_and_net_times(costs, rows, tokens)
            times, net_times = self.times[key]
            rates = tokens / net_times
            if self.step % ROUND_STEPS >= ROUND_STEPS - TRIAL_STEPS:
                trial = _choose_trial(costs, rows, rates)
            self.outlooks[key] = Outlook(tokens, times, rates, trial)
        return self.outlooks[key]


def _times_and_net_times(
    costs: StepCosts, rows: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    num_reqs, recent = int(rows[0]), costs.recent_prefills
    if not recent.any():
        times = costs.times(num_reqs, rows, 0)
        return times, times
    # What a step's prefill would add to another step is found by pairing the steps.
    prefills = np.concatenate([[0], recent, recent + recent[::-1]])
    table = costs.times(num_reqs, rows, prefills[:, None])
    single, paired = table[1:].reshape(2, len(recent), -1).sum(1) / len(recent)
    unavoidable = (paired - single)[(tokens / table[0]).argmax()]
    # The floor only keeps a poor fit from giving a time near zero.
    return table[0], np.maximum(single - unavoidable, table[0] / 2)


def _choose_trial(costs: StepCosts, rows: np.ndarray, rates: np.ndarray) -> int | None:
    """Give the choice with the highest upper confidence bound, unless it is the best.

    The bound widens as a load lasts, so only a long run pays for unlikely trials.
    """
    best = int(rates.argmax())
    errors = costs.errors(int(rows[0]), rows, best)
    optimism = math.sqrt(math.log1p(costs.num_timed / ROUND_STEPS))
    trial = int((rates * np.exp(optimism * errors * (errors > MIN_ERROR))).argmax())
    return None if trial == best else trial
