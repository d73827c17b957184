"""Decides what the target verifies, from the candidates that its sources offer."""

import torch

from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.spec_decode.burst.guides import TreeGrammarOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.planning.beams import BeamSource, TargetNoise
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow import grow_trees
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    PlanStats,
    Requests,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.guides import MAX_VOCAB, Guides
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import Texts
from vllm.v1.worker.gpu.spec_decode.burst.planning.sources import (
    BigramSource,
    ContextLookup,
    DrafterSource,
    NoContinuation,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.stats import DraftStats
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.states import RequestState


class Planner:
    """Keeps the planned drafts, and what planning must know about each request."""

    def __init__(self, states: RequestState, max_drafts: int, trees: TokenTrees | None):
        self.states, self.trees = states, trees
        size, device = states.max_num_reqs, states.device
        # The drafts of each request of the batch: a chain, or the nodes of a tree.
        self.tokens = torch.zeros(size, max_drafts, dtype=torch.int64, device=device)
        self.stats = trees.stats if trees else None
        # The sampler's own tensors move between steps, so a graph reads these copies.
        self.temperature = torch.zeros(size, dtype=torch.float32, device=device)
        self.seeds = torch.zeros(size, dtype=torch.int64, device=device)

    def add_request(self, slot: int) -> None:
        """Forget what is kept about the slot's last request."""

    def take_grammars(self, output: GrammarOutput | None) -> None:
        """Learn where each request's grammar stood before this step's tokens."""

    def refresh_requests(self, sampler: Sampler) -> None:
        if self.trees:
            # A custom logits processor takes the drafts for one text.
            is_chain = self.trees.stats.has_custom_processor.copy()
            self.trees.is_chain.copy_(async_tensor_h2d(is_chain, self.tokens.device))
            self.temperature.copy_(sampler.sampling_states.temperature.gpu)
            self.seeds.copy_(sampler.sampling_states.seeds.gpu)

    def texts(self, slots: torch.Tensor, num_sampled: torch.Tensor) -> Texts:
        states = self.states
        return Texts(states.all_token_ids.gpu, states.total_len.gpu, slots, num_sampled)

    def requests(self, slots: torch.Tensor, trees: TokenTrees) -> Requests:
        lengths = self.states.total_len.gpu
        return Requests(slots, trees.is_chain, lengths, self.temperature, self.seeds)


class DraftPlanner(Planner):
    def __init__(
        self,
        states: RequestState,
        depth: int,
        max_drafts: int,
        has_lookup: bool,
        trees: TokenTrees | None,
    ):
        super().__init__(states, max_drafts, trees)
        self.has_lookup, size = has_lookup, states.max_num_reqs
        self.drafter = DrafterSource(size, depth)
        self.continuation = NoContinuation(self.tokens)
        if has_lookup:
            self.stats = self.stats or DraftStats(size, states.device)
            masks = self.stats.lookup_masks
            self.continuation = ContextLookup(self.tokens, states.vocab_size, masks)
        self.bigram = BigramSource(self.continuation.result.tokens)
        self.beams: BeamSource | None = None
        self.guides: Guides | None = None
        if trees and states.vocab_size <= MAX_VOCAB:
            self.guides = Guides(
                states.all_token_ids.gpu, states.vocab_size, states.device
            )
        # With neither lookup nor spare drafts nor trees, the draft's chain stands.
        self.is_needed = bool(has_lookup or trees or max_drafts > depth)

    def use_beams(self, depth: int, max_beams: int) -> None:
        """Take the candidates of a drafter that makes one token a pass."""
        noise = TargetNoise(self.states.total_len.gpu, self.temperature, self.seeds)
        self.beams = BeamSource(depth, max_beams, noise)

    def add_request(self, slot: int) -> None:
        for source in self.drafter, self.bigram, self.continuation:
            source.add_request(slot)

    def take_grammars(self, output: GrammarOutput | None) -> None:
        if self.guides:
            update = output.guides if isinstance(output, TreeGrammarOutput) else None
            self.guides.update(update, self.states.req_id_to_index)

    def record_candidates(self, scores: torch.Tensor | Shortlist) -> None:
        if self.trees:
            self.drafter.record(scores)

    def record_bigram_candidates(
        self,
        shortlist: Shortlist,
        bigram: BigramHead,
        anchors: torch.Tensor,
        path_scores: torch.Tensor,
    ) -> None:
        """Call this in the same CUDA graph as `plan`, which reads these tensors."""
        if bigram.kind == BigramKind.RNN:
            # Its scores depend on the whole branch, so all branches take the path's.
            self.record_candidates(shortlist._replace(logits=path_scores))
        elif self.trees:
            self.bigram.record(shortlist, bigram, anchors, path_scores)

    def plan(
        self,
        drafts: torch.Tensor,
        slots: torch.Tensor,
        num_sampled: torch.Tensor,
        longest: int,
    ) -> None:
        """Fill `tokens`, with work that a CUDA graph can record."""
        texts = self.texts(slots, num_sampled)
        continuation = self.continuation.propose(texts, drafts, longest)
        if trees := self.trees:
            histogram, masks = trees.stats.prob_histogram, trees.stats.lookup_masks
            drafter = self.bigram if self.bigram.block else self.drafter
            grow_trees(
                (self.beams or drafter).propose(texts, drafts, longest),
                *continuation,
                self.requests(slots, trees),
                trees.trees,
                self.tokens[: len(drafts)],
                PlanStats(num_sampled, trees.counts, histogram, masks),
                trees.penalties,
                self.guides,
            )
