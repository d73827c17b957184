"""DFlash2: a backbone with convolutions, under a selector among a few candidates."""

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.model_executor.drafters.bigram import BigramHead, BigramKind
from vllm.model_executor.drafters.description import BigramShape
from vllm.model_executor.drafters.dflash import DFlashDrafter


class CandidateSelector(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, shape: BigramShape):
        super().__init__()
        self.predecessor_codebook, self.successor_codebook = (
            nn.Parameter(torch.empty(vocab_size, shape.rank)) for _ in range(2)
        )
        self.hidden_projection = nn.Linear(hidden_size, shape.rank, bias=False)

    def forward(self, hidden: torch.Tensor) -> BigramHead:
        return BigramHead(
            BigramKind.SELECTOR,
            self.predecessor_codebook,
            self.successor_codebook,
            self.hidden_projection(hidden),
        )


class DFlash2Drafter(DFlashDrafter):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = ""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        draft = self.draft
        assert draft.bigram is not None
        self.candidate_selector = CandidateSelector(
            draft.vocab_size, draft.hidden_size, draft.bigram
        ).requires_grad_(False)

    def compute_bigram(self, hidden: torch.Tensor) -> BigramHead:
        return self.candidate_selector(hidden)
