"""Decides what the target verifies, from the drafter's tokens and the lookup's."""

from typing import Any, NamedTuple

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.lean import LeanSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.ledger import Ledger
from vllm.v1.worker.gpu.spec_decode.burst.lookup import ContextLookup, Findings, Texts
from vllm.v1.worker.gpu.spec_decode.burst.tree import Requests, TokenTrees
from vllm.v1.worker.gpu.states import RequestState


class Step(NamedTuple):
    batch: InputBatch
    num_sampled: torch.Tensor
    sampler: Sampler


class PlanningSpeculator(LeanSpeculator):
    """`num_speculative_steps` is the draft's depth. `num_verified` may be more."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device):
        super().__init__(vllm_config, device)
        self.num_verified: int = self.num_speculative_steps
        self.findings = Findings(
            torch.zeros_like(self.draft_tokens),
            torch.zeros_like(self.draft_tokens),
            self.draft_tokens.new_zeros(self.max_num_reqs),
        )
        if depth := self.options.draft_depth:
            self.num_speculative_steps = depth
            self.draft_tokens = self.draft_tokens[:, :depth].contiguous()
        self.ledger = Ledger(self.max_num_reqs, device)
        self.lookup: ContextLookup | None = None
        if self.options.context_lookup:
            vocab_size = vllm_config.model_config.get_vocab_size()
            self.lookup = ContextLookup(
                self.max_num_reqs, vocab_size, device, self.ledger.credits
            )
        self.trees: TokenTrees | None = None  # Given by the plugin, if the target can.
        # With trees: what a graph reads, where the step's own tensors would move.
        self.states: RequestState | None = None
        self.num_sampled = torch.zeros_like(self.idx_mapping, dtype=torch.int32)
        self.has_grammar = np.zeros(self.max_num_reqs, dtype=bool)
        self.has_new_requests = False
        self.step: Step | None = None  # Set by a real step, and never by a dummy one.

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        params, self.has_new_requests = new_req_data.sampling_params, True
        self.has_grammar[req_index] = bool(params and params.structured_outputs)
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
        self.step = Step(input_batch, num_sampled, sampler)
        if self.trees and self.has_new_requests:
            # Grammars and logits processors take the drafts for one text.
            is_chain = self.has_grammar | sampler.may_mask_logits
            self.trees.is_chain.copy_(async_tensor_h2d(is_chain, self.device))
            self.temperature.copy_(sampler.sampling_states.temperature.gpu)
            self.seeds.copy_(sampler.sampling_states.seeds.gpu)
            groups = self.kv_cache_config.kv_cache_groups
            self.trees.find_caches(group.layer_names for group in groups)
        self.has_new_requests = False

    def propose(self, *args: Any, **named: Any) -> torch.Tensor:
        """For the base's loops. One of ours calls `planned` itself."""
        wanted = named.get("num_speculative_tokens")
        if self.options.verify_budget == "auto" and wanted and wanted > 1:
            # Their graphs are for the whole depth, and the runner cuts the drafts.
            named["num_speculative_tokens"] = self.num_speculative_steps
        drafts = super().propose(*args, **named)  # type: ignore[safe-super]
        return self.planned(drafts, wanted != 0)

    def planned(self, drafts: torch.Tensor, wanted: bool = True) -> torch.Tensor:
        step, self.step = self.step, None
        if not (self.lookup or self.options.token_trees):
            return drafts
        out = self.findings.chain[: len(drafts)]
        if step is None or not wanted:
            return out
        batch, states = step.batch, step.sampler.req_states
        # The newest token has not been through the target.
        longest = int(batch.seq_lens_cpu_upper_bound[: len(drafts)].max()) + 1
        self.plan(drafts, states, batch.idx_mapping, step.num_sampled, longest)
        return out

    def plan(
        self,
        drafts: torch.Tensor,
        states: RequestState,
        slots: torch.Tensor,
        num_sampled: torch.Tensor,
        longest: int,
    ) -> None:
        """Fills `findings.chain`. A CUDA graph can record this."""
        out, found, matches = self.findings
        out, lengths = out[: len(drafts)], states.total_len.gpu
        if self.lookup:
            texts = Texts(states.all_token_ids.gpu, lengths, slots, num_sampled)
            self.lookup(texts, longest, drafts, self.findings)
        else:
            out.zero_()[:, : drafts.shape[1]] = drafts
        if self.trees:
            is_chain = self.trees.is_chain
            requests = Requests(slots, is_chain, lengths, self.temperature, self.seeds)
            self.trees.plan(found, matches, requests, out, num_sampled)
