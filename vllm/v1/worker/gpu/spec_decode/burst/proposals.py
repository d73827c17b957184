"""The draft's probabilities, kept from one step's drafting for the next's check."""

import torch

from vllm.config import VllmConfig
from vllm.model_executor.drafters.links import Shortlist
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.spec_decode.burst.verify import (
    CANDIDATES,
    Proposals,
    Settings,
    sample_drafts,
)
from vllm.v1.worker.gpu.spec_decode.burst.walk import Draws
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator


class ProposalCache(DraftLogitsCache):
    """A few candidates a position, where the base keeps the whole vocabulary.

    It is indexed by request slot, since a request can sit out steps with drafts
    pending, and is whole on every tensor-parallel rank.
    """

    def __init__(self, slots: int, depth: int, fp64: bool, device: torch.device):
        super().__init__(
            slots, depth, CANDIDATES, dtype=torch.float32, fill=0.0, device=device
        )
        tokens = torch.full_like(self.values, -1, dtype=torch.int32)
        self.proposals = Proposals(tokens, self.values)
        self.fp64 = fp64
        # The sampler's own tensors move between steps, so a graph cannot read them.
        self.settings = Settings.neutral(slots, device)
        self.settings_are_stale = True

    @property
    def draws(self) -> Draws:
        return Draws(self.settings, self.proposals, self.fp64)

    def refresh_settings(self, states: SamplingStates) -> None:
        if self.settings_are_stale:
            for ours, theirs in zip(self.settings, Settings.of(states), strict=True):
                ours.copy_(theirs)
            self.settings_are_stale = False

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


class ProposingSpeculator(DraftModelSpeculator):
    """What every speculator that feeds our verifier has: the cache, kept current."""

    draft_logits: ProposalCache | None

    def __init__(self, vllm_config: VllmConfig, device: torch.device):
        super().__init__(vllm_config, device)
        if self.use_draft_logits:
            self.use_draft_logits = False  # The base's cache would be dense.
            self.draft_logits = ProposalCache(
                self.max_num_reqs,
                self.num_speculative_steps,
                self.use_fp64_gumbel,
                device,
            )

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.draft_logits is not None:
            self.draft_logits.settings_are_stale = True

    def prepare_propose(
        self,
        input_batch: InputBatch,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        sampler: Sampler,
    ) -> None:
        super().prepare_propose(input_batch, num_sampled, num_rejected, sampler)
        if self.draft_logits is not None:
            self.draft_logits.refresh_settings(sampler.sampling_states)
