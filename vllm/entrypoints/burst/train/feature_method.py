"""A speculative method under which a target gives hidden states, and nothing else.

vLLM's `extract_hidden_states` also caches them, which on a hybrid takes several times
the memory of the target's own cache. It also verifies a dummy draft in every step.
"""

from typing import Any

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.extract_hidden_states_config import (
    ExtractHiddenStatesSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator


class IdleSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device):
        shape = vllm_config.scheduler_config.max_num_seqs, 1
        self.unused_drafts = torch.zeros(shape, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        return self.unused_drafts[: input_batch.num_reqs]


class FeatureConfig(ExtractHiddenStatesSpeculatorConfig):
    speculator_class = f"{__name__}.{IdleSpeculator.__name__}"
