"""Serves EAGLE and EAGLE-3, which draft as MTP does from a checkpoint of their own."""

from typing import Any

import torch

from vllm.v1.worker.gpu.spec_decode.burst.drafting.features import FeatureSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator


class BurstEagleSpeculator(FeatureSpeculator, EagleSpeculator):
    def compute_draft_logits(
        self, hidden_states: torch.Tensor, spec_step_idx: int
    ) -> Any:
        """EAGLE-3 would try to spread a shortlist over the target's vocabulary."""
        if self.head.shortlist is None:
            return super().compute_draft_logits(hidden_states, spec_step_idx)
        shortlist = self.head.shortlist(self.model.lm_head, hidden_states)
        d2t = getattr(self.model, "draft_id_to_target_id", None)
        return shortlist._replace(d2t=d2t)
