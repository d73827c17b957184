"""Cuts the trees that the scheduler has made room for down to the step's budget."""

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.spec_decode.burst.messages import BudgetedOutput
from vllm.v1.worker.gpu.model_runner import BatchReqState
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import (
    AdaptiveVerificationManager,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.allot import AllotInputs, allot
from vllm.v1.worker.gpu.spec_decode.burst.verify.sampler import BurstRejectionSampler


def split_evenly(limits: np.ndarray, total: int) -> np.ndarray:
    """A part that exceeds a request's limit is not passed on to the others."""
    turns = np.cumsum(limits > 0) - 1
    each, spare = divmod(total, turns[-1] + 1)
    return np.minimum(limits, each + (turns < spare)).astype(np.int32)


class Allotment(AdaptiveVerificationManager):
    """Gives one step's rows to the likeliest nodes, whichever request has them.

    It has the two methods that vLLM's `prepare_inputs` calls. As under adaptive
    verification, the host's counts are then upper bounds, and the device's are true.
    """

    def __init__(self, limits: np.ndarray, others: np.ndarray, drafts: np.ndarray):
        self.limits, self.others, self.drafts_per_req = limits, others, drafts

    def bind(self, counts: torch.Tensor, query_start_loc: torch.Tensor) -> None:
        self.counts, self.query_start_loc = counts, query_start_loc

    def compact_batch(
        self,
        num_draft_tokens_per_req: np.ndarray,
        num_scheduled_tokens: np.ndarray,
        cu_num_logits_np: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.others + self.drafts_per_req, cu_num_logits_np

    def reallocate_drafts(
        self, idx_mapping: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, int, None]:
        # Triton compiles a kernel for each alignment of its pointers, so the rows of
        # this table are padded to 16 bytes.
        num_reqs = len(idx_mapping)
        table = np.zeros((3, num_reqs // 4 * 4 + 4), dtype=np.int32)
        table[:2, :num_reqs] = self.limits, self.others
        limits, others, logit_starts = async_tensor_h2d(table, idx_mapping.device)
        inputs = AllotInputs(
            idx_mapping, limits[:num_reqs], others[:num_reqs], self.counts
        )
        total = int(self.drafts_per_req.sum())
        allot(inputs, total, self.query_start_loc, logit_starts)
        return logit_starts[: num_reqs + 1], self.query_start_loc, total, None


def trim_trees(
    step: SchedulerOutput,
    state: BatchReqState,
    max_rows: int,
    verifier: BurstRejectionSampler,
) -> tuple[BatchReqState, Allotment | None]:
    """A step with no budget is vLLM's warm-up, which must reach `max_rows`."""
    if (limits := state.num_draft_tokens_np) is None:
        return state, None
    others = state.num_scheduled_tokens - limits
    rows = step.num_decode_rows if isinstance(step, BudgetedOutput) else max_rows
    total = max(rows - int(np.count_nonzero(others == 1)), 1)
    if total >= limits.sum():
        return state, None
    drafts = split_evenly(limits, total)
    state = state._replace(num_tokens=int((others + drafts).sum()))
    num_logits = len(limits) + int(drafts.sum())
    if np.count_nonzero(limits) > 1 and not verifier.needs_rows_on_host(
        state.idx_mapping_np, num_logits
    ):
        return state, Allotment(limits, others, drafts)
    even = state._replace(
        num_scheduled_tokens=others + drafts, num_draft_tokens_np=drafts
    )
    return even, None
