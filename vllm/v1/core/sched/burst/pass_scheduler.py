"""The scheduler of an engine whose drafter makes one token a pass."""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.v1.core.sched.burst.budget import Load
from vllm.v1.core.sched.burst.controller import BudgetController, load_of
from vllm.v1.core.sched.burst.passes import PassBudget, PassResults
from vllm.v1.core.sched.burst.scheduler import BurstScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.spec_decode.burst.messages import BudgetedOutput, ReportedOutput


def count_gains(output: ReportedOutput, num_passes: int) -> list[int]:
    """Count the accepted drafts of each pass, less those on the lookup's branch."""
    report, gains = output.report, [0] * num_passes
    assert report.lookup_masks is not None
    masks = report.lookup_masks[report.slots].tolist()
    for mask, tokens in zip(masks, output.sampled_token_ids or (), strict=True):
        # The branch starts at the root, so it has every draft up to its last bit.
        looked_up = ((mask & ((1 << len(tokens)) - 1)) >> 1).bit_length()
        for index in range(looked_up, min(len(tokens) - 1, num_passes)):
            gains[index] += 1
    return gains


class PassController(BudgetController):
    """A chain has a pass for each draft, so only trees need a count of their own."""

    budget: PassBudget
    budget_type = PassBudget

    def _start_interval(self) -> None:
        super()._start_interval()
        self.results: list[tuple[Load, PassResults]] = []
        self.passes: dict[int, int] = {}

    def num_passes(self, step: SchedulerOutput) -> int:
        """Give the passes that grow the next step's trees."""
        num_reqs = len(step.scheduled_spec_decode_tokens)
        if num_reqs not in self.passes:
            self.passes[num_reqs] = self.budget.passes(load_of(step, num_reqs))
        return self.passes[num_reqs]

    def observe_step(self, step: SchedulerOutput, output: ReportedOutput) -> None:
        num_reqs, passes = len(step.scheduled_spec_decode_tokens), output.report.passes
        if passes and num_reqs and self.last_output_time:
            load = load_of(step, num_reqs)
            gains = count_gains(output, passes.num_passes)
            self.results.append((load, PassResults(num_reqs, gains, passes.seconds)))
            # The step's interval is timed as if it began after its later passes.
            seconds = self.budget.pass_costs(load).pass_seconds
            self.last_output_time += (passes.num_passes - 1) * seconds
        super().observe_step(step, output)

    def _update(self) -> None:
        if self.runs_on_every_rank:  # The passes have collectives, and measured times.
            self.results = get_tp_group().broadcast_object(self.results)
        for load, results in self.results:
            self.budget.pass_costs(load).observe_passes(results)
        super()._update()


class PassScheduler(BurstScheduler):
    budget_controller: PassController | None

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if plain := self.budget_controller:
            plan, runs_on_every_rank = plain.plan, plain.runs_on_every_rank
            self.budget_controller = PassController(plan, runs_on_every_rank)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = super().schedule(throttle_prefills)
        if self.budget_controller and isinstance(step, BudgetedOutput):
            step.num_passes = self.budget_controller.num_passes(step)
        return step
