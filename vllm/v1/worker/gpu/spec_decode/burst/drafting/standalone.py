"""Serves `draft_model`, a smaller language model that reads only the tokens.

Its first pass has the target's rows, and one more for each request's newest token.
"""

from typing import Any

import torch

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import (
    SpeculatorCudaGraphManager,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.beam_search import BeamSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
    StandaloneARSpeculator,
)


class FirstPassGraphs(SpeculatorCudaGraphManager):
    """A graph with trees limits a request's rows, and vLLM's loop does not say them."""

    max_query_len: int | None = None

    def dispatch(
        self,
        num_reqs: int,
        num_tokens: int,
        uniform_token_count: int | None,
        num_active_loras: int,
        max_query_len: int | None = None,
        num_ubatches: int = 1,
    ) -> BatchExecutionDescriptor:
        step = num_reqs, num_tokens, uniform_token_count, num_active_loras
        longest = self.max_query_len and min(self.max_query_len, num_tokens)
        return super().dispatch(*step, longest or max_query_len, num_ubatches)


class BurstStandaloneSpeculator(BeamSpeculator, StandaloneARSpeculator):
    prefill_cudagraph_manager: FirstPassGraphs | None

    @property
    def first_pass_buffers(self) -> InputBuffers:
        return self.input_buffers

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        assert self.prefill_cudagraph_manager is not None
        self.prefill_cudagraph_manager.__class__ = FirstPassGraphs

    def propose(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self.planner.trees and (graphs := self.prefill_cudagraph_manager):
            longest = int(input_batch.num_scheduled_tokens.max()) + 1
            graphs.max_query_len = (
                longest if input_batch.decode_graph_eligible else None
            )
        return super().propose(input_batch, *args, **kwargs)

    def _sample_prefill_drafts(
        self, hidden_states: torch.Tensor, positions: torch.Tensor, num_reqs: int
    ) -> None:
        if self.planner.trees:
            last = self.last_token_indices[:num_reqs]
            self.first_output[:num_reqs] = hidden_states[last]
            self.roots[:num_reqs] = positions[last]
        else:
            super()._sample_prefill_drafts(hidden_states, positions, num_reqs)

    def _run_multi_step_decode(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> None:
        self._draw_first(input_batch.num_reqs)
        super()._run_multi_step_decode(input_batch, *args, **kwargs)

    def _pass(self, depth: torch.Tensor, num_reqs: int, *inputs: Any) -> None:
        if depth is not self.current_draft_step:
            self.current_draft_step.copy_(depth)
        num_tokens, metadata, slots, across_dp, mode = inputs
        step = num_reqs, num_tokens, metadata, slots, across_dp, mode
        self._decode(*step, self.plan.depth)

    def _run_beams(self, num_rows: int, *inputs: Any) -> tuple[torch.Tensor, None]:
        ids, positions = self.input_buffers.input_ids, self.input_buffers.positions
        return self._run_model(ids[:num_rows], positions[:num_rows], *inputs), None

    def plan_drafts(self, drafts: torch.Tensor, wanted: bool = True) -> torch.Tensor:
        if wanted and self.plan.depth == 1:  # No later pass has run.
            self._draw_first(len(drafts))
        return super().plan_drafts(drafts, wanted)

    def _draw_first(self, num_reqs: int) -> None:
        if self.beam_pass:
            output = self.first_output[:num_reqs]
            self._draw_beams(num_reqs, output, None, self.depths[0])
        elif beams := self.planner.beams:
            scores = self.compute_draft_logits(self.first_output[:num_reqs], 0)
            self.draft_tokens[:num_reqs, 0] = beams.extend(
                scores, self.idx_mapping[:num_reqs], self.current_draft_step
            )
