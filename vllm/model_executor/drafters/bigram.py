"""How DFlash2 and DSpark make each draft depend on the one before it.

Both add to a candidate's logit the product of its row in one table with a query,
which is made from the previous token's row in another.
"""

from enum import IntEnum
from typing import NamedTuple

import torch


class BigramKind(IntEnum):
    """The query, where e is the previous token's row and c the position's context."""

    VANILLA = 0  # e
    SELECTOR = 1  # e * c
    GATED = 2  # e * sigmoid(c + W e)
    RNN = 3  # tanh(out), where [gate, update, out] = c + W e + U state


class BigramHead(NamedTuple):
    kind: BigramKind
    previous: torch.Tensor  # [vocabulary, rank]
    following: torch.Tensor  # [head rows, rank]
    # `parts` is 3 for RNN, and otherwise 1.
    context: torch.Tensor | None = None  # [requests * K, parts * rank]
    from_previous: torch.Tensor | None = None  # W [parts * rank, rank]
    from_state: torch.Tensor | None = None  # U [parts * rank, rank]
    scale: float = 1.0


class Shortlist(NamedTuple):
    """The backbone's best candidates for each position, on their own."""

    rows: torch.Tensor  # [requests * K, candidates] of the head
    logits: torch.Tensor  # [requests * K, candidates] fp32
    d2t: torch.Tensor | None = None  # [head rows] row i is token i + d2t[i]

    @property
    def tokens(self) -> torch.Tensor:
        return self.rows if self.d2t is None else self.rows + self.d2t[self.rows]


def logits_of(scores: torch.Tensor | Shortlist) -> torch.Tensor:
    return scores.logits if isinstance(scores, Shortlist) else scores
