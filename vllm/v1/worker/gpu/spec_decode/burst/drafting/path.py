"""Serves DFlash2 and DSpark: one pass of the backbone, then the choice of a path."""

import torch
from torch import nn

from vllm.model_executor.drafters.dflash import DFlashDrafter
from vllm.model_executor.drafters.dspark import DSparkDrafter
from vllm.v1.worker.gpu.spec_decode.burst.drafting.block import BlockSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import (
    Anchors,
    SelectedPath,
    select_path,
)


def previous_tokens(anchors: torch.Tensor, drafts: torch.Tensor) -> torch.Tensor:
    """Give the token before each draft, as [requests * K]."""
    return torch.cat([anchors[:, None], drafts[:, :-1]], 1).flatten()


class PathSpeculator(BlockSpeculator):
    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        drafter = super().load_draft_model(target_model, target_attn_layer_names)
        assert isinstance(drafter, DFlashDrafter)
        # Only adaptive verification reads confidences, and prefers the draft's own.
        self.reads_confidence_head = self.enable_adaptive_verification and bool(
            self.draft.confidence_inputs
        )
        if self.reads_confidence_head:
            self.use_acceptance_estimator = False
        scores = self.temperature.new_zeros(len(self.depths), drafter.shortlist_size)
        self.path = SelectedPath(self.draft_tokens, scores)
        return drafter

    def choose_tokens(
        self, hidden: torch.Tensor, anchors: torch.Tensor
    ) -> torch.Tensor:
        count, width = len(anchors), self.num_query_per_req
        slots = self.idx_mapping[:count]
        first = self.input_buffers.input_ids[: count * width : width]
        if self.draft.bigram is None:
            tokens = super().choose_tokens(hidden, anchors).view(count, -1)
        else:
            shortlist = self.model.shortlist(hidden)
            bigram = self.model.compute_bigram(hidden)
            select_path(
                shortlist,
                bigram,
                Anchors(first, anchors, slots),
                self.draft_logits.draws if self.draft_logits else None,
                self.path,
            )
            tokens = self.path.tokens[:count]
            scores = self.path.scores[: len(hidden)]
            self.estimate_acceptance(scores, slots)
            self.planner.record_bigram_candidates(shortlist, bigram, first, scores)
        if self.reads_confidence_head:
            assert isinstance(self.model, DSparkDrafter)
            self.draft_token_confidence_probs[:count] = self.model.compute_confidence(
                hidden, previous_tokens(first, tokens)
            ).view(count, -1)
        return tokens.flatten()
