"""Keeps each request's tree from its drafting to its verification."""

from dataclasses import replace

import torch

from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.spec_decode.burst.messages import NUM_BINS
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.planning.stats import DraftStats
from vllm.v1.worker.gpu.spec_decode.burst.tree.moves import Movable, move
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import (
    Emission,
    Paths,
    Rows,
    assign_positions,
    find_accepted_paths,
    may_have_trees,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify import Verdict
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import Penalties


def _rows(batch: InputBatch) -> Rows:
    return Rows(
        batch.idx_mapping[: batch.num_reqs],
        batch.query_start_loc,
        batch.cu_num_logits,
        batch.positions,
        batch.input_ids,
    )


class TokenTrees:
    """The runner owns this. The planner writes trees, and the verifier reads them."""

    def __init__(self, max_num_reqs: int, max_drafts: int, device: torch.device):
        self.stats = DraftStats(max_num_reqs, device)
        nodes = torch.arange(max_drafts + 1, dtype=torch.int32, device=device)
        nodes = nodes.repeat(max_num_reqs, 1)
        # Until the planner has written a request's tree, that tree is a chain.
        self.trees = Trees(
            (nodes - 1).clamp(min=0), nodes, (2 << nodes.long()) - 1, nodes[:, 0] - 1
        )
        # The planner gives these requests a tree with no branches.
        self.is_chain = torch.ones(max_num_reqs, dtype=torch.bool, device=device)
        self.penalties: Penalties | None = None  # The verifier sets this at start-up.
        # For each request, this counts its tree's nodes up to each bin of probability.
        self.counts = nodes.new_zeros(max_num_reqs, NUM_BINS)
        self.buffers = Paths(torch.zeros_like(nodes), nodes[:, 0].clone())
        self.accepted: Paths | None = None  # In this step, once it is verified.

    def assign_positions(self, batch: InputBatch | None) -> None:
        """Begin a step, or with None the capture of graphs."""
        self.accepted = None
        if batch is None:
            self.trees.slots.fill_(-1)
        elif may_have_trees(batch):
            assign_positions(_rows(batch), self.trees)

    def accept(
        self, batch: InputBatch, drawn: torch.Tensor, prefill_lens: torch.Tensor
    ) -> Verdict:
        """Follow the tokens `drawn` down each tree, and give the step's result."""
        tokens = drawn.new_empty(batch.num_reqs, self.buffers.nodes.shape[1])
        counts = [batch.seq_lens.new_empty(batch.num_reqs) for _ in range(2)]
        emission = Emission(batch.seq_lens, prefill_lens, tokens, *counts)
        self._find_paths(batch, drawn, emission)
        return Verdict(tokens, *counts)

    def as_chains(
        self, batch: InputBatch, logits: torch.Tensor, drawn: torch.Tensor
    ) -> InputBatch:
        """Rewrite the batch and `logits` as if the accepted paths had been drafted."""
        # A later step's padding would embed any -1 that stayed in the runner's buffer.
        batch = replace(batch, input_ids=batch.input_ids.clone())
        self._find_paths(batch, drawn, None)
        self.compact_rows(logits, batch.cu_num_logits)
        return batch

    def compact_rows(self, matrix: torch.Tensor, starts: torch.Tensor) -> None:
        """Move the accepted nodes' rows to the front of each request's."""
        if self.accepted:
            move(Movable.of_rows(matrix), starts, None, self.accepted)

    def _find_paths(
        self, batch: InputBatch, drawn: torch.Tensor, emission: Emission | None
    ) -> None:
        self.accepted = Paths(*(buffer[: batch.num_reqs] for buffer in self.buffers))
        masks = self.stats.lookup_masks
        find_accepted_paths(
            _rows(batch), drawn, self.trees, self.accepted, masks, emission
        )
