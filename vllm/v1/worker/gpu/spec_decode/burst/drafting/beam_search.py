"""Runs a beam search in the later passes of a small batch, so that trees branch.

Such a pass has a row for each beam, which our attention masks as a node of a tree.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import (
    SpeculatorCudaGraphManager,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.autoregressive import ChainSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.drafting.next_beams import (
    NextBeams,
    Scored,
    empty_trees,
    lay_out_beams,
)

# A larger batch gets trees of a few nodes, which a chain and its runners-up fill.
MAX_REQUESTS = 8


class BeamSpeculator(ChainSpeculator):
    # A graph with trees has room for a request in each row, and its head would score
    # them all. So the first pass leaves its last rows here, for a later draw.
    first_output: torch.Tensor
    roots: torch.Tensor  # the positions of those rows
    beam_cudagraph_manager: SpeculatorCudaGraphManager | None = None
    # This is how this step's later passes run, if they have several beams.
    beam_pass: BatchExecutionDescriptor | None = None

    def start_planning(self, *args: Any, **kwargs: Any) -> None:
        super().start_planning(*args, **kwargs)
        plan, device, self.num_beams = self.plan, self.device, 1
        if self.planner.trees is None:
            return
        self.num_beams = beams = plan.options.draft_beams
        self.planner.use_beams(plan.depth, beams)
        size = self.max_num_reqs, self.hidden_size
        self.first_output = torch.zeros(size, device=device).to(self.dtype)
        self.roots = torch.zeros(self.max_num_reqs, dtype=torch.int64, device=device)
        count = min(MAX_REQUESTS, plan.max_num_reqs, self.max_num_tokens // beams)
        self.beam_trees = empty_trees(count, plan.depth, beams, device)
        self.places = self.roots.new_zeros(count * beams)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """Each count of requests has a graph, so no pass has padding."""
        super().init_cudagraph_manager(cudagraph_mode)
        if self.num_beams > 1 and (chains := self.decode_cudagraph_manager):
            count = len(self.beam_trees.slots)
            self.beam_cudagraph_manager = SpeculatorCudaGraphManager(
                self.vllm_config,
                self.device,
                chains.cudagraph_mode,
                {self.num_beams: count},
                decode_request_sizes=range(1, count + 1),
            )

    def capture(self) -> None:
        super().capture()
        if manager := self.beam_cudagraph_manager:
            with self._masking_beams():
                manager.capture(
                    self._pass_of_beams,
                    self.model_state,
                    self.input_buffers,
                    self.block_tables,
                    self.attn_groups,
                    self.kv_cache_config,
                    progress_bar_desc="Capturing beam CUDA graphs",
                )

    def propose(
        self, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        self.beam_pass = self._choose_beam_pass(input_batch.num_reqs)
        return super().propose(input_batch, *args, **kwargs)

    def _choose_beam_pass(self, num_reqs: int) -> BatchExecutionDescriptor | None:
        manager, chains = self.beam_cudagraph_manager, self.decode_cudagraph_manager
        if not (manager and chains and self.step):
            return None
        if num_reqs > len(self.beam_trees.slots):
            return None
        if self.step.longest - 1 + self.plan.num_lookahead_tokens > self.max_model_len:
            return None
        beams = self.num_beams
        graph = manager.dispatch(num_reqs, num_reqs * beams, beams, num_active_loras=0)
        # Under a low capture size, the chain may have a graph and the beams none.
        is_slower = chains.graphs and graph.cg_mode != CUDAGraphMode.FULL
        return None if is_slower else graph

    def _run_later_passes(self, batch: InputBatch, *args: Any, **kwargs: Any) -> None:
        graph, manager = self.beam_pass, self.beam_cudagraph_manager
        if graph is None or manager is None:
            super()._run_later_passes(batch, *args, **kwargs)
            return
        depths = range(1, self.passes.latest if self.passes else self.plan.depth)
        if graph.cg_mode == CUDAGraphMode.FULL:
            self._map_kernel_block_tables()
            for depth in depths:
                self.current_draft_step.fill_(depth)
                manager.run_fullgraph(graph)
            return
        num_reqs, num_rows = batch.num_reqs, graph.num_tokens
        with self._masking_beams():  # Our attention reads the lengths on the device.
            metadata = self._build_uniform_attn_metadata(
                graph,
                num_reqs,
                self.num_beams,
                batch.seq_lens_cpu_upper_bound,
                step=self.plan.num_lookahead_tokens,
            )
        slots = self.block_tables.slot_mappings[:, :num_rows]
        by_layer = build_slot_mappings_by_layer(slots, self.kv_cache_config)
        inputs = metadata, by_layer, None, graph.cg_mode
        for depth in depths:
            self.current_draft_step.fill_(depth)
            self._pass_of_beams(num_reqs, num_rows, *inputs)

    @contextmanager
    def _masking_beams(self) -> Iterator[None]:
        """Within this, our kernel runs the draft's attention on the beams' trees."""
        chains = [layers.trees for layers in self.tree_layers]
        for layers in self.tree_layers:
            layers.prepare(None)
            layers.use_trees(self.beam_trees)
        yield
        for layers, trees in zip(self.tree_layers, chains, strict=True):
            layers.use_trees(trees)

    def _pass_of_beams(self, num_reqs: int, num_rows: int, *inputs: Any) -> None:
        """Run one later pass, with no work that a CUDA graph could not record."""
        starts = self.input_buffers.query_start_loc[: num_reqs + 1]
        self.block_tables.compute_slot_mappings(
            self.idx_mapping[:num_reqs], starts, self.places, num_rows
        )
        self._prepare_eplb_forward(num_rows)
        with self._masking_beams():
            output, feedback = self._run_beams(num_rows, *inputs)
        self._draw_beams(num_reqs, output, feedback, self.current_draft_step)

    def _draw_beams(
        self,
        num_reqs: int,
        output: torch.Tensor,
        feedback: torch.Tensor | None,
        depth: torch.Tensor,
    ) -> None:
        source, scores = self.planner.beams, self.compute_draft_logits(output, 0)
        assert source is not None
        source.extend(scores, self.idx_mapping[:num_reqs], depth, self.num_beams)
        scored = Scored(self.roots[:num_reqs], depth, feedback)
        lay_out_beams(source.beams, scored, self.beam_trees, self._next_beams())

    def _next_beams(self) -> NextBeams:
        buffers = self.input_buffers
        return NextBeams(
            self.draft_tokens,
            buffers.query_start_loc,
            buffers.seq_lens,
            buffers.input_ids,
            buffers.positions,
            self.places,
            hidden=None,
            dropped=None,
        )

    @abstractmethod
    def _run_beams(
        self, num_rows: int, *inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Give the draft's output for the input buffers, and what it feeds back."""
