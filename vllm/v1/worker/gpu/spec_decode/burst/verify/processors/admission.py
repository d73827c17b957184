"""Notes what a new request asks for, as vLLM's sampler admits it."""

from collections.abc import Sequence

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import Penalties


class CustomProcessors(LogitsProcessor):
    """Runs the user's processors, and notes in `is_used` which requests they take."""

    def __init__(self, processors: Sequence[LogitsProcessor], is_used: np.ndarray):
        self.processors, self.is_used = processors, is_used

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        # Each must see the request, whatever those before it have answered.
        answers = [
            each.add_request(req_idx, sampling_params) for each in self.processors
        ]
        self.is_used[req_idx] = any(answers)
        return any(answers)

    def apply_staged_writes(self) -> None:
        for processor in self.processors:
            processor.apply_staged_writes()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        for processor in self.processors:
            logits = processor.apply(logits, ctx)
        return logits


class PenaltySettings(LogitsProcessor):
    """Keeps each request's penalties on the device, and changes no logit.

    vLLM's own copy is in host memory and moves between steps, so no graph can read it.
    """

    def __init__(self, state: PenaltiesState):
        self.on_host = np.array([[1, 0, 0]] * len(state.use_penalty), np.float32)
        settings = torch.tensor(self.on_host, device=state.device)
        self.penalties = Penalties(
            settings, state.prompt_bin_mask, state.output_bin_counts
        )
        self.has_changed = False

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        before = self.on_host[req_idx].tolist()
        self.on_host[req_idx] = (
            sampling_params.repetition_penalty,
            sampling_params.frequency_penalty,
            sampling_params.presence_penalty,
        )
        self.has_changed |= self.on_host[req_idx].tolist() != before
        return False

    def apply_staged_writes(self) -> None:
        if self.has_changed:
            self.has_changed = False
            async_tensor_h2d(self.on_host.copy(), out=self.penalties.settings)

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        return logits
