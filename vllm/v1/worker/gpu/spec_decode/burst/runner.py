"""The model runner's part of a step, in the order in which vLLM calls it."""

from importlib.metadata import version
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.config.burst.methods import BurstConfig
from vllm.config.burst.plan import get_plan
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.burst import use_small_batch_kernels
from vllm.sequence import IntermediateTensors
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.spec_decode.burst.messages import (
    BudgetedOutput,
    ReportedOutput,
    StepReport,
    extend,
)
from vllm.v1.spec_decode.burst.step_sizes import StepSizes
from vllm.v1.worker.gpu.async_utils import AsyncKVChecksumOutput, AsyncOutput
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.burst import graphs
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import (
    PlanningSpeculator,
    VerifiedStep,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.trim import Allotment, trim_trees
from vllm.v1.worker.gpu.spec_decode.burst.step_timer import StepTimer
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeInputs, TreeLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.spec_decode.burst.tree.support import (
    build_draft_layers,
    build_tree_layers,
    why_no_trees,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.grammars import (
    NodeMaskWorker,
    TreeDraftsHandler,
)

logger = init_logger(__name__)


class BurstModelRunner(GPUModelRunner):
    """The plugin puts this in front of vLLM's runner, or of a user's subclass."""

    speculator: PlanningSpeculator | None  # Only the last pipeline stage has one.

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any):
        super().__init__(vllm_config, *args, **kwargs)
        assert self.speculative_config is not None
        self.spec = self.speculative_config
        self.plan = get_plan(self.spec)
        self.trees: TokenTrees | None = None
        self.tree_layers: list[TreeLayers] = []
        self.draft_layers: list[TreeLayers] = []
        self.step_sizes: StepSizes | None = None  # Only the auto budget has them.
        self.timer = StepTimer(self.device) if self.plan.options.time_steps else None
        # These two last for one step.
        self.allotment: Allotment | None = None
        self.report = StepReport(has_trees=False)

    # Start-up.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        use_small_batch_kernels(self.model, self.model_config, self.plan.options)

    def _init_runtime_state(
        self, *, eplb_models_added: bool, load_dummy_weights: bool
    ) -> None:
        """vLLM builds its samplers here, once the target and the draft are loaded."""
        plan, spec, speculator = self.plan, self.spec, self.speculator
        why_chains = plan.causes.get("token_trees")
        if speculator and not why_chains:
            drafting = speculator.target_sized_layers
            why_chains = why_no_trees(
                self.vllm_config, self.model, drafting, self.device
            )
        if plan.has_auto_budget and speculator:
            self.step_sizes = StepSizes.of(plan, has_trees=not why_chains)
        if speculator and not why_chains:
            self._build_trees(speculator)
        elif why_chains and plan.has_auto_budget:
            self._size_for_chains()
        super()._init_runtime_state(
            eplb_models_added=eplb_models_added, load_dummy_weights=load_dummy_weights
        )
        if speculator is None or self.sampler is None:
            return
        speculator.start_planning(self.num_speculative_steps, self.trees)
        self.rejection_sampler = self.verifier = speculator.build_verifier(
            self.sampler, spec, self.device, self.trees, self.timer
        )
        self.structured_outputs_worker = self.mask_worker = NodeMaskWorker(
            self.vocab_size, mask_stride=self.decode_query_len
        )
        if self.trees:
            self.draft_tokens_handler = TreeDraftsHandler(self.trees.trees.parents)
        if get_tp_group().is_first_rank:
            self._log_plan(speculator, why_chains)

    def _build_trees(self, speculator: PlanningSpeculator) -> None:
        plan, num_reqs = self.plan, self.max_num_reqs
        self.trees = TokenTrees(num_reqs, plan.max_drafts, self.device)
        max_rows = min(num_reqs * (plan.max_drafts + 1), self.max_num_tokens)
        if self.step_sizes:  # A step that is cut keeps each root, and one draft.
            budget = max(self.step_sizes.max_rows(num_reqs), num_reqs + 1)
            max_rows = min(max_rows, budget)
        inputs = TreeInputs(self.trees.trees, self.input_buffers, max_rows)
        self.tree_layers = build_tree_layers(self.vllm_config, self.model, inputs)
        if buffers := speculator.first_pass_buffers:
            inputs = inputs._replace(buffers=buffers)
        self.draft_layers = build_draft_layers(speculator.target_sized_layers, inputs)
        speculator.tree_layers = self.draft_layers

    def _size_for_chains(self) -> None:
        """The warm-up and the graphs of trees would take memory from the KV cache."""
        depth, compilation = self.plan.depth, self.compilation_config
        self.plan.set_vllm_k(self.spec, depth)
        self.num_speculative_steps = depth
        for layer in compilation.static_forward_context.values():
            if hasattr(layer, "num_spec"):  # A recurrent layer sizes its state by it.
                layer.num_spec = depth
        drafts = self.req_states.draft_tokens
        self.req_states.draft_tokens = drafts[:, :depth].contiguous()
        if self.plan.has_larger_graphs:
            rows = compilation.max_prefill_cudagraph_capture_tokens
            compilation.max_decode_cudagraph_capture_tokens = rows

    def _log_plan(self, speculator: PlanningSpeculator, why_chains: str | None) -> None:
        spec = self.spec
        method = spec.speculator_config
        assert isinstance(method, BurstConfig)
        lines = [
            f"vllm-burst {version('vllm-burst')} is active: {method.label} drafter "
            f"({self.plan.depth} {spec.draft_sample_method} drafts a step), "
            f"{spec.rejection_sample_method} verifier, "
            f"{'Triton kernels' if self.device.type == 'cuda' else 'PyTorch path'}. "
            "Set VLLM_BURST=0 for stock.",
            *speculator.describe(),
            *map(str, self.plan.describe(self.num_speculative_steps, why_chains)),
        ]
        logger.info("%s", "\n  ".join(lines))

    def initialize_kv_cache(
        self,
        kv_cache_config: KVCacheConfig,
        is_profiling: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().initialize_kv_cache(kv_cache_config, is_profiling, *args, **kwargs)
        # The profile's cache is thrown away, and no request runs on it.
        for layers in () if is_profiling else self.tree_layers:
            layers.bind(self.kv_cache_config, self.block_tables)
        if self.step_sizes and self.speculator and self.cudagraph_manager:
            drafts, num_reqs = (
                self.speculator.target_sized_graphs,
                self.plan.max_num_reqs,
            )
            if (
                not (self.plan.options.token_trees or drafts)
                and self._captures_prefills()
            ):
                graphs.join_piecewise(self.cudagraph_manager, num_reqs)
            for manager in self.cudagraph_manager, *drafts:
                graphs.add_step_sizes(manager, self.step_sizes, num_reqs)

    def _captures_prefills(self) -> bool:
        if not graphs.takes_any_batch(self.attn_groups):
            return False
        support = get_attn_cg_support(self.attn_groups, self.vllm_config)
        support = support.narrow(*self.model_state.get_additional_cg_support())
        return support.min_cg_support == AttentionCGSupport.ALWAYS

    def capture_model(self, *, profile_only: bool = False) -> int:
        self._prepare_trees(None)
        return super().capture_model(profile_only=profile_only)

    # 1. Lay out the batch, and run the target.

    def execute_model(
        self, *args: Any, **kwargs: Any
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | IntermediateTensors | None:
        if self.timer:
            self.timer.begin("target")
        return super().execute_model(*args, **kwargs)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        """Cut the trees to the budget, and let a short prefill share their graph."""
        step = scheduler_output
        state, uniform_width = super().gather_batch_req_state(step, dummy_run)
        if state is None or self.trees is None or self.step_sizes is None:
            return state, uniform_width
        passes = self.speculator and self.speculator.passes
        if passes and isinstance(step, BudgetedOutput):
            passes.chosen = step.num_passes
        trimmed, self.allotment = trim_trees(
            step, state, self.step_sizes.max_rows(self.max_num_reqs), self.verifier
        )
        if not state.decode_graph_eligible and graphs.fits_tree_graph(
            trimmed, self.req_states, self.vllm_config
        ):
            trimmed = trimmed._replace(decode_graph_eligible=True)
        return (
            trimmed,
            uniform_width if trimmed.num_tokens == state.num_tokens else None,
        )

    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState,
        batch_desc: BatchExecutionDescriptor,
        num_active_loras: int,
    ) -> InputBatch:
        """An allotment takes the place of adaptive verification for this one call."""
        adaptive = self.adaptive_verification
        if self.allotment and self.trees:
            self.allotment.bind(self.trees.counts, self.input_buffers.query_start_loc)
            self.adaptive_verification = self.allotment
        try:
            return super().prepare_inputs(
                scheduler_output, batch_req_state, batch_desc, num_active_loras
            )
        finally:
            self.adaptive_verification = adaptive

    def prepare_attn(
        self, input_batch: InputBatch
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        """Cache slots go by a chain's positions. Only then do nodes get their own."""
        tables_and_slots = super().prepare_attn(input_batch)
        self._prepare_trees(input_batch)
        return tables_and_slots

    def prepare_dummy_attn(
        self, input_batch: InputBatch, valid_state_slots: bool = False
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        tables_and_slots = super().prepare_dummy_attn(input_batch, valid_state_slots)
        self._prepare_trees(input_batch)
        return tables_and_slots

    def _prepare_trees(self, batch: InputBatch | None) -> None:
        if self.trees:
            self.trees.assign_positions(batch)
            for layers in *self.tree_layers, *self.draft_layers:
                layers.prepare(batch)

    # 2. Verify the drafts. vLLM calls verify/sampler.py from `sample`.

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        if self.speculator:
            self.mask_worker.output = grammar_output
            self.speculator.planner.take_grammars(grammar_output)
        result = super().sample(hidden_states, input_batch, grammar_output)
        if self.speculator and self.sampler:
            step = VerifiedStep(input_batch, num_sampled=result[1])
            self.speculator.take_step(step, self.sampler)
        self.report = StepReport(has_trees=self.trees is not None)
        stats = self.speculator and self.speculator.planner.stats
        if stats and input_batch.num_draft_tokens:
            # This copy precedes vLLM's copy of the tokens, so it is done when that is.
            self.report = stats.copy_into(self.report, input_batch.idx_mapping_np)
            if self.trees and self.speculator and (passes := self.speculator.passes):
                self.report = self.report._replace(passes=passes.report())
        self._commit(num_rejected=result[2])
        return result

    # 3. Commit each accepted path, before a KV connector or the scheduler can know it.

    def _commit(self, num_rejected: torch.Tensor) -> None:
        if self.timer:
            self.timer.begin("draft")
        if self.trees and (paths := self.trees.accepted):
            for layers in self.tree_layers:
                layers.commit(paths, num_rejected)

    # 4. vLLM calls the speculator, in drafting/. Then the report joins the output.

    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        output = super().sample_tokens(grammar_output)
        if self.timer:
            self.timer.begin(None)
            self.report = self.report._replace(times=self.timer.take_times())
        inner = output.output if isinstance(output, AsyncKVChecksumOutput) else output
        if isinstance(inner, AsyncOutput):
            plain = inner.model_runner_output
            inner.model_runner_output = extend(
                plain, ReportedOutput, report=self.report
            )
        return output
