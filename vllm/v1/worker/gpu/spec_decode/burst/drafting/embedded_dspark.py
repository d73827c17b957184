"""Serves the DSpark inside DeepSeek-V4: vLLM's layers and cache, under our head."""

from typing import Any

import torch
from torch import nn

from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.model_executor.drafters.description import markov_shortlist
from vllm.v1.worker.gpu.spec_decode.burst.drafting.path import previous_tokens
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import (
    Anchors,
    SelectedPath,
    select_path,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import BurstSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator


class EmbeddedDSparkSpeculator(BurstSpeculator, DSparkSpeculator):
    model: Any

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        shape = self.draft_tokens.numel(), self.shortlist_size
        self.path = SelectedPath(self.draft_tokens, self.temperature.new_zeros(shape))

    @property
    def shortlist_size(self) -> int:
        return min(markov_shortlist(self.draft_model_config.hf_config), self.vocab_size)

    def _try_enable_sharded_sequential_sampling(self) -> None:
        """Every rank selects every request's path, which needs no collective."""

    def _sample_sequential(self, num_reqs: int, head_hidden: torch.Tensor) -> None:
        length, width = self.num_speculative_steps, self.num_query_per_req
        rows = num_reqs * length
        hidden = head_hidden[self.sample_indices[:rows]]
        shortlist = self.model.compute_draft_logits(hidden)
        if not self.head.shortlist:
            logits, best = shortlist.topk(self.shortlist_size, sorted=False)
            shortlist = Shortlist(best, logits.float())
        head = self.model.model.markov_head
        anchors = Anchors(
            self.input_buffers.input_ids[: num_reqs * width : width],
            self.input_buffers.positions[: num_reqs * width : width],
            self.sample_idx_mapping[:rows:length].contiguous(),
        )
        select_path(
            shortlist,
            BigramHead(
                BigramKind.VANILLA, head.markov_w1.weight, head.markov_w2.weight
            ),
            anchors,
            self.draft_logits.draws if self.draft_logits else None,
            self.path,
        )
        self._maybe_predict_acceptance(
            self.path.scores[:rows],
            self.sample_idx_mapping[:rows],
            self.sample_col[:rows],
        )
        if self.use_confidence_head:
            previous = previous_tokens(anchors.tokens, self.draft_tokens[:num_reqs])
            self.draft_token_confidence_probs[:num_reqs] = (
                self.model.compute_confidence(hidden, head.embed(previous))
            ).view(num_reqs, length)
