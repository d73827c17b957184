"""Finds a grammar's mask for each node of a tree, while the target runs on it."""

import numpy as np

from vllm.v1.core.sched.burst.ebnf import TRAILING
from vllm.v1.core.sched.burst.guides import Cursor, GuideCache
from vllm.v1.request import Request
from vllm.v1.spec_decode.burst.guides import LOST, TreeGrammarOutput
from vllm.v1.spec_decode.burst.messages import SKIP_SHIFT
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.utils import allocate_token_bitmask

TOKEN_MASK = (1 << SKIP_SHIFT) - 1
# A guide keeps this many masks, which is 10 MB at a vocabulary of 151,936.
MAX_KEPT_MASKS = 512


def _children(drafts: list[int]) -> list[list[tuple[int, int]]]:
    """Give each node's children, with their tokens. A draft of -1 is no child."""
    children: list[list[tuple[int, int]]] = [[] for _ in range(len(drafts) + 1)]
    for previous, draft in enumerate(drafts):
        if draft >= 0:
            parent = previous - (draft >> SKIP_SHIFT)
            children[parent].append((previous + 1, draft & TOKEN_MASK))
    return children


def _allows(mask: bytes, token: int) -> int:
    return mask[token >> 3] >> (token & 7) & 1


def _grammar_of(request: Request) -> StructuredOutputGrammar:
    assert request.structured_output_request is not None
    grammar = request.structured_output_request.grammar
    assert isinstance(grammar, StructuredOutputGrammar)
    return grammar


class NodeMasks:
    """A node gets no mask below a token that its parent's mask forbids."""

    def __init__(self, manager: StructuredOutputManager, vocab_size: int):
        self.manager, self.guides = manager, GuideCache(manager)
        self.scratch = allocate_token_bitmask(1, vocab_size)
        self.words = self.scratch.numpy()[0].view(np.uint32)

    def fill(self, trees: list[tuple[Request, list[int]]]) -> TreeGrammarOutput:
        distinct: dict[
            int, tuple[int, bytes]
        ] = {}  # Equal masks are mostly one object.
        rows, cursors = [], {}
        for request, drafts in trees:
            bounds = self.manager._get_constraint_bounds(request, ())
            is_reasoning, cursor = (
                bounds.constraint_start > 0,
                self.guides.follow(request),
            )
            if cursor and not is_reasoning:
                cursors[request.request_id] = cursor
            if cursor and not is_reasoning and cursor.guide.masks is not None:
                masks = self._look_up_tree(request, drafts, cursor, cursor.guide.masks)
            else:
                masks = self._walk_tree(request, drafts, is_reasoning)
            rows.append(
                {
                    node: distinct.setdefault(id(mask), (len(distinct), mask))[0]
                    for node, mask in masks.items()
                }
            )
        joined = b"".join([mask for _, mask in distinct.values()])
        return TreeGrammarOutput(
            [request.request_id for request, _ in trees],
            np.frombuffer(joined, dtype=np.int32).reshape(-1, len(self.words)),
            rows,
            self.guides.end_step(cursors),
        )

    def _walk_tree(
        self, request: Request, drafts: list[int], is_reasoning: bool
    ) -> dict[int, bytes]:
        """Take the grammar through the tree, depth first."""
        grammar, manager = _grammar_of(request), self.manager
        children, masks = _children(drafts), {}

        def visit(node: int, path: list[int], is_reasoning: bool, above: bytes) -> None:
            if is_reasoning:
                self.scratch.fill_(-1)
                for token in manager._masked_reasoning_ends(request):
                    self.words[token >> 5] &= ~np.uint32(1 << token % 32)
            elif grammar.is_terminated():
                return
            else:
                grammar.fill_bitmask(self.scratch, 0)
            mask = self.words.tobytes()
            masks[node] = mask = above if mask == above else mask
            for child, token in children[node]:
                if not _allows(mask, token):
                    continue
                longer, first_fed, first_masked = [*path, token], 0, 0
                if is_reasoning:
                    bounds = manager._get_constraint_bounds(request, longer)
                    first_fed, first_masked = bounds
                if first_fed >= len(longer):
                    visit(child, longer, first_masked > len(longer), mask)
                elif grammar.accept_tokens(request.request_id, [token]):
                    visit(child, longer, False, mask)
                    grammar.rollback(1)

        visit(0, [], is_reasoning, b"")
        return masks

    def _look_up_tree(
        self,
        request: Request,
        drafts: list[int],
        cursor: Cursor,
        kept: dict[int, bytes],
    ) -> dict[int, bytes]:
        """Take the guide through the tree, and ask the grammar only of new states."""
        assert request.sampling_params is not None
        automaton, spellings = cursor.guide.automaton, self.guides.spellings
        stops, grammar = (
            request.sampling_params.all_stop_token_ids,
            _grammar_of(request),
        )

        def ask(node: int, state: int) -> bytes | None:
            path: list[int] = []
            while node:
                path.append(drafts[node - 1] & TOKEN_MASK)
                node -= 1 + (drafts[node - 1] >> SKIP_SHIFT)
            if not grammar.accept_tokens(request.request_id, path[::-1]):
                return None
            if not (has_ended := grammar.is_terminated()):
                grammar.fill_bitmask(self.scratch, 0)
            grammar.rollback(len(path))
            if has_ended:
                return None
            mask = self.words.tobytes()
            # Inside a character, a guide tells fewer states apart than the grammar.
            if state != LOST and TRAILING.isdisjoint(automaton.edges[state]):
                if len(kept) == MAX_KEPT_MASKS:
                    kept.clear()
                kept[state] = mask
            return mask

        root = kept.get(cursor.state) or ask(0, cursor.state)
        assert root is not None
        states, masks = {0: cursor.state}, {0: root}
        for node, draft in enumerate(drafts, 1):
            parent, token = node - 1 - (draft >> SKIP_SHIFT), draft & TOKEN_MASK
            if draft < 0 or parent not in masks or not _allows(masks[parent], token):
                continue
            state = LOST
            if token not in stops and (text := spellings[token]):
                state = max(automaton.follow(states[parent], text), LOST)
            states[node] = state
            if mask := kept.get(state) or ask(node, state):
                masks[node] = mask
        return masks
