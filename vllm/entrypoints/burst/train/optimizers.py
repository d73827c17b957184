"""Chooses the optimizers and the learning rate for a draft and its replies."""

import math
import statistics
from typing import Any, cast

import torch
from speculators.train.optimizers import split_named_params_for_muon

from vllm.entrypoints.burst.train.drafts import Draft
from vllm.entrypoints.burst.train.learner import Learner

# A new draft's learning rate is this, divided by the root of its hidden size.
BASE_RATE = 0.07
NEW_HEAD_RATE = 1e-3
# Tuning takes Muon once the draft has at most this many parameters for each token of
# the replies. It then risks less overfitting, and multiplies its rate by this factor.
MAX_PARAMETERS_PER_TOKEN, MUON_RATE_FACTOR = 20, 3


class Recipe:
    """A new draft takes Muon. So does tuning, if there are many reply tokens."""

    def __init__(self, draft: Draft, learner: Learner, num_tokens: int):
        self.draft, self.learner, self.is_new = draft, learner, draft.original is None
        has_many_tokens = draft.num_parameters <= MAX_PARAMETERS_PER_TOKEN * num_tokens
        self.takes_muon = self.is_new or has_many_tokens

    def default_rate(self) -> float:
        """Tuning scales it by the weights' size, which differs between trainers."""
        weights = self.learner.weights
        rate = BASE_RATE / math.sqrt(len(weights["norm.weight"]))
        if self.is_new:
            return rate
        sizes = [float(x.detach().std()) for n, x in weights.items() if "_proj.w" in n]
        factor = MUON_RATE_FACTOR if self.takes_muon else 1
        return rate * statistics.median(sizes) * factor

    def optimizers(self, rate: float) -> list[torch.optim.Optimizer]:
        """Each weight is in one group: a new head, Muon's matrices, or the rest."""
        made: list[torch.optim.Optimizer] = []
        rest = dict(self.learner.weights)
        head = [rest.pop(name) for name in self._names_in_new_head()]
        if self.takes_muon:
            named, _ = split_named_params_for_muon(cast(Any, self.learner))
            matrices = [rest.pop(name) for name, _ in named if name in rest]
            decay = 0.05 if self.is_new else 0.0
            made.append(
                torch.optim.Muon(matrices, rate, decay, adjust_lr_fn="match_rms_adamw")
            )
        groups: list[dict[str, Any]] = [
            {"params": [*rest.values()]},
            {"params": head, "lr": max(rate, NEW_HEAD_RATE)},
        ]
        adam = torch.optim.AdamW(groups, rate, (0.9, 0.95), weight_decay=0, fused=True)
        return [*made, adam]

    def _names_in_new_head(self) -> list[str]:
        """A head that tuning adds needs a higher rate than the trained backbone.

        DFlash2's convolutions are new too, but they are part of the backbone's layers.
        """
        if self.is_new:
            return []
        known, names = self.draft.original_tensors(), self.learner.weights
        return [n for n in names if n not in known and not n.startswith("layers.")]
