"""Drafts a block of tokens for every request in one pass, and one CUDA graph."""

import copy
from typing import Any

import torch
from torch import nn

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.drafters.bigram import Shortlist, logits_of
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.dflash import DFlashDrafter
from vllm.model_executor.drafters.layers import has_plain_cache, has_plain_pages
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.drafting.attention import BlockAttentionLayers
from vllm.v1.worker.gpu.spec_decode.burst.drafting.cache import DraftCache
from vllm.v1.worker.gpu.spec_decode.burst.drafting.layout import (
    NO_SLOT,
    Layout,
    Shape,
    TargetStep,
    lay_out,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.loading import load_drafter
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import BurstSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.dflash.utils import with_draft_dtype
from vllm.v1.worker.gpu.states import RequestState

# A graph writes this many context rows for a few requests. The budget seldom gives
# them more, since rows past `RIDGE_ROWS` cost time.
USUAL_ROWS = 256
# These row counts reach each tiling of the kernels that write context.
EAGER_ROWS = 1, 2, 16, 17, 64, 65, 128, 129, 256

logger = init_logger(__name__)


class BlockSpeculator(BurstSpeculator):
    """Serves DFlash. A drafter with another head overrides `choose_tokens`."""

    model: DFlashDrafter

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ):
        super().__init__(vllm_config, device, req_states)
        self.draft = DraftDescription.parse(self.draft_model_config.hf_config)
        method = self.speculative_config.speculator_config
        assert isinstance(method, DFlashSpeculatorConfig)
        self.num_query_per_req = method.num_query_tokens
        self.context_positions = torch.zeros_like(self.input_buffers.positions)
        # The target's features for the rows that a graph writes to the cache.
        self.features = torch.empty(0)
        self.reads_final_norm = False
        # With trees the graph plans too, and reads the verifier's counts from here.
        self.num_sampled = torch.zeros_like(self.idx_mapping, dtype=torch.int32)
        self.depths = torch.arange(
            self.num_speculative_steps, dtype=torch.int32, device=device
        ).repeat(self.max_num_reqs)

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        drafter = load_drafter(target_model, self.vllm_config, self.draft)
        layers = (each.attn for each in drafter.model.attentions)
        self.attention = BlockAttentionLayers(
            layers, self.num_query_per_req, self.device
        )
        depth = self.vllm_config.model_config.get_total_num_hidden_layers()
        self.reads_final_norm = (
            self.draft.last_tap_is_normed
            and self.draft.tapped_layers[-1] == depth
            # Such a target hands over its raw streams in place of its output.
            and not hasattr(target_model, "get_mtp_target_hidden_states")
        )
        compilation = self.vllm_config.compilation_config
        if compilation.cudagraph_mode.has_full_cudagraphs():
            tokens = decode_cudagraph_capture_max_tokens(compilation)
            blocks = tokens // self.num_query_per_req
            self.features = drafter.model.norm.weight.new_zeros(
                self._graph_context_rows(min(blocks, self.max_num_reqs)),
                self.draft.feature_size,
            )
        return drafter

    def quantize_draft(self, dtype: torch.dtype) -> int:
        return self.model.model.quantize_weights(dtype)

    def build_shortlist_head(self) -> None:
        model, size = self.model, self.model.shortlist_size or self.shortlist_size
        self.head.build(model, model.logits_processor, [model.lm_head], size)
        model.head = self.head.shortlist

    @property
    def attn_vllm_config(self) -> VllmConfig:
        config = super().attn_vllm_config
        config.attention_config = copy.copy(config.attention_config)
        config.attention_config.use_non_causal = self.draft.has_non_causal_layer
        return with_draft_dtype(config, self.model.model.dtype)

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        attentions = self.model.model.attentions
        names = [each.attn.layer_name for each in attentions]
        if self.plan.options.fuse_cache_writes:
            for each in attentions:
                each.fuses_write = has_plain_cache(each.attn, self.device)
        self.cache = DraftCache(
            dict(zip(names, self.draft.layers, strict=True)),
            self.kv_cache_config,
            self.attn_groups,
            self.block_tables,
            self.max_num_tokens,
            self.device,
        )
        self.attention.bind(self.cache.causal_layers, self.max_num_reqs)
        self.bound = None
        if all(has_plain_pages(each.attn, self.device) for each in attentions):
            self.bound = self.cache.bound(self.plan.options.draft_context)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        mode, support = CUDAGraphMode.NONE, self.attn_cg_support
        if (
            cudagraph_mode.has_full_cudagraphs()
            and not self.speculative_config.enforce_eager
        ):
            if support.min_cg_support.value >= AttentionCGSupport.UNIFORM_BATCH.value:
                mode = CUDAGraphMode.FULL_DECODE_ONLY
            else:
                logger.warning(
                    "The draft runs eagerly: %s cannot be captured in a CUDA graph.",
                    support.min_cg_attn_backend,
                )
        widths = {self.num_query_per_req: self.max_num_reqs}
        self.graphs = DFlashCudaGraphManager(
            self.vllm_config, self.device, mode, decode_query_lens=widths
        )

    def capture(self) -> None:
        def write_context(num_blocks: int, metadata: dict[str, Any] | None) -> None:
            rows = slice(self._graph_context_rows(num_blocks))
            self._write_context(self.features[rows], rows)
            if metadata is not None and self.supports_decode_metadata_update:
                self._update_draft_decode_metadata(metadata, num_blocks)

        def draft_and_plan(
            num_reqs: int, _: int, metadata: Any, slots: Any, *unused: Any
        ) -> None:
            self._draft(num_reqs, metadata, slots)
            if self.planner.trees:
                drafts = self.draft_tokens[:num_reqs]
                owners = self.idx_mapping[:num_reqs]
                self.planner.plan(drafts, owners, self.num_sampled, self.max_model_len)

        # Capturing runs the pass, which must leave the cache and proposals alone.
        self.idx_mapping.fill_(-1)
        for _, context_slots, _ in self.cache:
            context_slots.fill_(NO_SLOT.value)
        # Context outside a graph has kernels for a few rows too. Compile them now.
        for rows in EAGER_ROWS if len(self.features) else ():
            size = min(rows, self.max_num_tokens), self.draft.feature_size
            self._write_context(self.features.new_zeros(size), slice(size[0]))
        self.graphs.capture(
            draft_and_plan,
            self.input_buffers,
            self.block_tables,
            self.attn_groups,
            self.kv_cache_config,
            self.max_model_len,
            self.cache.causal,
            write_context,
            "Capturing draft CUDA graphs",
        )

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dp_sync_state: DPSyncState | None = None,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        mm_inputs: tuple[list[torch.Tensor], torch.Tensor] | None = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> torch.Tensor:
        assert aux_hidden_states, "The target returned no features for the draft."
        if self.reads_final_norm:
            aux_hidden_states = [*aux_hidden_states[:-1], last_hidden_states]
        num_reqs, width = input_batch.num_reqs, self.num_query_per_req
        tokens, rows = input_batch.num_tokens, num_reqs * width
        if self.acceptance_estimator is not None:
            self.temperature.copy_(temperature)

        layers = [layer[:tokens] for layer in aux_hidden_states]

        # Memory profiling has no cache yet. The warm-up that sizes the cache may have
        # more requests than the draft's buffers hold, which the scheduler never does.
        if skip_attn_for_dummy_run or num_reqs > self.plan.max_num_reqs:
            self.model.model.write_context(
                torch.cat(layers, 1), self.context_positions[:tokens], None
            )
            self._draft(min(num_reqs, self.plan.max_num_reqs), None, None)
            return self.plan_drafts(self.draft_tokens[:num_reqs], wanted=False)

        # The draft is dense, so data-parallel ranks need not agree on its graph.
        wanted = num_speculative_tokens != 0
        graph = self.graphs.dispatch(num_reqs, rows, width, num_active_loras=0)
        replay = wanted and not is_profile and graph.cg_mode == CUDAGraphMode.FULL
        num_blocks = graph.num_tokens // width if replay else num_reqs
        in_graph = self._graph_context_rows(num_blocks) if replay else 0

        fits = tokens <= in_graph  # A prefill has more rows than the graph takes.
        features = torch.cat(layers, 1, out=self.features[:tokens] if fits else None)
        if trees := self.planner.trees:
            trees.compact_rows(features, input_batch.query_start_loc)

        step = TargetStep(
            input_batch.query_start_loc,
            input_batch.positions,
            input_batch.idx_mapping,
            num_sampled,
            num_rejected,
            last_sampled,
            next_prefill_tokens,
        )
        shape = Shape(
            num_reqs,
            num_blocks,
            width,
            int(input_batch.num_scheduled_tokens.max()),
            in_graph,
            self.draft.mask_token_id,
            self.max_model_len,
            dummy_run,
        )
        for pages, context_slots, block_slots in self.cache:
            lay_out(step, pages, self._layout(context_slots, block_slots), shape)
        longest = int(input_batch.seq_lens_cpu_upper_bound[:num_reqs].max()) + width
        if self.bound and longest > self.bound.longest and not dummy_run:
            self.cache.drop_pages(self.input_buffers.seq_lens[:num_reqs], self.bound)
        if not fits:
            self._write_context(features[in_graph:], slice(in_graph, tokens))

        if replay:
            if not fits:
                self.features[:in_graph] = features[:in_graph]
            if self.supports_decode_metadata_update:
                self._map_kernel_block_tables()
            else:
                self._attention_metadata(input_batch, graph)
            if trees:
                self.num_sampled[:num_reqs] = num_sampled
            self.graphs.run_fullgraph(graph)
            if trees:
                self.step = None
                return self.planner.tokens[:num_reqs]
        elif wanted:
            self.draft_max_seq_len = longest
            eager = BatchExecutionDescriptor(CUDAGraphMode.NONE, rows, num_reqs)
            slots = self.block_tables.slot_mappings[:, :rows]
            self._draft(
                num_reqs,
                self._attention_metadata(input_batch, eager),
                build_slot_mappings_by_layer(slots, self.kv_cache_config),
            )
        return self.plan_drafts(self.draft_tokens[:num_reqs], wanted)

    def choose_tokens(
        self, hidden: torch.Tensor, anchors: torch.Tensor
    ) -> torch.Tensor:
        """Pick [blocks * K] drafts, given hidden states and the anchors' positions."""
        scores: torch.Tensor | Shortlist
        if self.model.head is not None:
            scores = self.model.shortlist(hidden)
        elif self.use_local_argmax_reduction and not self.planner.trees:
            return self.model.get_top_tokens(hidden)
        else:
            scores = self.model.compute_logits(hidden)
        slots = self.idx_mapping[: len(anchors)]
        self.estimate_acceptance(logits_of(scores), slots)
        self.planner.record_candidates(scores)
        return self.draw(scores, slots, anchors)

    def estimate_acceptance(self, logits: torch.Tensor, slots: torch.Tensor) -> None:
        """Give adaptive verification its confidences, if it is on."""
        if self.acceptance_estimator is not None:
            owners = slots.repeat_interleave(self.num_speculative_steps)
            self._maybe_predict_acceptance(logits, owners, self.depths[: len(logits)])

    def _draft(
        self,
        num_blocks: int,
        metadata: dict[str, Any] | None,
        slots: dict[str, torch.Tensor] | None,
    ) -> None:
        buffers, width = self.input_buffers, self.num_query_per_req
        rows = num_blocks * width
        across_ranks = torch.full(
            (self.dp_size,), rows, dtype=torch.int32, device="cpu"
        )
        with set_forward_context(
            metadata,
            self.vllm_config,
            num_tokens=rows,
            num_tokens_across_dp=across_ranks if self.dp_size > 1 else None,
            batch_descriptor=BatchDescriptor(rows),
            slot_mapping=slots,
            is_padding=buffers.is_padding[:rows],
        ):
            hidden = self.model(buffers.input_ids[:rows], buffers.positions[:rows])
        # The last K rows predict. The anchor's is one of them if the block has only K.
        blocks = hidden.view(num_blocks, width, -1)
        predicting = blocks[:, -self.num_speculative_steps :].flatten(0, 1)
        tokens = self.choose_tokens(predicting, buffers.positions[:rows:width])
        self.draft_tokens[:num_blocks] = tokens.view(num_blocks, -1)

    def _write_context(self, features: torch.Tensor, rows: slice) -> None:
        self.model.model.write_context(
            features, self.context_positions[rows], self.cache.layer_slots(rows)
        )

    def _graph_context_rows(self, num_blocks: int) -> int:
        """Give the most rows that the target usually verifies for these requests."""
        rows = min(num_blocks * (self.plan.max_drafts + 1), self.max_num_tokens)
        if not self.plan.has_auto_budget:
            return rows
        rows = min(rows, max(num_blocks * (self.num_speculative_steps + 1), USUAL_ROWS))
        # The rows after these then start aligned, so Triton compiles no more variants.
        return min(rows + -rows % 16, self.max_num_tokens)

    def _layout(self, context_slots: torch.Tensor, block_slots: torch.Tensor) -> Layout:
        buffers = self.input_buffers
        return Layout(
            self.context_positions,
            context_slots,
            buffers.input_ids,
            buffers.positions,
            block_slots,
            buffers.is_padding,
            buffers.query_start_loc,
            buffers.seq_lens,
            self.idx_mapping,
        )

    def _attention_metadata(
        self, batch: InputBatch, graph: BatchExecutionDescriptor
    ) -> dict[str, Any] | None:
        """Build it from upper bounds, since only the device knows the rejections."""
        width, bounds = self.num_query_per_req, batch.seq_lens_cpu_upper_bound
        return self._build_uniform_attn_metadata(
            graph, batch.num_reqs, width, bounds, step=width, causal=self.cache.causal
        )
