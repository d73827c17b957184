"""Token trees. docs/trees.md follows one through a step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from vllm.model_executor.drafters.links import Shortlist
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.burst.budget.odds import LEVELS
from vllm.v1.worker.gpu.spec_decode.burst.ledger import Ledger
from vllm.v1.worker.gpu.spec_decode.burst.tree.moves import Movable, move
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import (
    Ending,
    Paths,
    Rows,
    follow,
    spread,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree.planner import (
    CHILDREN,
    Candidates,
    Notes,
    Requests,
    plan,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify import Verdict

__all__ = ["CHILDREN", "Requests", "TokenTrees"]


def _rows(batch: InputBatch) -> Rows:
    return Rows(
        batch.idx_mapping[: batch.num_reqs],
        batch.query_start_loc,
        batch.cu_num_logits,
        batch.positions,
        batch.input_ids,
    )


class TokenTrees:
    """Keeps each request's tree from its drafting to its verification."""

    def __init__(
        self,
        layers: Mapping[str, Attention],  # the target's
        slots: int,
        budget: int,
        depth: int,
        device: torch.device,
        ledger: Ledger | None = None,
    ):
        self.layers, self.depth = layers, depth
        self.ledger = ledger or Ledger(slots, device)
        self.counts = torch.zeros(slots, LEVELS, dtype=torch.int32, device=device)
        nodes = torch.arange(budget + 1, dtype=torch.int32, device=device).repeat(
            slots, 1
        )
        self.trees = Trees(
            (nodes - 1).clamp(min=0), nodes, (2 << nodes.long()) - 1, nodes[:, 0] - 1
        )
        self.is_chain = torch.ones(slots, dtype=torch.bool, device=device)
        self.candidates: Candidates | None = None
        self.buffers = Paths(torch.zeros_like(nodes), nodes[:, 0].clone())
        self.paths: Paths | None = None  # From a verification until its moves are made.
        self.caches: dict[str, Movable] = {}
        self.addresses: list[int] = []

    def note(self, scores: torch.Tensor | Shortlist) -> None:
        """Keeps the best of a draft pass's scores. A CUDA graph can record this."""
        logits = scores.logits if isinstance(scores, Shortlist) else scores
        best, tokens = logits.topk(min(CHILDREN.value - 1, logits.shape[1]))
        if isinstance(scores, Shortlist):
            tokens = scores.tokens.gather(1, tokens)
        if self.candidates is None:  # The memory profile comes before any capture.
            shape = len(self.is_chain), self.depth, best.shape[1]
            self.candidates = Candidates(
                tokens.new_zeros(shape), best.new_zeros(shape).float()
            )
        for buffer, values in zip(self.candidates, (tokens, best), strict=True):
            buffer.flatten(0, 1)[: len(values)] = values

    def plan(
        self,
        found: torch.Tensor,
        matches: torch.Tensor,
        requests: Requests,
        out: torch.Tensor,
        num_sampled: torch.Tensor | None = None,
    ) -> None:
        assert self.candidates is not None
        notes, ledger = None, self.ledger
        if num_sampled is not None:
            notes = Notes(num_sampled, self.counts, ledger.tally, ledger.credits)
        plan(self.candidates, found, matches, requests, self.trees, out, notes)

    def spread(self, batch: InputBatch) -> None:
        spread(_rows(batch), self.is_chain, self.trees)

    def follow(
        self, batch: InputBatch, logits: torch.Tensor, drawn: torch.Tensor
    ) -> InputBatch:
        """The batch as if its accepted paths had been drafted. `logits` move too."""
        # A later step's padding would embed any -1 that stayed in the runner's buffer.
        batch = replace(batch, input_ids=batch.input_ids.clone())
        paths = self._follow(batch, drawn, None)
        move(Movable.of_rows(logits), batch.cu_num_logits, None, paths)
        return batch

    def settle(
        self, batch: InputBatch, drawn: torch.Tensor, prefill_lens: torch.Tensor
    ) -> Verdict:
        """For a batch with no chain, whose logits nothing else will read."""
        tokens = drawn.new_empty(batch.num_reqs, self.buffers.nodes.shape[1])
        counts = (batch.seq_lens.new_empty(batch.num_reqs) for _ in range(2))
        ending = Ending(batch.seq_lens, prefill_lens, tokens, *counts)
        self._follow(batch, drawn, ending)
        return ending.verdict

    def _follow(
        self, batch: InputBatch, drawn: torch.Tensor, ending: Ending | None
    ) -> Paths:
        self.paths = Paths(*(buffer[: batch.num_reqs] for buffer in self.buffers))
        follow(_rows(batch), drawn, self.trees, self.paths, self.ledger.credits, ending)
        return self.paths

    def find_caches(self, groups: Iterable[Iterable[str]]) -> None:
        """By the name of one of their layers, the caches that can move together.

        The memory profile may run on a cache that is then thrown away.
        """
        addresses = [layer.kv_cache.data_ptr() for layer in self.layers.values()]
        if addresses == self.addresses:
            return
        self.addresses = addresses
        alike: dict[tuple[object, ...], dict[int, str]] = defaultdict(dict)
        for index, names in enumerate(groups):
            for name in filter(self.layers.__contains__, names):
                cache = self.layers[name].kv_cache
                alike[index, cache.shape, cache.stride(), cache.dtype][
                    cache.data_ptr()
                ] = name
        self.caches = {
            min(names.values()): Movable(
                [self.layers[n].kv_cache for n in names.values()]
            )
            for names in alike.values()
        }

    def compact(
        self,
        batch: InputBatch,
        slots: Mapping[str, torch.Tensor],
        features: Iterable[torch.Tensor],
    ) -> None:
        """Keys were rotated for their depth, so they need only move."""
        paths, self.paths = self.paths, None
        if paths is None:
            return
        for name, caches in self.caches.items():
            move(caches, batch.query_start_loc, slots[name], paths)
        for matrix in {x.data_ptr(): x for x in features}.values():
            move(Movable.of_rows(matrix), batch.query_start_loc, None, paths)
