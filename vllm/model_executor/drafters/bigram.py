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


def bigram_query(
    bigram: BigramHead,
    row: torch.Tensor,
    context: torch.Tensor | None,
    state: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Give the query after the token whose embedding is `row`, and an RNN's new state.

    `context` has the head's rows for these positions. A block starts with no `state`.
    """
    if context is None:
        return row, None
    mixed = context.float()
    if bigram.from_previous is not None:
        mixed = mixed + row @ bigram.from_previous.float().T
    if bigram.from_state is None:
        gate = mixed.sigmoid() if bigram.kind == BigramKind.GATED else mixed
        return row * gate, None
    state = torch.zeros_like(row) if state is None else state
    gate, update, out = (mixed + state @ bigram.from_state.float().T).chunk(3, -1)
    return out.tanh(), update.tanh().lerp(state, gate.sigmoid())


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
