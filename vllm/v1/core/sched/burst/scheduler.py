"""The scheduler's part of a step: it sets the budget, and reads the runner's report."""

from itertools import compress
from typing import Any
from weakref import WeakSet

from vllm.config.burst.plan import get_plan
from vllm.v1.core.sched.burst.collapse import CollapseWatch
from vllm.v1.core.sched.burst.controller import BudgetController
from vllm.v1.core.sched.burst.grammars import NodeMasks
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.burst.messages import (
    SKIP_SHIFT,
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
        self.node_masks: NodeMasks | None = None
        if plan.has_auto_budget or not plan.causes.get("token_trees"):
            vocab_size = self.vllm_config.model_config.get_vocab_size()
            self.node_masks = NodeMasks(self.structured_output_manager, vocab_size)
        # Unless its grammar's masks are kept, each node that is scheduled for a request
        # costs the host one. It then gets only an even share of the last step's rows.
        self.max_grammar_drafts = plan.depth

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        controller, limit = self.budget_controller, self.max_grammar_drafts
        # The manager has no backend until the first request with a grammar.
        if controller and self.node_masks and self.structured_output_manager.backends:
            keeps_masks = self.node_masks.guides.keeps_masks
            for request in self.running:
                if request.use_structured_output and not keeps_masks(request):
                    request.spec_token_ids = request.spec_token_ids[:limit]
        step = super().schedule(throttle_prefills)
        has_trees = controller and controller.budget.sizes.has_trees
        if controller and has_trees and step.scheduled_spec_decode_tokens:
            rows = controller.num_decode_rows(step)
            share = (rows - 1) // len(step.scheduled_spec_decode_tokens)
            self.max_grammar_drafts = max(share, self.engine_plan.depth)
            return extend(step, BudgetedOutput, num_decode_rows=rows)
        return step

    def get_grammar_bitmask(
        self, scheduler_output: SchedulerOutput
    ) -> GrammarOutput | None:
        step = scheduler_output
        if not (self.node_masks and step.has_structured_output_requests):
            return super().get_grammar_bitmask(step)
        trees = [
            (request, step.scheduled_spec_decode_tokens.get(request.request_id, []))
            for request in map(self.requests.get, step.num_scheduled_tokens)
            if request
            and request.use_structured_output
            and not request.is_prefill_chunk
        ]
        return self.node_masks.fill(trees) if trees else None

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """vLLM cuts a chain where its grammar refuses it. A tree must stay whole."""
        chains = DraftTokenIds([], [])
        pairs = zip(
            draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True
        )
        for req_id, drafts in pairs:
            request = self.requests.get(req_id)
            if max(drafts, default=0) >> SKIP_SHIFT <= 0:
                chains.req_ids.append(req_id)
                chains.draft_token_ids.append(drafts)
            elif request and not request.is_finished():
                request.spec_token_ids = [] if request.is_prefill_chunk else drafts
        super().update_draft_token_ids(chains)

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
        if self.budget_controller or output.report.has_trees:
            output.num_drafted_tokens_per_req = self._offered_depths(output)
        num_chains = self._count_new_chains(step, output)
        results = super().update_from_output(step, output)
        if self.budget_controller:
            self.budget_controller.observe_step(step, output)
        if output.report.times:
            self.unsent_times.add(output.report.times)
        for result in results.values():
            stats = getattr(result.scheduler_stats, "spec_decoding_stats", None)
            if isinstance(stats, BurstSpecDecodingStats):
                stats.num_lookup_tokens = sum((m >> 1).bit_count() for m in masks)
                stats.num_chain_requests = num_chains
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
        if isinstance(spec_decoding_stats, BurstSpecDecodingStats):
            spec_decoding_stats.num_verified_nodes += num_verified_tokens
        return super().make_spec_decoding_stats(
            spec_decoding_stats,
            num_draft_tokens,
            num_accepted_tokens,
            min(num_verified_tokens, num_draft_tokens),
        )

    def _offered_depths(self, output: ReportedOutput) -> list[int] | None:
        """Count each request's drafts, so that acceptance rates compare with stock's.

        Scheduled drafts are only room, so a chain counts as far as it was verified. A
        tree counts as a chain of K would, or as its accepted path if that is longer.
        """
        verified, replies = output.num_verified_tokens_per_req, output.sampled_token_ids
        if not (output.report.has_trees and verified and replies):
            return verified
        return [
            max(min(num_nodes, self.engine_plan.depth), len(tokens) - 1)
            for num_nodes, tokens in zip(verified, replies, strict=True)
        ]

    def _count_new_chains(self, step: SchedulerOutput, output: ReportedOutput) -> int:
        """Count the requests with a custom processor whose first drafts these were."""
        if (custom := output.report.has_custom_processor) is None:
            return 0
        req_ids = set(compress(output.req_ids, custom)) & self.requests.keys()
        req_ids &= step.scheduled_spec_decode_tokens.keys()
        requests = [self.requests[req_id] for req_id in req_ids]
        count = sum(request not in self.counted_chains for request in requests)
        self.counted_chains.update(requests)
        return count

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
