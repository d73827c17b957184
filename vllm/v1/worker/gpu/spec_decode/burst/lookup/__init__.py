"""Continues an earlier match in a request's own text, where that beats the draft.

Whichever of the two is verified, the target's token at the first place where they
differ shows which was right. That is each request's record.
"""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.lookup import kernels, reference
from vllm.v1.worker.gpu.spec_decode.burst.lookup.inputs import Disputes, Texts

__all__ = ["ContextLookup", "Texts"]


class ContextLookup:
    def __init__(self, slots: int, width: int, vocab_size: int, device: torch.device):
        self.vocab_size = vocab_size
        self.tokens = torch.zeros(slots, width, dtype=torch.int64, device=device)
        self.state = self.tokens.new_zeros(len(Disputes._fields), slots).int()
        self.disputes = Disputes(*self.state)

    def forget(self, slot: int) -> None:
        self.state[:, slot].zero_()

    def __call__(
        self, texts: Texts, drafts: torch.Tensor, longest: int
    ) -> torch.Tensor:
        """[requests, width], from `drafts` up to as wide. No text exceeds `longest`.

        With no match, what follows the drafts is some real token, and just as safe.
        """
        out, path = self.tokens[: len(drafts)], kernels if drafts.is_cuda else reference
        path.look_up(texts, drafts, self.disputes, out, longest, self.vocab_size)
        return out
