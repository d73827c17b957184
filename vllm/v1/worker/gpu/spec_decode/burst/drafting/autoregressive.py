"""Drafts one token a pass: vLLM's layers and CUDA graphs, in a loop of ours."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.burst.plan import State, with_vllm_k
from vllm.model_executor.drafters.bigram import logits_of
from vllm.model_executor.drafters.quantize_8bit import quantize_layers
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
)
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import (
    SpeculatorCudaGraphManager,
)
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import (
    AutoRegressiveSpeculator,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.bounded_passes import (
    BoundedPasses,
    why_unbounded,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.next_pass import (
    Drawn,
    NextPass,
    advance,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.pass_count import PassCount
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import BurstSpeculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)
from vllm.v1.worker.gpu.states import RequestState

PROJECTIONS = {"fc", "eh_proj", "input_proj"}
PROJECTIONS |= {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}


class TokenByTokenSpeculator(BurstSpeculator):
    """Draws the drafts of any drafter that makes one token a pass."""

    def quantize_draft(self, dtype: torch.dtype) -> int:
        # DeepSeek's layers hand some of their weights to fused kernels themselves.
        model_type = self.vllm_config.model_config.hf_text_config.model_type
        if model_type.startswith("deepseek"):
            return 0
        return quantize_layers(self.model, PROJECTIONS, dtype)

    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        sample_src_positions: torch.Tensor,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        draft_step: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> torch.Tensor:
        if runners_up := self.planner.runners_up:
            scores = self.compute_draft_logits(hidden_states, spec_step_idx)
            return runners_up.extend(scores, idx_mapping, draft_step)
        if self.use_local_argmax_reduction and not self.head.shortlist:
            return self.get_draft_top_tokens(hidden_states, spec_step_idx)
        scores = self.compute_draft_logits(hidden_states, spec_step_idx)
        self._maybe_predict_acceptance(logits_of(scores), idx_mapping, draft_step)
        return self.draw(scores, idx_mapping, sample_src_positions, draft_step)


class RunnersUpSpeculator(TokenByTokenSpeculator, AutoRegressiveSpeculator):
    """Runs one draft up to K times, and with trees offers each pass's runners-up.

    The first pass has the target's rows, and each later pass a row for each request.
    Under the auto budget, a CUDA graph holds one later pass, and is replayed for each.
    """

    # A graph with trees has room for a request in each row, and its head would score
    # them all. So the first pass leaves its output here, to be drawn from afterwards.
    first_output: torch.Tensor

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ):
        super().__init__(vllm_config, device, req_states)
        # Views of one tensor would differ in alignment, and Triton would compile a
        # kernel for each.
        depths = range(self.num_speculative_steps)
        self.depths = [torch.tensor(depth, device=device) for depth in depths]

    @property
    def target_sized_graphs(self) -> list[CudaGraphManager]:
        manager = self.prefill_cudagraph_manager
        return [manager] if manager else []

    @property
    def target_sized_layers(self) -> dict[str, AttentionLayerBase]:
        layers = self.vllm_config.compilation_config.static_forward_context
        return {name: layers[name] for name in sorted(self.draft_attn_layer_names)}

    def start_planning(self, *args: Any, **kwargs: Any) -> None:
        super().start_planning(*args, **kwargs)
        if self.plan.has_auto_budget:
            self.passes = PassCount(self.plan.depth, self.device)
        if self.planner.trees:
            self.planner.use_runners_up(self.plan.depth)
            size = self.max_num_reqs, self.hidden_size
            self.first_output = torch.zeros(size, device=self.device).to(self.dtype)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """vLLM would capture the later passes for its K, which may exceed the depth."""
        super().init_cudagraph_manager(cudagraph_mode)
        config = with_vllm_k(self.vllm_config, self.plan.depth)
        if self.plan.depth == 1:
            self.decode_cudagraph_manager = SpeculatorCudaGraphManager(
                config, self.device, CUDAGraphMode.NONE, {1: self.max_num_reqs}
            )
        assert self.decode_cudagraph_manager is not None
        self.decode_cudagraph_manager.vllm_config = config

    def propose(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if trees := self.planner.trees:
            tokens = input_batch.input_ids[:, None]
            trees.compact_rows(tokens, input_batch.query_start_loc)
        if self.passes:
            self._count_passes(self.passes, kwargs.get("num_speculative_tokens"))
        return super().propose(input_batch, *args, **kwargs)

    def _count_passes(self, passes: PassCount, num_drafts: int | None) -> None:
        """With trees, what earlier steps left in the other passes' places is erased."""
        depth, runners_up = self.plan.depth, self.planner.runners_up
        if num_drafts == 0:  # vLLM fills every place with -1.
            passes.latest = depth
        elif runners_up is None:
            passes.latest = min(num_drafts or depth, depth)
        else:
            if passes.chosen < passes.latest:
                runners_up.erase_from(passes.chosen)
                self.draft_tokens[:, passes.chosen :].zero_()
            passes.latest = passes.chosen

    def _run_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        """vLLM finds the graphs by the whole depth, however many passes will run."""
        if self.passes is None:
            super()._run_multi_step_decode(*args, **kwargs)
        elif self.passes.latest > 1:
            with self.passes.timing():
                super()._run_multi_step_decode(*args, **kwargs)

    def _multi_step_decode(
        self,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: BatchExecutionDescriptor,
        num_tokens_across_dp: torch.Tensor | None,
        seq_lens_cpu_upper_bound: torch.Tensor,
        num_speculative_steps: int,
    ) -> None:
        step = num_reqs, skip_attn, batch_desc, num_tokens_across_dp
        count = self.passes.latest if self.passes else num_speculative_steps
        super()._multi_step_decode(*step, seq_lens_cpu_upper_bound, count)

    def _run_fused_multi_step_decode(
        self,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: BatchExecutionDescriptor,
        num_tokens_across_dp: torch.Tensor | None,
        seq_lens_cpu_upper_bound: torch.Tensor,
        num_speculative_steps: int,
    ) -> None:
        step = num_reqs, skip_attn, batch_desc, num_tokens_across_dp
        count = self.passes.latest if self.passes else num_speculative_steps
        if self.passes is None or batch_desc.cg_mode != CUDAGraphMode.FULL:
            super()._run_fused_multi_step_decode(*step, seq_lens_cpu_upper_bound, count)
            return
        assert self.decode_cudagraph_manager is not None
        self._map_kernel_block_tables()
        for depth in range(1, count):
            self.current_draft_step.fill_(depth)
            self.decode_cudagraph_manager.run_fullgraph(batch_desc)

    def _fused_multi_step_decode(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode,
        num_speculative_steps: int,
    ) -> None:
        """Run the later passes, with no work that a CUDA graph could not record."""
        inputs = num_tokens_padded, attn_metadata, slot_mappings, num_tokens_across_dp
        buffers, depths = self.input_buffers, self.depths[1:num_speculative_steps]
        if self.passes and cudagraph_runtime_mode == CUDAGraphMode.FULL:
            depths = [self.current_draft_step]
        for depth in depths:
            if attn_metadata is not None:
                self.block_tables.compute_slot_mappings(
                    self.idx_mapping[:num_reqs],
                    buffers.query_start_loc[: num_reqs + 1],
                    buffers.positions[:num_reqs],
                    num_tokens_padded,
                )
                self._update_draft_decode_metadata(attn_metadata, num_reqs)
            self._pass(depth, num_reqs, *inputs, cudagraph_runtime_mode)

    @abstractmethod
    def _pass(self, depth: torch.Tensor, num_reqs: int, *inputs: Any) -> None:
        """Run one later pass, and make its draft the input of the next."""


class FeatureSpeculator(RunnersUpSpeculator, TargetDependentARSpeculator):
    """Runs its first pass on the target's features, and the others on its output."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ):
        super().__init__(vllm_config, device, req_states)
        self.one_row_each = torch.arange(self.max_num_reqs + 1, device=device).int()
        self.dropped = torch.zeros_like(self.input_buffers.seq_lens)
        self.bounded: BoundedPasses | None = None
        self.wants_drafts = False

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
        if self.planner.trees and self.wants_drafts:
            positions = self.input_buffers.positions[:num_reqs]
            output, fed = self.first_output[:num_reqs], self.hidden_states[:num_reqs]
            self._draw_and_advance(output, fed, positions, positions, self.depths[0])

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
                self.first_output[:num_reqs], self.hidden_states[:num_reqs] = rows, fed
                self.input_buffers.positions[:num_reqs] = positions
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
