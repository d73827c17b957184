"""Serves `ngram` and `suffix`, which have no draft model and no draft cache."""

from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.burst.methods import BurstRetrievalConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.spec_decode.burst.salts import SaltedRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import PlanningSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.corpus import (
    Corpus,
    add_reply,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.matches import MatchLengths
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.planner import (
    RetrievalPlanner,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.successors import (
    ScoredRows,
    SuccessorTable,
    learn_successors,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.spec_decode.burst.verify.sampler import BurstRejectionSampler
from vllm.v1.worker.gpu.states import RequestState


class LearningRejectionSampler(BurstRejectionSampler):
    """Shows the logits to the table of successors, before verification changes them."""

    def __init__(self, table: SuccessorTable, *args: Any):
        super().__init__(*args)
        self.table = table

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> SamplerOutput:
        learn_successors(ScoredRows.of(logits, input_batch), self.table)
        return super().__call__(logits, input_batch, *args, **kwargs)


class RetrievalSpeculator(PlanningSpeculator):
    """Its few kernels are launched while the target runs, so it has no CUDA graphs."""

    planner: RetrievalPlanner

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ):
        assert vllm_config.speculative_config is not None
        method = vllm_config.speculative_config.speculator_config
        assert isinstance(method, BurstRetrievalConfig)
        self.match_lengths = MatchLengths(*method.match_lengths)
        self.req_states, self.corpus = req_states, None
        if capacity := method.corpus_tokens:
            self.corpus = Corpus.allocate(capacity, req_states.max_num_reqs, device)

    def start_planning(self, max_drafts: int, trees: TokenTrees | None) -> None:
        self.planner = RetrievalPlanner(
            self.req_states, max_drafts, trees, self.match_lengths, self.corpus
        )

    def build_verifier(self, *args: Any) -> BurstRejectionSampler:
        return LearningRejectionSampler(self.planner.table, *args)

    def describe(self) -> list[str]:
        shortest, longest = self.match_lengths
        shared = ", and in replies with the same cache_salt" if self.corpus else ""
        return [f"matches: {shortest} to {longest} tokens, in a request's text{shared}"]

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        pass

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.corpus:
            data = new_req_data
            salt = data.cache_salt if isinstance(data, SaltedRequestData) else None
            self.corpus.assign(req_index, salt)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        """The order is the same on every rank, and so is the corpus."""
        if not self.corpus:
            return
        states = self.req_states
        texts, lengths = states.all_token_ids.gpu, states.total_len.gpu
        for req_id in sorted(finished_req_ids):
            if (slot := states.req_id_to_index.get(req_id)) is not None:
                start = int(states.prompt_len.np[slot])
                add_reply(self.corpus, texts, lengths, slot, start)

    def reset_state(self) -> None:
        if self.corpus:
            self.corpus.clear()

    def propose(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        step, self.step = self.step, None
        if step and kwargs.get("num_speculative_tokens") != 0:
            self.planner.plan(input_batch.idx_mapping, step.num_sampled, step.longest)
        return self.planner.tokens[: input_batch.num_reqs]
