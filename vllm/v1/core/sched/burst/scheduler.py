"""The scheduler's part of a step: it sets the budget, and reads the runner's report."""

from typing import Any
from weakref import WeakSet

from vllm.config.burst.plan import get_plan, with_vllm_k
from vllm.v1.core.sched.burst.collapse import CollapseWatch
from vllm.v1.core.sched.burst.controller import BudgetController
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.burst.messages import (
    CUSTOM_PROCESSOR,
    GRAMMAR,
    BudgetedOutput,
    BurstSpecDecodingStats,
    ReportedOutput,
    StepTimes,
    extend,
)
from vllm.v1.spec_decode.metrics import SpecDecodingStats


class BurstScheduler(Scheduler):
    """The plugin puts this in front of `AsyncScheduler`, or of a user's subclass."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        spec = self.vllm_config.speculative_config
        assert spec is not None
        self.engine_plan = plan = get_plan(spec)
        self.collapse_watch = CollapseWatch(spec)
        self.unsent_times = StepTimes()
        self.counted_chains = WeakSet[Request]()
        self.budget_controller: BudgetController | None = None
        if plan.has_auto_budget:
            backend = self.parallel_config.distributed_executor_backend
            runs_on_every_rank = backend == "external_launcher"
            self.budget_controller = BudgetController(plan, runs_on_every_rank)
            # vLLM fills a mask over the vocabulary for each of K drafts, so a request
            # with a grammar gets no more than the draft's depth.
            grammars = self.structured_output_manager
            grammars.vllm_config = with_vllm_k(grammars.vllm_config, plan.depth)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        controller, depth = self.budget_controller, self.engine_plan.depth
        # The manager has no backend until the first request with a grammar.
        if controller and self.structured_output_manager.backends:
            for request in self.running:
                if request.use_structured_output:
                    request.spec_token_ids = request.spec_token_ids[:depth]
        step = super().schedule(throttle_prefills)
        has_trees = controller and controller.budget.sizes.has_trees
        if controller and has_trees and step.scheduled_spec_decode_tokens:
            rows = controller.num_decode_rows(step)
            return extend(step, BudgetedOutput, num_decode_rows=rows)
        return step

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """`AsyncScheduler` makes room here for the drafts that this step will make."""
        if self.budget_controller and scheduler_output.num_scheduled_tokens:
            num_drafts = self.budget_controller.num_drafts(scheduler_output)
            scheduler_output.num_spec_tokens_to_schedule = num_drafts
        super()._update_after_schedule(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        if not isinstance(output, ReportedOutput):  # The step ran no request.
            return super().update_from_output(step, output)
        masks = self._accepted_lookup_masks(step, output)
        self.collapse_watch.discount(sum(mask & 0b11 > 0 for mask in masks))
        if self.budget_controller:
            # Scheduled drafts are only room, so those that were verified are counted.
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req
        chain_causes = self._new_chain_causes(step, output)
        results = super().update_from_output(step, output)
        if self.budget_controller:
            self.budget_controller.observe_step(step, output)
        if output.report.times:
            self.unsent_times.add(output.report.times)
        for result in results.values():
            stats = getattr(result.scheduler_stats, "spec_decoding_stats", None)
            if isinstance(stats, BurstSpecDecodingStats):
                stats.num_lookup_tokens = sum((m >> 1).bit_count() for m in masks)
                stats.chain_causes = chain_causes
                if self.engine_plan.options.time_steps:
                    stats.times, self.unsent_times = self.unsent_times, StepTimes()
        return results

    def make_spec_decoding_stats(
        self,
        spec_decoding_stats: SpecDecodingStats | None,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_verified_tokens: int,
    ) -> SpecDecodingStats | None:
        """vLLM calls this for each request that had drafts, with statistics off too."""
        self.collapse_watch.observe(num_verified_tokens, num_accepted_tokens)
        if self.budget_controller:
            controller = self.budget_controller
            controller.observe_request(num_verified_tokens, num_accepted_tokens)
        if spec_decoding_stats is None and self.collect_stats:
            max_drafts = self.engine_plan.max_drafts
            spec_decoding_stats = BurstSpecDecodingStats.new(max_drafts)
        return super().make_spec_decoding_stats(
            spec_decoding_stats,
            num_draft_tokens,
            num_accepted_tokens,
            num_verified_tokens,
        )

    def _new_chain_causes(
        self, step: SchedulerOutput, output: ReportedOutput
    ) -> list[str]:
        """Give the cause for each request whose first chain this step verified."""
        custom, causes = output.report.has_custom_processor, list[str]()
        may_have_chains = custom is not None or step.has_structured_output_requests
        if not (output.report.has_trees and may_have_chains):
            return causes
        for index, req_id in enumerate(output.req_ids):
            request = self.requests.get(req_id)
            has_drafts = req_id in step.scheduled_spec_decode_tokens
            if request is None or not has_drafts or request in self.counted_chains:
                continue
            is_custom = custom is not None and custom[index]
            if is_custom or request.use_structured_output:
                self.counted_chains.add(request)
                causes.append(CUSTOM_PROCESSOR if is_custom else GRAMMAR)
        return causes

    def _accepted_lookup_masks(
        self, step: SchedulerOutput, output: ReportedOutput
    ) -> list[int]:
        """Cut the lookup mask of each request that had drafts to what was accepted."""
        report, drafts = output.report, step.scheduled_spec_decode_tokens
        if report.lookup_masks is None or output.sampled_token_ids is None:
            return []
        masks = report.lookup_masks[report.slots].tolist()
        rows = zip(output.req_ids, masks, output.sampled_token_ids, strict=True)
        return [
            mask & ((1 << len(tokens)) - 1)
            for req_id, mask, tokens in rows
            if req_id in drafts and req_id in self.requests
        ]
