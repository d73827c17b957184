"""Serves MTP: the base's layers, with drafts drawn for our verifier."""

import torch

from vllm.config import CUDAGraphMode
from vllm.model_executor.drafters.narrow import narrow_layers
from vllm.v1.worker.gpu.spec_decode.burst.lean import logits_of
from vllm.v1.worker.gpu.spec_decode.burst.planning import PlanningSpeculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import (
    MultiModuleMTPSpeculator,
)

PROJECTIONS = {"fc", "eh_proj", "input_proj"}
PROJECTIONS |= {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}


class StepSpeculator(PlanningSpeculator):
    """The head of a drafter that makes one token a pass."""

    def narrow_weights(self, dtype: torch.dtype) -> int:
        # DeepSeek's layers hand some of their weights to fused kernels themselves.
        if self.vllm_config.model_config.hf_text_config.model_type.startswith(
            "deepseek"
        ):
            return 0
        return narrow_layers(self.model, PROJECTIONS, dtype)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        eager = self.speculative_config.enforce_eager
        mode = CUDAGraphMode.NONE if eager else cudagraph_mode
        super().init_cudagraph_manager(mode)  # type: ignore[safe-super]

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
        if self.use_local_argmax_reduction and not self.heads:
            return self.get_draft_top_tokens(hidden_states, spec_step_idx)
        scores = self.compute_draft_logits(hidden_states, spec_step_idx)
        if self.acceptance_estimator is not None:
            self.acceptance_estimator.predict(
                logits_of(scores),
                idx_mapping,
                draft_step,
                self.draft_token_confidence_probs,
                temperature,
            )
        return self.draw(scores, idx_mapping, sample_src_positions, draft_step)


class BurstMTPSpeculator(StepSpeculator, MTPSpeculator):
    """One MTP layer, run K times."""


class BurstMultiModuleMTPSpeculator(StepSpeculator, MultiModuleMTPSpeculator):
    """An MTP layer for each draft."""
