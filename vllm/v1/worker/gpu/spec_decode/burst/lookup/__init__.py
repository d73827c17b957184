"""Continues an earlier match in a request's own text, where that beats the draft.

Whichever of the two is verified, the target's token at the first place where they
differ shows which was right. That is each request's record.
"""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.lookup import kernels, reference
from vllm.v1.worker.gpu.spec_decode.burst.lookup.inputs import Disputes, Findings, Texts

__all__ = ["ContextLookup", "Findings", "Texts"]


class ContextLookup:
    def __init__(
        self,
        slots: int,
        vocab_size: int,
        device: torch.device,
        credits: torch.Tensor | None = None,
    ):
        self.vocab_size, self.credits = vocab_size, credits
        self.state = torch.zeros(len(Disputes._fields), slots, device=device).int()
        self.disputes = Disputes(*self.state)

    def forget(self, slot: int) -> None:
        self.state[:, slot].zero_()

    def __call__(
        self, texts: Texts, longest: int, drafts: torch.Tensor, out: Findings
    ) -> None:
        """No text exceeds `longest`. With no match, any token follows the drafts."""
        path = kernels if drafts.is_cuda else reference
        path.look_up(
            texts, drafts, self.disputes, out, longest, self.vocab_size, self.credits
        )
