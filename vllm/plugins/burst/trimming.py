"""Cuts the trees that the scheduler has made room for down to the step's budget."""

from functools import wraps
from typing import Any

import numpy as np
import torch

from vllm.plugins.burst.scheduler import ROWS
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import BatchReqState
from vllm.v1.worker.gpu.spec_decode.burst.budget import Menu
from vllm.v1.worker.gpu.spec_decode.burst.tree.allotment import Claims, allot


def even_shares(limits: np.ndarray, total: int) -> np.ndarray:
    """What a request cannot use goes unused."""
    turns = np.cumsum(limits > 0) - 1
    share, spare = divmod(total, turns[-1] + 1)
    return np.minimum(limits, share + (turns < spare)).astype(np.int32)


class Allotment:
    """Stands in for the base's adaptive verification while one batch is laid out.

    The host's counts are then upper bounds, and the device's are the true ones.
    """

    def __init__(self, runner: Any, state: BatchReqState, shares: np.ndarray):
        assert state.num_draft_tokens_np is not None
        self.runner, self.limits, self.shares = (
            runner,
            state.num_draft_tokens_np,
            shares,
        )
        self.others = state.num_scheduled_tokens - self.limits

    def compact_batch(
        self, drafts: np.ndarray, rows: np.ndarray, logit_starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.others + self.shares, logit_starts

    def reallocate_drafts(
        self, slots: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, int, None]:
        # One copy, whose rows are aligned alike for every batch.
        table = np.zeros((3, len(slots) // 4 * 4 + 4), dtype=np.int32)
        table[:2, : len(slots)] = self.limits, self.others
        *sizes, logit_starts = async_tensor_h2d(table, slots.device)
        limits, others = (row[: len(slots)] for row in sizes)
        claims = Claims(slots, limits, others, self.runner.speculator.trees.counts)
        starts, total = (
            self.runner.input_buffers.query_start_loc,
            int(self.shares.sum()),
        )
        allot(claims, total, starts, logit_starts)
        return logit_starts[: len(slots) + 1], starts, total, None


def attach(runner: Any, menu: Menu) -> None:
    gather, prepare = runner.gather_batch_req_state, runner.prepare_inputs
    pending: list[Allotment] = []

    @wraps(gather)
    def gather_and_trim(step: SchedulerOutput, dummy_run: bool) -> Any:
        state, uniform_width = gather(step, dummy_run)
        if state is None or (limits := state.num_draft_tokens_np) is None:
            return state, uniform_width
        others = state.num_scheduled_tokens - limits
        # The base's warm-up has no budget, and should reach the largest.
        rows = getattr(step, ROWS, menu.most_rows(runner.max_num_reqs))
        total = max(rows - int(np.count_nonzero(others == 1)), 1)
        if total >= limits.sum():
            return state, uniform_width
        shares = even_shares(limits, total)
        state = state._replace(num_tokens=int((others + shares).sum()))
        if np.count_nonzero(limits) > 1 and runner.rejection_sampler.paths_suffice(
            state.idx_mapping_np, step.has_structured_output_requests
        ):
            pending.append(Allotment(runner, state, shares))
            return state, None
        even = {"num_scheduled_tokens": others + shares, "num_draft_tokens_np": shares}
        return state._replace(**even), None

    @wraps(prepare)
    def prepare_inputs(*args: Any) -> Any:
        runner.adaptive_verification = pending.pop() if pending else None
        try:
            return prepare(*args)
        finally:
            runner.adaptive_verification = None

    runner.gather_batch_req_state, runner.prepare_inputs = (
        gather_and_trim,
        prepare_inputs,
    )
