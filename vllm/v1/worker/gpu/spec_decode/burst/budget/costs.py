"""What a step takes on this model and card, from the clock of the engine as it serves.

A guessed curve gives the shape between the sizes that have been timed.
"""

from collections import deque

import numpy as np

# The rows at which arithmetic takes as long as reading the weights, on a large card.
KNEE = 200
FEWEST_TIMES, MOST_TIMES = 3, 24
# Steps after which a size is worth timing again. Contexts drift, and luck can be bad.
FRESH = 256


def guess(rows: np.ndarray, requests: int, draft_rows: np.ndarray) -> np.ndarray:
    """In steps of plain decoding for one request."""
    target = np.cbrt(1 + (rows / KNEE) ** 3) + 0.004 * requests + 0.0004 * rows
    return target + np.where(draft_rows, 0.12 + 0.0005 * draft_rows, 0)


class StepCosts:
    """Of each size of step under one load, as a multiple of the guess."""

    def __init__(self) -> None:
        self.times: dict[int, deque[tuple[int, float]]] = {}
        self.ratios: dict[int, float] = {}

    def observe(self, size: int, ratio: float, step: int) -> None:
        times = self.times.setdefault(size, deque(maxlen=MOST_TIMES))
        times.append((step, ratio))
        while len(times) > FEWEST_TIMES and step - times[0][0] > FRESH:
            times.popleft()
        if len(times) >= FEWEST_TIMES:  # A busy host mostly adds time.
            self.ratios[size] = sorted(ratio for _, ratio in times)[len(times) // 4]

    def of(self, sizes: np.ndarray) -> np.ndarray | float:
        known = sorted(self.ratios.items())
        return np.interp(sizes, *np.transpose(known)) if known else 1.0

    def is_due(self, size: int, step: int) -> bool:
        return (
            size not in self.ratios or step - self.times[size][-FEWEST_TIMES][0] > FRESH
        )
