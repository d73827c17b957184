"""How many drafts were accepted, in each of many steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any, Self


@dataclass(frozen=True)
class Acceptance:
    # Entry n counts the steps that accepted exactly n drafts.
    histogram: tuple[int, ...] = ()

    @classmethod
    def of_steps(cls, accepted: Iterable[int], depth: int) -> Self:
        counts = list(accepted)
        return cls(tuple(counts.count(n) for n in range(depth + 1)))

    @classmethod
    def of_counters(cls, steps: int, by_position: Sequence[int]) -> Self:
        """vLLM's metrics count how many steps accepted each position's draft."""
        return cls(tuple(a - b for a, b in pairwise([steps, *by_position, 0])))

    def __sub__(self, other: Self) -> Self:
        return self + type(self)(tuple(-count for count in other.histogram))

    def __add__(self, other: Self) -> Self:
        pairs = zip_longest(self.histogram, other.histogram, fillvalue=0)
        return type(self)(tuple(map(sum, pairs)))

    @property
    def steps(self) -> int:
        return sum(self.histogram)

    @property
    def by_position(self) -> list[float]:
        """The share of steps that accepted the first draft, the first two, etc."""
        return [
            sum(self.histogram[n:]) / max(self.steps, 1)
            for n in range(1, len(self.histogram))
        ]

    @property
    def tokens_a_step(self) -> float:
        return 1 + sum(self.by_position)

    def to_json(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "tokens_a_step": round(self.tokens_a_step, 3),
            "by_position": [round(share, 3) for share in self.by_position],
        }
