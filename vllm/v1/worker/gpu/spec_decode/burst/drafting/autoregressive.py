"""Drafts one token a pass: vLLM's layers and CUDA graphs, in a loop of ours."""

from abc import abstractmethod
from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.burst.plan import with_vllm_k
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
from vllm.v1.worker.gpu.spec_decode.burst.drafting.pass_count import PassCount
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import BurstSpeculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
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
        if beams := self.planner.beams:
            scores = self.compute_draft_logits(hidden_states, spec_step_idx)
            return beams.extend(scores, idx_mapping, draft_step)
        if self.use_local_argmax_reduction and not self.head.shortlist:
            return self.get_draft_top_tokens(hidden_states, spec_step_idx)
        scores = self.compute_draft_logits(hidden_states, spec_step_idx)
        self._maybe_predict_acceptance(logits_of(scores), idx_mapping, draft_step)
        return self.draw(scores, idx_mapping, sample_src_positions, draft_step)


class ChainSpeculator(TokenByTokenSpeculator, AutoRegressiveSpeculator):
    """Runs one draft up to K times along one chain.

    The first pass has the target's rows, and each later pass a row for each request.
    Under the auto budget, a CUDA graph holds one later pass, and is replayed for each.
    """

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
        depth = self.plan.depth
        if num_drafts == 0:  # vLLM fills every place with -1.
            passes.latest = depth
        elif self.planner.trees is None:
            passes.latest = min(num_drafts or depth, depth)
        else:
            if passes.chosen < passes.latest:
                self.draft_tokens[:, passes.chosen :].zero_()
            passes.latest = passes.chosen

    def _run_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        if self.passes is None:
            self._run_later_passes(*args, **kwargs)
        elif self.passes.latest > 1:
            with self.passes.timing():
                self._run_later_passes(*args, **kwargs)

    def _run_later_passes(self, *args: Any, **kwargs: Any) -> None:
        """vLLM finds the graphs by the whole depth, however many passes will run."""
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
