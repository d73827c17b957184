"""Chooses how many drafts each step verifies, for the most tokens a second.

It runs in the scheduler, so every rank gets the same answer. docs/trees.md has more.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from vllm.v1.worker.gpu.spec_decode.burst.budget.costs import StepCosts
from vllm.v1.worker.gpu.spec_decode.burst.budget.menu import Choices, Menu
from vllm.v1.worker.gpu.spec_decode.burst.budget.odds import FADING, ChainOdds, TreeOdds

__all__ = ["Budget", "Load", "Menu"]

# The last few steps of each round may time a neighbour of the best choice.
ROUND, TRIAL = 32, 4
SHORT_CONTEXT = 1024


class Load(NamedTuple):
    requests: int  # that decode
    context: float = 0  # their mean

    @property
    def kind(self) -> tuple[int, int]:
        """Loads of one kind share their times."""
        context = max(self.context, SHORT_CONTEXT)
        return round(2 * math.log2(self.requests)), int(math.log2(context))


class Budget:
    def __init__(self, menu: Menu):
        self.menu, self.step = menu, 0
        self.odds = (TreeOdds if menu.has_trees else ChainOdds)(menu.most)
        self.expected = self.odds.expected()
        self.costs: dict[tuple[int, int], StepCosts] = defaultdict(StepCosts)

    def width(self, load: Load) -> int:
        """The drafts to schedule for each request. With 0, the draft does not run."""
        choices = self.menu.choices(load.requests)
        rates = self._tokens(load, choices.rows) / self._times(load, choices)
        return int(choices.widths[self._best_or_trial(load, choices, rates, 0)])

    def rows(self, load: Load, prefill_rows: int) -> int:
        """Of the requests that decode, once their trees have been drafted."""
        choices = self.menu.choices(load.requests)
        if len(choices.rows) == 1:
            return load.requests
        tokens = self._tokens(load, choices.rows)
        rates = tokens / self._times(load, choices)
        if not prefill_rows:
            return int(choices.rows[self._best_or_trial(load, choices, rates, 1)])
        # Those have used up the rows that cost nothing.
        worth = (tokens / choices.guesses)[rates.argmax()]
        rows = self.menu.rows_beside(prefill_rows, load.requests)
        times = self.menu.guess(rows + prefill_rows, load.requests)
        return int(rows[(self._tokens(load, rows) - worth * times).argmax()])

    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        tally: np.ndarray | None,
        steps: int = 1,
    ) -> None:
        """With an entry for each step of a request that had drafts scheduled."""
        self.step += steps
        self.odds.observe(verified, accepted, tally, FADING**steps)
        self.expected = self.odds.expected()

    def observe_time(self, load: Load, rows: int, seconds: float) -> None:
        """Of a step with no prefill, and the draft pass before it."""
        choices = self.menu.choices(load.requests)
        if rows in (offered := choices.rows.tolist()):
            index = offered.index(rows)
            ratio = seconds / float(choices.guesses[index])
            self.costs[load.kind].observe(choices.sizes[index], ratio, self.step)

    def _tokens(self, load: Load, rows: np.ndarray) -> np.ndarray:
        widths = rows / load.requests - 1
        return 1 + np.interp(widths, np.arange(len(self.expected)), self.expected)

    def _times(self, load: Load, choices: Choices) -> np.ndarray:
        return choices.guesses * self.costs[load.kind].of(choices.sizes)

    def _best_or_trial(
        self, load: Load, choices: Choices, rates: np.ndarray, first: int
    ) -> int:
        best = first + int(rates[first:].argmax())
        if self.step % ROUND >= ROUND - TRIAL:
            # A step with no draft may be much quicker on the host than any guess.
            plain = [0] * bool(rates[best] < 2 * rates[0])
            for index in (best, *plain, best - 1, best + 1):
                if first <= index < len(rates) and self.costs[load.kind].is_due(
                    choices.sizes[index], self.step
                ):
                    return index
        return best
