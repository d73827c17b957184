"""Where candidate tokens come from. The planner sees only `CandidateSource`."""

from abc import ABC, abstractmethod

import torch

from vllm.model_executor.drafters.bigram import BigramHead, Shortlist, logits_of
from vllm.v1.worker.gpu.spec_decode.burst.planning.children import (
    BigramBlock,
    score_children,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    CHILDREN,
    Beams,
    Candidates,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup import kernels, reference
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import (
    LookupResult,
    LookupScore,
    Texts,
)


class CandidateSource(ABC):
    def add_request(self, slot: int) -> None:  # noqa: B027
        """Forget what was kept for the request that had this slot before."""

    @abstractmethod
    def propose(
        self, texts: Texts, drafts: torch.Tensor, longest: int
    ) -> Candidates | Beams:
        """Offer tokens to follow each text, with work that a CUDA graph can record.

        `drafts` is the drafter's own chain, and no text is longer than `longest`.
        """


def _best_alternatives(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.topk(min(CHILDREN.value - 1, logits.shape[1]))


class DrafterSource(CandidateSource):
    """Offers the drafter's best tokens for each position, with their logits."""

    def __init__(self, max_num_reqs: int, depth: int):
        self.shape = max_num_reqs, depth
        self.candidates: Candidates | None = None

    def record(self, scores: torch.Tensor | Shortlist) -> None:
        best, tokens = _best_alternatives(logits_of(scores))
        if isinstance(scores, Shortlist):
            tokens = scores.tokens.gather(1, tokens)
        if self.candidates is None:  # The memory profile comes before any capture.
            shape = *self.shape, best.shape[1]
            self.candidates = Candidates(
                tokens.new_zeros(shape), best.new_zeros(shape).float()
            )
        for buffer, values in zip(self.candidates, (tokens, best), strict=True):
            buffer.flatten(0, 1)[: len(values)] = values

    def propose(self, texts: Texts, drafts: torch.Tensor, longest: int) -> Candidates:
        assert self.candidates is not None
        return self.candidates


class BigramSource(CandidateSource):
    """Offers a bigram head's best tokens for each position, scored after each parent.

    A parent may be a token of `continuation`, so its source must propose first.
    """

    def __init__(self, continuation: torch.Tensor):
        self.continuation = continuation
        self.block: BigramBlock | None = None

    def record(
        self,
        shortlist: Shortlist,
        bigram: BigramHead,
        anchors: torch.Tensor,
        path_scores: torch.Tensor,
    ) -> None:
        """The scores along the head's own path pick the tokens, so it is among them."""
        _, places = _best_alternatives(path_scores)
        self.block = BigramBlock(shortlist, bigram, anchors, places)

    def propose(self, texts: Texts, drafts: torch.Tensor, longest: int) -> Candidates:
        block, self.block = self.block, None  # A graph's memory is not ours to keep.
        assert block is not None
        return score_children(block, self.continuation)


class NoContinuation(CandidateSource):
    """Offers no continuation, and leaves the drafter's own tokens in `chain`."""

    def __init__(self, chain: torch.Tensor):
        self.result = LookupResult(
            chain, torch.zeros_like(chain), chain.new_zeros(len(chain))
        )

    def propose(self, texts: Texts, drafts: torch.Tensor, longest: int) -> Candidates:
        self.result.chain[: len(drafts)].zero_()[:, : drafts.shape[1]] = drafts
        return Candidates(self.result.tokens, self.result.matches)


class ContextLookup(NoContinuation):
    """Offers what followed an earlier match in the request's own text.

    It also writes `chain`: the drafts, and its own tokens from where it should win.
    """

    def __init__(self, chain: torch.Tensor, vocab_size: int, masks: torch.Tensor):
        super().__init__(chain)
        self.vocab_size, self.masks = vocab_size, masks
        self.state = chain.new_zeros(len(LookupScore._fields), len(chain)).int()
        self.score = LookupScore(*self.state)

    def add_request(self, slot: int) -> None:
        self.state[:, slot].zero_()

    def propose(self, texts: Texts, drafts: torch.Tensor, longest: int) -> Candidates:
        (kernels if drafts.is_cuda else reference).look_up(
            texts, drafts, self.score, self.result, longest, self.vocab_size, self.masks
        )
        return Candidates(self.result.tokens, self.result.matches)
