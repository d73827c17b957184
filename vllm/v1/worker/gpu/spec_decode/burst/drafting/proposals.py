"""The draft's probabilities, kept from one step's drafting for the next's check."""

import torch

from vllm.model_executor.drafters.bigram import Shortlist
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import DraftSampling
from vllm.v1.worker.gpu.spec_decode.burst.verify import (
    MAX_CANDIDATES,
    Proposals,
    SamplingTensors,
    sample_drafts,
)
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache


class ProposalCache(DraftLogitsCache):
    """Keeps a few candidates a position, where vLLM keeps the whole vocabulary.

    It is indexed by request slot, since a request can sit out steps with drafts
    pending, and is whole on every tensor-parallel rank.
    """

    def __init__(self, slots: int, depth: int, fp64: bool, device: torch.device):
        super().__init__(
            slots, depth, MAX_CANDIDATES, dtype=torch.float32, fill=0.0, device=device
        )
        tokens = torch.full_like(self.values, -1, dtype=torch.int32)
        self.proposals = Proposals(tokens, self.values)
        self.fp64 = fp64
        # The sampler's own tensors move between steps, so a graph cannot read them.
        self.settings = SamplingTensors.neutral(slots, device)

    @property
    def draws(self) -> DraftSampling:
        return DraftSampling(self.settings, self.proposals, self.fp64)

    def refresh_settings(self, states: SamplingStates) -> None:
        # This temperature is the request's, times `draft_temperature_scale`.
        current = SamplingTensors.of(states)._replace(
            temperature=states.draft_temperature.gpu
        )
        for ours, theirs in zip(self.settings, current, strict=True):
            ours.copy_(theirs)

    def sample(
        self,
        logits: torch.Tensor | Shortlist,
        slots: torch.Tensor,
        anchors: torch.Tensor,
        depth: torch.Tensor | None = None,
    ) -> torch.Tensor:
        names = None
        if isinstance(logits, Shortlist):
            names, logits = logits.tokens, logits.logits
        return sample_drafts(logits, slots, anchors, *self.draws, depth, names)
