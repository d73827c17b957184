"""What our speculators share: a planner, and with a draft its head and proposals."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.burst.plan import get_plan
from vllm.model_executor.drafters.bigram import Shortlist
from vllm.model_executor.drafters.head import MAX_SCORED
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.drafting.head import DraftHead
from vllm.v1.worker.gpu.spec_decode.burst.drafting.pass_count import PassCount
from vllm.v1.worker.gpu.spec_decode.burst.drafting.proposals import ProposalCache
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import CHILDREN
from vllm.v1.worker.gpu.spec_decode.burst.planning.planner import DraftPlanner, Planner
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import TreeLayers
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.spec_decode.burst.verify.sampler import BurstRejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import (
    BaseSpeculator,
    DraftModelSpeculator,
)
from vllm.v1.worker.gpu.states import RequestState


class VerifiedStep(NamedTuple):
    batch: InputBatch
    num_sampled: torch.Tensor

    @property
    def longest(self) -> int:
        """Bound the texts. The newest token has not been through the target yet."""
        return int(self.batch.seq_lens_cpu_upper_bound[: self.batch.num_reqs].max()) + 1


class PlanningSpeculator(BaseSpeculator):
    """This is all that the runner needs of a speculator."""

    planner: Planner
    has_new_requests = False
    # A real step is left here. A dummy run plans nothing.
    step: VerifiedStep | None = None
    # This is set if the budget chooses how many passes the drafter runs.
    passes: PassCount | None = None
    # With trees, the runner sets the families that run `target_sized_layers`.
    tree_layers: Sequence[TreeLayers] = ()

    @abstractmethod
    def start_planning(self, max_drafts: int, trees: TokenTrees | None) -> None:
        """The runner calls this once it knows whether the target takes trees."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Give the speculator's own lines of the start-up log."""

    def build_verifier(self, *args: Any) -> BurstRejectionSampler:
        return BurstRejectionSampler(*args)

    @property
    def target_sized_graphs(self) -> list[CudaGraphManager]:
        """List the managers of passes that have as many rows as the target's."""
        return []

    @property
    def target_sized_layers(self) -> dict[str, AttentionLayerBase]:
        """Give the draft's attention layers that those passes run, by name."""
        return {}

    @property
    def first_pass_buffers(self) -> InputBuffers | None:
        """Give the buffers that lay out those passes, if they are not the target's."""
        return None

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self.has_new_requests = True
        self.planner.add_request(req_index)

    def take_step(self, step: VerifiedStep, sampler: Sampler) -> None:
        self.step = step
        if self.has_new_requests:
            self.has_new_requests = False
            self.refresh_requests(sampler)

    def refresh_requests(self, sampler: Sampler) -> None:
        self.planner.refresh_requests(sampler)


class BurstSpeculator(PlanningSpeculator, DraftModelSpeculator):
    """Its `num_speculative_steps` is the draft's depth, not the K that vLLM is told."""

    planner: DraftPlanner
    draft_logits: ProposalCache | None

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ):
        super().__init__(vllm_config, device)
        self.plan, self.req_states = get_plan(self.speculative_config), req_states
        self.num_speculative_steps = depth = self.plan.depth
        self.draft_tokens = self.draft_tokens[:, :depth].contiguous()
        self.weight_format = self.plan.options.draft_weights
        self.head = DraftHead(vllm_config.model_config.get_vocab_size())
        if self.use_draft_logits:
            self.use_draft_logits = False  # vLLM's cache would hold whole rows.
            self.draft_logits = ProposalCache(
                self.max_num_reqs, depth, self.use_fp64_gumbel, device
            )

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        dtype = {"fp8": FP8, "int8": torch.int8}.get(self.weight_format)
        if dtype is None or not self.quantize_draft(dtype):
            self.weight_format = "original"
        if self.plan.options.draft_head == "shortlist":
            self.build_shortlist_head()

    def quantize_draft(self, dtype: torch.dtype) -> int:
        """Convert to 8 bits the projections that allow it, and count them."""
        return 0

    def build_shortlist_head(self) -> None:
        self.head.replace_logits_processors(self.model, self.shortlist_size)

    @property
    def shortlist_size(self) -> int:
        if self.draft_logits is not None:
            return MAX_SCORED
        # Adaptive verification compares a draft with its rivals, and trees use them.
        needs_rivals = self.acceptance_estimator or self.plan.options.token_trees
        return CHILDREN.value if needs_rivals else 1

    def describe(self) -> list[str]:
        head = self.head.describe()
        return [f"draft_weights: {self.weight_format}", f"draft_head: {head}"]

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        eager = self.speculative_config.enforce_eager
        mode = CUDAGraphMode.NONE if eager else cudagraph_mode
        super().init_cudagraph_manager(mode)  # type: ignore[safe-super]

    def start_planning(self, max_drafts: int, trees: TokenTrees | None) -> None:
        has_lookup = self.plan.options.context_lookup
        self.planner = DraftPlanner(
            self.req_states, self.plan.depth, max_drafts, has_lookup, trees
        )

    def refresh_requests(self, sampler: Sampler) -> None:
        super().refresh_requests(sampler)
        if self.draft_logits is not None:
            self.draft_logits.refresh_settings(sampler.sampling_states)

    def prepare_propose(
        self,
        input_batch: InputBatch,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        sampler: Sampler,
    ) -> None:
        super().prepare_propose(input_batch, num_sampled, num_rejected, sampler)
        self.head.refresh()

    def propose(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Run the draft loop of the vLLM class that a subclass also extends."""
        if input_batch.num_reqs > self.plan.max_num_reqs:  # Only a warm-up has so many.
            return self.plan_drafts(self.draft_tokens[: input_batch.num_reqs], False)
        num_drafts = kwargs.get("num_speculative_tokens")
        depth, is_auto = self.plan.depth, self.plan.has_auto_budget
        if num_drafts and (
            self.planner.trees or num_drafts > (1 if is_auto else depth)
        ):
            # A tree may reach any depth, and under the auto budget that loop has graphs
            # only for the whole. The runner cuts the drafts.
            kwargs["num_speculative_tokens"] = depth
        drafts = super().propose(input_batch, *args, **kwargs)  # type: ignore[safe-super]
        return self.plan_drafts(drafts, num_drafts != 0)

    def plan_drafts(self, drafts: torch.Tensor, wanted: bool = True) -> torch.Tensor:
        """Turn the draft's chains into what the target verifies next."""
        step, self.step = self.step, None
        if not self.planner.is_needed:
            return drafts
        if step and wanted:
            slots = step.batch.idx_mapping
            self.planner.plan(drafts, slots, step.num_sampled, step.longest)
        return self.planner.tokens[: len(drafts)]

    def draw(
        self,
        scores: torch.Tensor | Shortlist,
        slots: torch.Tensor,
        anchors: torch.Tensor,
        depth: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.draft_logits is not None:
            return self.draft_logits.sample(scores, slots, anchors, depth)
        if isinstance(scores, Shortlist):  # A greedy draft's shortlist is sorted.
            return scores.tokens[:, 0]
        return greedy_argmax(scores)
