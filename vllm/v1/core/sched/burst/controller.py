"""Feeds the budget with what each step measured, and asks it for the next step."""

import time

import numpy as np

from vllm.config.burst.plan import EnginePlan
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.burst.budget import Budget, Load
from vllm.v1.core.sched.burst.costs import Timing
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.spec_decode.burst.messages import ReportedOutput
from vllm.v1.spec_decode.burst.step_sizes import StepSizes

# The budget is updated this seldom, since at low load the host has little time.
STEPS_PER_UPDATE = 4


def load_of(step: SchedulerOutput, num_reqs: int) -> Load:
    contexts = step.scheduled_cached_reqs.num_computed_tokens
    return Load(num_reqs, sum(contexts) / max(len(contexts), 1))


def _split_step(step: SchedulerOutput) -> tuple[int, int]:
    """Count the requests that decode, and the rows of those that prefill."""
    drafts = step.scheduled_spec_decode_tokens
    if len(drafts) == len(step.num_scheduled_tokens):
        return len(drafts), 0
    prefills = [
        rows
        for req_id, rows in step.num_scheduled_tokens.items()
        if rows > 1 and req_id not in drafts
    ]
    return len(step.num_scheduled_tokens) - len(prefills), sum(prefills)


class BudgetController:
    """It schedules chains until the runner reports that the target takes trees."""

    budget_type = Budget

    def __init__(self, plan: EnginePlan, runs_on_every_rank: bool):
        self.plan, self.runs_on_every_rank = plan, runs_on_every_rank
        self.budget = self.budget_type(StepSizes.of(plan, has_trees=False))
        self.last_output_time: float | None = None
        self.launches_prefill = False
        self._start_interval()

    def _start_interval(self) -> None:
        self.num_steps = 0
        self.verified: list[int] = []
        self.accepted: list[int] = []
        self.histogram: np.ndarray | None = None
        self.timings: list[tuple[Load, Timing]] = []
        # Until the next update, a question gets the same answer again.
        self.widths: dict[int, int] = {}
        self.rows: dict[tuple[int, int], int] = {}

    def num_drafts(self, step: SchedulerOutput) -> int:
        """Give the drafts that this step makes for each request's next."""
        # This is asked of every step, as it is launched.
        self.launches_prefill = bool(step.scheduled_new_reqs)
        num_reqs = len(step.num_scheduled_tokens)
        if num_reqs not in self.widths:
            self.widths[num_reqs] = self.budget.width(load_of(step, num_reqs))
        return self.widths[num_reqs]

    def num_decode_rows(self, step: SchedulerOutput) -> int:
        """Give the rows that this step's trees share."""
        key = num_reqs, prefill_rows = _split_step(step)
        if key not in self.rows:
            self.rows[key] = self.budget.rows(load_of(step, num_reqs), prefill_rows)
        return self.rows[key]

    def observe_request(self, num_verified: int, num_accepted: int) -> None:
        self.verified.append(num_verified)
        self.accepted.append(num_accepted)

    def observe_step(self, step: SchedulerOutput, output: ReportedOutput) -> None:
        report = output.report
        if report.has_trees != self.budget.sizes.has_trees:
            self.budget = self.budget_type(StepSizes.of(self.plan, report.has_trees))
            self._start_interval()
        if report.prob_histogram is not None:
            self.histogram = report.prob_histogram
        before, self.last_output_time = self.last_output_time, time.perf_counter()
        num_reqs, prefill_rows = _split_step(step)
        # After an idle gap no request decodes, so that interval is left out.
        if before and num_reqs:
            rows = num_reqs + sum(output.num_verified_tokens_per_req or ())
            seconds = self.last_output_time - before
            timing = Timing(
                num_reqs, rows, prefill_rows, seconds, self.launches_prefill
            )
            self.timings.append((load_of(step, num_reqs), timing))
        self.num_steps += 1
        if self.num_steps == STEPS_PER_UPDATE:
            self._update()

    def _update(self) -> None:
        if self.runs_on_every_rank:
            # Ranks that chose different sizes would hang in the target's all-reduce.
            # The clock is the one input that differs, so all take the first rank's.
            self.timings = get_tp_group().broadcast_object(self.timings)
        for timing in self.timings:
            self.budget.observe_time(*timing)
        counts = np.array(self.verified), np.array(self.accepted)
        self.budget.observe(*counts, self.histogram, self.num_steps)
        self._start_interval()
