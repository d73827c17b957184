"""What a step takes on this model and card, by the clock of the engine as it serves.

A step's time is its prior time, multiplied by a ratio. The ratio's logarithm is fitted
by Bayesian linear regression, so a size that was never timed has an estimate and an
error too. The constants were chosen on the simulated cards in `tests/support/card.py`.
"""

import math
from bisect import bisect_left
from collections import deque
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from vllm.v1.spec_decode.burst.step_sizes import RIDGE_ROWS, TREE_ROWS, StepSizes

# Steps of about one shape count once there are this many, and so many are kept.
MIN_SAMPLES, MAX_SAMPLES = 3, 24
# With that many, only one step in so many is sampled. The median then spans about 200
# steps, and a slow spell of half as many does not move it.
SPACING = 8
# A sample is dropped after this many timed steps, if there are enough newer ones.
FRESH_STEPS = 256
# These are standard deviations of a log ratio: that of one sample, and how far the
# truth drifts in `FRESH_STEPS`, as contexts grow and traffic changes.
NOISE, DRIFT = 0.05, 0.03
# The prefills of so many steps stand for those to come.
RECENT_STEPS = 16
# A longer prefill hides what the other rows cost, so its step is not timed. A row
# beside it is taken to cost what it does beside a prefill of this size.
LONG_PREFILL = 1024

# The log ratio is piecewise linear in the octaves of a step's rows.
_KNOTS = np.log2([1, *TREE_ROWS])
_STARTS, _SPANS = _KNOTS[:-1], np.diff(_KNOTS)


def _features(
    num_reqs: int | np.ndarray, rows: np.ndarray, prefill_rows: np.ndarray
) -> np.ndarray:
    """Give a ramp for each span between knots, a constant, and the three `_extras`."""
    total = rows + prefill_rows
    features = np.ones((*total.shape, len(_SPANS) + 4))
    ramps = (np.log2(total)[..., None] - _STARTS) / _SPANS
    features[..., :-4] = np.minimum(np.maximum(ramps, 0), 1)
    for index, extra in enumerate(_extras(num_reqs, rows, prefill_rows), -3):
        features[..., index] = extra / (total + RIDGE_ROWS)
    return features


def _extras(num_reqs: Any, rows: Any, prefill_rows: Any) -> tuple[Any, Any, Any]:
    """Give the work that the count of rows misses, in rows.

    A draft pass and a prefill each add a fixed time. A prefill's row may also cost more
    or less than a draft's, which needs logits and may need recurrent state.
    """
    return RIDGE_ROWS * (rows > num_reqs), RIDGE_ROWS * (prefill_rows > 0), prefill_rows


def _prior_precision() -> np.ndarray:
    """Say how far the weight of each feature may be from zero."""
    # A cliff is between two sizes. Small-batch kernels stop after 8 or 16 rows.
    cliffs = np.select([_STARTS < 3, _STARTS < 5], [0.1, 0.35], 0.05)
    covariance = np.diag(np.square([*cliffs, 10, 0.25, 0.2, 0.4]))
    # A bend lasts for a few octaves, like that of a mixture of experts.
    bends = 0.12**2 * np.exp(-np.abs(_STARTS - _STARTS[:, None]) / 2)
    covariance[:-4, :-4] += bends * np.outer(_SPANS, _SPANS)
    return np.linalg.inv(covariance)


_PRIOR_PRECISION = _prior_precision()


class Timing(NamedTuple):
    """The interval that ends with a step's output.

    The GPU spends it on the draft pass for that step, and then on the target. With
    asynchronous scheduling, the host spends it on launching the next step.
    """

    num_reqs: int  # that decode
    rows: int  # of those requests
    prefill_rows: int
    seconds: float
    launches_prefill: bool


class StepCosts:
    """The times of steps under one load."""

    def __init__(self, sizes: StepSizes, context: float):
        self.prior_time = partial(sizes.prior_time, context=context)
        self.sizes, self.num_timed, self.launch_delay = sizes, 0, 0.0
        self.prefills: deque[int] = deque(maxlen=RECENT_STEPS)
        # For each shape of step, a sample is a log ratio, `num_timed` and the timing.
        self.samples: dict[tuple, deque[tuple[float, int, Timing]]] = {}
        self.ratios: dict[tuple, tuple[float, int, Timing]] = {}  # the median samples
        self.fit()

    def observe(self, timing: Timing) -> None:
        num_reqs, rows, prefill_rows, seconds, launches_prefill = timing
        self.prefills.append(min(prefill_rows, LONG_PREFILL))
        size = bisect_left(TREE_ROWS, rows) if rows > num_reqs else None
        shape = size, bisect_left(TREE_ROWS, rows + prefill_rows), prefill_rows > 0
        prior = self.prior_time(num_reqs, rows, prefill_rows)
        # A slow launch of a prefill delays the output before it, and so shortens its
        # own interval. The delay is moved to the last of the steps with prefills.
        if launches_prefill and not prefill_rows:
            if shape in self.ratios:
                self.launch_delay = seconds - prior * math.exp(self.ratios[shape][0])
            return
        if prefill_rows and not launches_prefill:
            seconds, self.launch_delay = seconds + self.launch_delay, 0.0
        if seconds <= 0 or prefill_rows > LONG_PREFILL:
            return
        self.num_timed = now = self.num_timed + 1
        samples = self.samples.setdefault(shape, deque(maxlen=MAX_SAMPLES))
        if len(samples) == MAX_SAMPLES and now - samples[-1][1] < SPACING:
            return
        samples.append((math.log(seconds / prior), now, timing))
        while len(samples) > MIN_SAMPLES and now - samples[0][1] > FRESH_STEPS:
            samples.popleft()
        if len(samples) >= MIN_SAMPLES:
            # A late host lengthens one interval and shortens the next, and a stall may
            # have any length, so only the median is used.
            self.ratios[shape] = sorted(samples)[(len(samples) - 1) // 2]

    def fit(self) -> None:
        """Bring what has been observed into the estimates."""
        table = []
        for shape, (log_ratio, _, timing) in self.ratios.items():
            samples = self.samples[shape]
            age = (self.num_timed - samples[-MIN_SAMPLES][1]) / FRESH_STEPS
            # The power is high so that a size timed during a slow spell, which may be
            # off by any amount, is forgotten within a few times `FRESH_STEPS`.
            variance = NOISE**2 / len(samples) + DRIFT**2 * age**3
            table.append((log_ratio, variance, *timing[:3]))
        log_ratios, variances, *shapes = np.array(table).reshape(-1, 5).T
        features = _features(*shapes)
        weighted = features.T / variances
        self.precision = _PRIOR_PRECISION + weighted @ features
        weights = np.linalg.solve(self.precision, weighted @ log_ratios).tolist()
        self.curve = np.array([*accumulate(weights[:-4], initial=weights[-4])])
        self.extra_weights = weights[-3:]
        self.recent_prefills = np.array(self.prefills if any(self.prefills) else [0])

    def times(
        self, num_reqs: int, rows: np.ndarray, prefill_rows: int | np.ndarray
    ) -> np.ndarray:
        """This weighs `_features` without building them, which would be slow."""
        total, extras = rows + prefill_rows, _extras(num_reqs, rows, prefill_rows)
        extra = sum(map(mul, self.extra_weights, extras)) / (total + RIDGE_ROWS)
        ratios = np.exp(np.interp(np.log2(total), _KNOTS, self.curve) + extra)
        return ratios * self.prior_time(num_reqs, rows, prefill_rows)

    def errors(self, num_reqs: int, rows: np.ndarray, best: int) -> np.ndarray:
        """Give the standard error of each log time, relative to `rows[best]`."""
        features = _features(num_reqs, rows[:, None], self.recent_prefills).mean(1)
        gaps = (features - features[best]).T
        return np.sqrt((gaps * np.linalg.solve(self.precision, gaps)).sum(0))
