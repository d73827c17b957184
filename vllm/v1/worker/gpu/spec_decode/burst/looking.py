"""Puts a context lookup behind any drafter, and lets it run past the draft's depth."""

from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.lean import LeanSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.lookup import ContextLookup, Texts


class LookingSpeculator(LeanSpeculator):
    """`num_speculative_steps` is the draft's depth. `num_verified` may be more."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device):
        super().__init__(vllm_config, device)
        self.num_verified: int = self.num_speculative_steps
        if depth := self.options.draft_depth:
            self.num_speculative_steps = depth
            self.draft_tokens = self.draft_tokens[:, :depth].contiguous()
        self.lookup: ContextLookup | None = None
        if self.options.context_lookup:
            vocab_size = vllm_config.model_config.get_vocab_size()
            self.lookup = ContextLookup(
                self.max_num_reqs, self.num_verified, vocab_size, device
            )
        # Set by a real step, and never by a dummy one.
        self.searched: tuple[Texts, int] | None = None

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.lookup:
            self.lookup.forget(req_index)

    def prepare_propose(
        self,
        input_batch: InputBatch,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        sampler: Sampler,
    ) -> None:
        super().prepare_propose(input_batch, num_sampled, num_rejected, sampler)
        if self.lookup:
            states, count = sampler.req_states, input_batch.num_reqs
            texts = Texts(
                states.all_token_ids.gpu,
                states.total_len.gpu,
                input_batch.idx_mapping,
                num_sampled,
            )
            # The newest token has not been through the target.
            self.searched = (
                texts,
                int(input_batch.seq_lens_cpu_upper_bound[:count].max()) + 1,
            )

    def propose(self, *args: Any, **named: Any) -> torch.Tensor:
        """For the base's loops. One of ours calls `with_lookup` itself."""
        drafts = super().propose(*args, **named)  # type: ignore[safe-super]
        return self.with_lookup(drafts, named.get("num_speculative_tokens") != 0)

    def with_lookup(self, drafts: torch.Tensor, wanted: bool = True) -> torch.Tensor:
        if self.lookup is None:
            return drafts
        searched, self.searched = self.searched, None
        if searched is None or not wanted:
            return self.lookup.tokens[: len(drafts)]
        return self.lookup(searched[0], drafts, searched[1])
