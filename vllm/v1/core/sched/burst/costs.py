"""What a step takes on this model and card, by the clock of the engine as it serves."""

from collections import deque

import numpy as np

# A size counts once it has this many samples, and keeps at most so many. These and
# `FRESH_STEPS` are guesses, checked against the simulated card in the tests.
MIN_SAMPLES, MAX_SAMPLES = 3, 24
# After this many steps a size is timed again, since contexts grow and samples err.
FRESH_STEPS = 256


class StepCosts:
    """The time of each size of step under one load, as a multiple of its prior."""

    def __init__(self) -> None:
        self.samples: dict[int, deque[tuple[int, float]]] = {}
        self.ratios: dict[int, float] = {}

    def observe(self, size: int, ratio: float, step: int) -> None:
        samples = self.samples.setdefault(size, deque(maxlen=MAX_SAMPLES))
        samples.append((step, ratio))
        while len(samples) > MIN_SAMPLES and step - samples[0][0] > FRESH_STEPS:
            samples.popleft()
        if len(samples) >= MIN_SAMPLES:
            # A busy host only adds time, so the lower quartile is the estimate.
            self.ratios[size] = sorted(ratio for _, ratio in samples)[len(samples) // 4]

    def of(self, sizes: np.ndarray) -> np.ndarray | float:
        known = sorted(self.ratios.items())
        return np.interp(sizes, *np.transpose(known)) if known else 1.0

    def is_due(self, size: int, step: int) -> bool:
        if size not in self.ratios:
            return True
        return step - self.samples[size][-MIN_SAMPLES][0] > FRESH_STEPS
