"""Gives the scheduler a budget, and reads what each step reports."""

import time
from functools import wraps
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from vllm.plugins.burst import grammars
from vllm.plugins.burst.defaults import our_options
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.gpu.spec_decode.burst.budget import Budget, Load, Menu
from vllm.v1.worker.gpu.spec_decode.burst.ledger import Report

# On a `SchedulerOutput`: the rows of all requests that decode.
ROWS = "burst_rows"
# A choice stands for this long, since at low load the host has little time to spare.
STEPS_A_CHOICE = 4


class Outcome(NamedTuple):
    """Of each request that had drafts in a step, and still wants its tokens."""

    verified: list[int]
    accepted: list[int]
    credits: list[int]  # the ledger's bits, for the drafts that were accepted

    @classmethod
    def of(cls, scheduler: Any, step: SchedulerOutput, output: Any) -> "Outcome":
        drafts, live = step.scheduled_spec_decode_tokens, scheduler.requests
        report, outcome = output.report, cls([], [], [])
        if report.credits is not None:
            credits = report.credits[report.slots].tolist()
            for index, name in enumerate(output.req_ids):
                tokens = len(output.sampled_token_ids[index])
                if tokens and name in drafts and name in live:
                    outcome.verified.append(output.num_verified_tokens_per_req[index])
                    outcome.accepted.append(tokens - 1)
                    outcome.credits.append(credits[index] & ((1 << tokens) - 1))
        return outcome


def _load(step: SchedulerOutput, requests: int) -> Load:
    contexts = step.scheduled_cached_reqs.num_computed_tokens
    return Load(requests, sum(contexts) / max(len(contexts), 1))


def _decoding(step: SchedulerOutput) -> tuple[int, int]:
    """The requests that decode, and the rows of the others."""
    drafts = step.scheduled_spec_decode_tokens
    prefills = [
        rows
        for name, rows in step.num_scheduled_tokens.items()
        if rows > 1 and name not in drafts
    ]
    return len(step.num_scheduled_tokens) - len(prefills), sum(prefills)


class Planner:
    """Chains are assumed until a step reports that the target takes trees."""

    def __init__(self, scheduler: Any):
        self.config = scheduler.vllm_config
        self.budget = Budget(Menu.of(self.config, has_trees=False))
        self.clock: float | None = (
            None  # At the last output, if the engine stayed busy.
        )

        self.recent: list[tuple[Outcome, Report]] = []
        self.chosen: dict[tuple[int, int | None], int] = {}

    def plan(self, step: SchedulerOutput) -> None:
        """This step's rows, and the drafts that it makes for the next."""
        if not (requests := len(step.num_scheduled_tokens)):
            return
        step.num_spec_tokens_to_schedule = self._choose(step, requests, None)
        if self.budget.menu.has_trees and step.scheduled_spec_decode_tokens:
            setattr(step, ROWS, self._choose(step, *_decoding(step)))

    def _choose(self, step: SchedulerOutput, requests: int, prefill: int | None) -> int:
        if (requests, prefill) not in self.chosen:
            budget, load = self.budget, _load(step, requests)
            choice = (
                budget.width(load) if prefill is None else budget.rows(load, prefill)
            )
            self.chosen[requests, prefill] = choice
        return self.chosen[requests, prefill]

    def _update_budget(self) -> None:
        outcomes, reports = zip(*self.recent, strict=True)
        verified, accepted, _ = (
            np.array([*chain(*part)]) for part in zip(*outcomes, strict=True)
        )
        tallies = [report.tally for report in reports if report.tally is not None]
        self.budget.observe(
            verified, accepted, tallies[-1] if tallies else None, len(reports)
        )
        self.recent, self.chosen = [], {}

    def learn(self, step: SchedulerOutput, output: Any, outcome: Outcome) -> None:
        report: Report = output.report
        if report.has_trees != self.budget.menu.has_trees:
            self.budget, self.chosen = (
                Budget(Menu.of(self.config, report.has_trees)),
                {},
            )
        self.recent.append((outcome, report))
        if len(self.recent) == STEPS_A_CHOICE:
            self._update_budget()
        before, self.clock = self.clock, time.perf_counter()
        requests, prefill_rows = _decoding(step)
        verified = output.num_verified_tokens_per_req
        if before and not prefill_rows and not step.scheduled_new_reqs:
            rows = requests + sum(verified or ())
            self.budget.observe_time(_load(step, requests), rows, self.clock - before)
        # The rest of what was scheduled was only room.
        output.num_drafted_tokens_per_req = verified


def attach(scheduler: Any, is_auto: bool) -> None:
    planner = scheduler.planner = Planner(scheduler) if is_auto else None
    advance, update = scheduler._update_after_schedule, scheduler.update_from_output
    times_sent: tuple[int, ...] = ()

    @wraps(advance)
    def plan_and_advance(step: SchedulerOutput) -> None:
        if planner:
            planner.plan(step)
        advance(step)

    @wraps(update)
    def read_and_update(step: SchedulerOutput, output: Any) -> Any:
        nonlocal times_sent
        if getattr(output, "report", None) is None:
            return update(step, output)
        outcome = Outcome.of(scheduler, step, output)
        if planner:
            planner.learn(step, output, outcome)
        if watch := getattr(scheduler, "collapse_watch", None):
            watch.discount(sum(bits & 3 > 0 for bits in outcome.credits))
        results = update(step, output)
        for result in results.values():
            stats = (
                result.scheduler_stats and result.scheduler_stats.spec_decoding_stats
            )
            if stats:
                looked_up = sum((n >> 1).bit_count() for n in outcome.credits)
                pairs = zip_longest(output.report.times, times_sent, fillvalue=0)
                # See metrics.py.
                stats.num_draft_tokens_per_pos += [
                    looked_up,
                    *(a - b for a, b in pairs),
                ]
                times_sent = output.report.times
        return results

    scheduler._update_after_schedule = plan_and_advance
    scheduler.update_from_output = read_and_update


def install() -> None:
    build = Scheduler.__init__

    @wraps(build)
    def build_and_attach(scheduler: Any, *args: Any, **named: Any) -> None:
        build(scheduler, *args, **named)
        if options := our_options(scheduler.vllm_config):
            attach(scheduler, options.verify_budget == "auto")
            if options.verify_budget == "auto" and options.draft_depth:
                grammars.limit_in_scheduler(scheduler, options.draft_depth)

    if not hasattr(build, "__wrapped__"):  # Plugins may be loaded more than once.
        Scheduler.__init__ = build_and_attach  # type: ignore[assignment, method-assign]
