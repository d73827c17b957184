"""The planner of an engine that has no draft model."""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import PlanStats
from vllm.v1.worker.gpu.spec_decode.burst.planning.planner import Planner
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.branches import (
    Findings,
    grow_branches,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.corpus import Corpus
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.matches import (
    MatchLengths,
    find_matches,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.successors import (
    SuccessorTable,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.states import RequestState


class RetrievalPlanner(Planner):
    def __init__(
        self,
        states: RequestState,
        max_drafts: int,
        trees: TokenTrees | None,
        match_lengths: MatchLengths,
        corpus: Corpus | None,
    ):
        super().__init__(states, max_drafts, trees)
        self.match_lengths, self.corpus = match_lengths, corpus
        self.table = SuccessorTable.allocate(states.max_num_reqs, states.device)
        # If the target takes no trees, these stay marked as chains.
        self.grown = trees or TokenTrees(states.max_num_reqs, max_drafts, states.device)
        self.stats = self.grown.stats

    def add_request(self, slot: int) -> None:
        self.table.keys[slot].fill_(-1)

    def plan(
        self, slots: torch.Tensor, num_sampled: torch.Tensor, longest: int
    ) -> None:
        """Fill `tokens`. No text is longer than `longest`."""
        texts, trees = self.texts(slots, num_sampled), self.grown
        matches = find_matches(texts, self.corpus, self.match_lengths, longest)
        replies = self.corpus.tokens if self.corpus else None
        histogram, masks = trees.stats.prob_histogram, trees.stats.lookup_masks
        grow_branches(
            Findings(matches, texts.tokens, replies, self.table),
            self.requests(slots, trees),
            trees.trees,
            self.tokens[: len(slots)],
            PlanStats(num_sampled, trees.counts, histogram, masks),
            self.states.vocab_size,
        )
