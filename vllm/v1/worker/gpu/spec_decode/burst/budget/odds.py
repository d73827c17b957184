"""How many drafts a request can expect to have accepted, for each number verified.

Evidence fades with every step, back towards a hopeful guess. That is how a draft that
was switched off gets tried again, and only as often as keeps it just out of favour.
"""

import numpy as np

FADING = 0.98
# The guess counts as much as this many steps of one request.
GUESS_WEIGHT = 0.25
# The rate of all places counts as this many tries of each.
POOLING = 4
# A tree's nodes are counted by the level of their chance. The last takes all the rest.
LEVELS, LEVELS_AN_OCTAVE = 64, 5
LEVEL_CHANCES = np.exp2(-(np.arange(LEVELS) + 0.5) / LEVELS_AN_OCTAVE)


class ChainOdds:
    """From how often each place was right, given that those before it were."""

    def __init__(self, most: int):
        self.reached, self.right = np.zeros((2, most))

    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        tally: np.ndarray | None,
        fading: float = FADING,
    ) -> None:
        places = np.arange(len(self.right))[:, None]
        reached = places < np.minimum(verified, accepted + 1)
        self.reached = fading * self.reached + reached.sum(1)
        self.right = fading * self.right + (places < accepted).sum(1)

    def expected(self) -> np.ndarray:
        """[most + 1]"""
        usual = self.right.sum() + 0.8 * GUESS_WEIGHT
        usual /= self.reached.sum() + GUESS_WEIGHT
        rates = (self.right + POOLING * usual) / (self.reached + POOLING)
        return np.append(0, rates.cumprod().cumsum())


class TreeOdds:
    """From the planner's chances, scaled by how its recent promises were kept.

    The number verified is a mean, since a batch's likeliest nodes may be anyone's.
    """

    def __init__(self, most: int):
        self.widths = np.arange(most + 1)
        self.guess = GUESS_WEIGHT * 0.75 * np.log1p(self.widths)
        self.curves, self.plans = np.zeros(most + 1), 0.0
        self.promised = self.accepted = 0.0
        self.tally = np.zeros(LEVELS, dtype=np.int64)

    def observe(
        self,
        verified: np.ndarray,
        accepted: np.ndarray,
        tally: np.ndarray | None,
        fading: float = FADING,
    ) -> None:
        """`tally` counts the nodes ever planned, up to each level."""
        self.curves, self.plans = fading * self.curves, fading * self.plans
        self.promised, self.accepted = fading * self.promised, fading * self.accepted
        if tally is None or not len(verified):
            return
        nodes, self.tally = np.append(0, tally - self.tally), tally.copy()
        if not (plans := nodes[-1] / self.widths[-1]):
            return
        chances = np.append(0, (np.diff(nodes) * LEVEL_CHANCES).cumsum())
        curve = np.interp(self.widths * plans, nodes, chances) / plans
        self.curves += len(verified) * curve
        self.plans += len(verified)
        self.promised += len(verified) * np.interp(verified.mean(), self.widths, curve)
        self.accepted += accepted.sum()

    def expected(self) -> np.ndarray:
        """[most + 1]"""
        kept = (self.accepted + GUESS_WEIGHT) / (self.promised + GUESS_WEIGHT)
        return kept * (self.curves + self.guess) / (self.plans + GUESS_WEIGHT)
