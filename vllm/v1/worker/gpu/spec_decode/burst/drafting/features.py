"""Serves the drafts that read the target's features: MTP, EAGLE and EAGLE-3."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.burst.plan import State
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.drafting.beam_search import BeamSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.drafting.bounded_passes import (
    BoundedPasses,
    why_unbounded,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.next_beams import NextBeams
from vllm.v1.worker.gpu.spec_decode.burst.drafting.next_pass import (
    Drawn,
    NextPass,
    advance,
)
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)
from vllm.v1.worker.gpu.states import RequestState


class FeatureSpeculator(BeamSpeculator, TargetDependentARSpeculator):
    """Runs its first pass on the target's features, and the others on its output."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ):
        super().__init__(vllm_config, device, req_states)
        self.one_row_each = torch.arange(self.max_num_reqs + 1, device=device).int()
        self.dropped = torch.zeros_like(self.input_buffers.seq_lens)
        self.bounded: BoundedPasses | None = None
        self.wants_drafts = False

    def start_planning(self, *args: Any, **kwargs: Any) -> None:
        super().start_planning(*args, **kwargs)
        if self.planner.trees:
            self.first_feedback = torch.zeros_like(self.first_output)

    def _why_unbounded(self) -> str | None:
        if not self.can_reuse_target_attn_metadata:
            return "microbatches are on"
        return why_unbounded(self.target_sized_layers)

    def describe(self) -> list[str]:
        if (recent := self.plan.options.draft_context) is None:
            return super().describe()
        cause = self._why_unbounded()
        state = State("draft_context", "off" if cause else str(recent), cause)
        return [*super().describe(), str(state)]

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        if self.plan.options.draft_context and not self._why_unbounded():
            layers, groups = self.draft_attn_layer_names, self.target_attn_groups
            self.bounded = BoundedPasses(
                self.plan, layers, groups, self.block_tables, self.dropped
            )

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        self.wants_drafts = kwargs.get("num_speculative_tokens") != 0
        media, _ = kwargs.get("mm_inputs") or ([], None)
        if media and input_batch.decode_graph_eligible:
            # A prefill may share the trees' graph, which embeds only tokens.
            kwargs["is_profile"] = True  # This skips the graphs, and nothing else.
        context: AbstractContextManager = nullcontext()
        if self.bounded and self.step and self.bounded.applies_to(input_batch):
            max_len = self.max_model_len
            context = self.bounded.shortened(input_batch, attn_metadata, max_len)
        with context:
            drafts = super().propose(input_batch, attn_metadata, *args, **kwargs)
        self.wants_drafts = False
        return drafts

    def on_prefill_begin(self, num_reqs: int) -> None:
        super().on_prefill_begin(num_reqs)
        if trees := self.planner.trees:
            trees.compact_rows(self.hidden_states, self.input_buffers.query_start_loc)

    def on_prefill_end(self, num_reqs: int) -> None:
        """Draw the first drafts of trees, now that the count of requests is known."""
        super().on_prefill_end(num_reqs)
        if not (self.planner.trees and self.wants_drafts):
            return
        output, fed = self.first_output[:num_reqs], self.first_feedback[:num_reqs]
        if self.beam_pass:
            self._draw_beams(num_reqs, output, fed, self.depths[0])
        else:
            roots = self.roots[:num_reqs]
            self._draw_and_advance(output, fed, roots, roots, self.depths[0])

    def _next_beams(self) -> NextBeams:
        own = dict(hidden=self.hidden_states, dropped=self.dropped)
        return super()._next_beams()._replace(**own)

    def _run_beams(
        self, num_rows: int, *inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._run_model(num_rows, *inputs)

    def _copy_request_inputs(
        self,
        num_reqs: int,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dummy_run: bool = False,
    ) -> None:
        """Our drafts take their sampling settings from the proposals' own copy."""
        if dummy_run or self.acceptance_estimator:
            super()._copy_request_inputs(
                num_reqs, idx_mapping, temperature, seeds, dummy_run=dummy_run
            )
        else:
            self.idx_mapping[:num_reqs], self.idx_mapping[num_reqs:] = idx_mapping, -1

    def _prefill(
        self,
        num_reqs: int,
        num_tokens: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode = CUDAGraphMode.NONE,
        mm_inputs: tuple[list[torch.Tensor], torch.Tensor] | None = None,
        skip_sample: bool = False,
    ) -> None:
        """The layer reads all of the target's rows, and drafts from the last."""
        inputs = num_tokens, attn_metadata, slot_mappings, num_tokens_across_dp
        output, feedback = self._run_model(*inputs, cudagraph_runtime_mode, mm_inputs)
        if not skip_sample:
            last = self.last_token_indices[:num_reqs]
            rows, positions = output[last], self.input_buffers.positions[last]
            fed = rows if feedback is output else feedback[last]
            if self.planner.trees:
                self.first_output[:num_reqs], self.first_feedback[:num_reqs] = rows, fed
                self.roots[:num_reqs] = positions
                return
            anchors = positions if self.draft_logits is None else positions + 1
            self._draw_and_advance(rows, fed, positions, anchors, self.depths[0])

    def _prepare_decode_inputs(
        self,
        input_batch: InputBatch,
        num_rejected: torch.Tensor,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: Any,
    ) -> None:
        starts = self.input_buffers.query_start_loc
        torch.clamp(self.one_row_each, max=num_reqs, out=starts)

    def _decode(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode,
        num_speculative_steps: int,
    ) -> None:
        """Run one later pass, where the host must build the metadata between them."""
        inputs = num_tokens_padded, attn_metadata, slot_mappings, num_tokens_across_dp
        self._pass(self.current_draft_step, num_reqs, *inputs, cudagraph_runtime_mode)

    def _pass(self, depth: torch.Tensor, num_reqs: int, *inputs: Any) -> None:
        self._prepare_eplb_forward(num_reqs)
        output, feedback = (x[:num_reqs] for x in self._run_model(*inputs))
        positions, anchors = self.input_buffers.positions, self.sample_src_positions
        self._draw_and_advance(
            output, feedback, positions[:num_reqs], anchors[:num_reqs], depth
        )

    def _draw_and_advance(
        self,
        output: torch.Tensor,
        feedback: torch.Tensor,
        positions: torch.Tensor,
        anchors: torch.Tensor,
        depth: torch.Tensor,
    ) -> None:
        slots, buffers = self.idx_mapping[: len(output)], self.input_buffers
        tokens = self.sample_draft(
            output,
            anchors,
            slots,
            self.temperature,
            self.seeds,
            depth,
            self.draft_logits,
        )
        following = NextPass(
            self.draft_tokens,
            buffers.input_ids,
            buffers.positions,
            self.sample_src_positions,
            buffers.seq_lens,
            self.hidden_states,
            self.max_model_len_gpu,
            self.dropped,
        )
        advance(Drawn(tokens, positions, feedback, depth), following)
