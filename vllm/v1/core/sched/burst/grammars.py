"""Fills a grammar's mask for each node of a tree, while the target runs on it."""

import numpy as np
import torch

from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.request import Request
from vllm.v1.spec_decode.burst.messages import SKIP_SHIFT
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.utils import allocate_token_bitmask


def _children(drafts: list[int]) -> list[list[tuple[int, int]]]:
    """Give each node's children, with their tokens. A draft of -1 is no child."""
    children: list[list[tuple[int, int]]] = [[] for _ in range(len(drafts) + 1)]
    for previous, draft in enumerate(drafts):
        if draft >= 0:
            skipped, token = divmod(draft, 1 << SKIP_SHIFT)
            children[previous - skipped].append((previous + 1, token))
    return children


class NodeMasks:
    def __init__(self, manager: StructuredOutputManager, vocab_size: int):
        self.manager, self.vocab_size = manager, vocab_size
        self.masks = allocate_token_bitmask(1, vocab_size)

    def fill(self, trees: list[tuple[Request, list[int]]]) -> GrammarOutput:
        """The result names a request once for each of its nodes, the root included."""
        req_ids = [r.request_id for r, drafts in trees for _ in range(len(drafts) + 1)]
        if len(req_ids) > len(self.masks):
            self.masks = allocate_token_bitmask(2 * len(req_ids), self.vocab_size)
        first, words = 0, self.masks.numpy()[: len(req_ids)]
        words.fill(-1)
        for request, drafts in trees:
            self._fill_tree(
                request, drafts, self.masks[first : first + len(drafts) + 1]
            )
            first += len(drafts) + 1
        return GrammarOutput(req_ids, words)

    def _fill_tree(
        self, request: Request, drafts: list[int], masks: torch.Tensor
    ) -> None:
        """Walk depth first, but not below a token that its parent's mask forbids."""
        assert request.structured_output_request is not None
        grammar, manager = request.structured_output_request.grammar, self.manager
        assert isinstance(grammar, StructuredOutputGrammar)
        children, words = _children(drafts), masks.numpy().view(np.uint32)

        def visit(node: int, path: list[int], is_reasoning: bool) -> None:
            if is_reasoning:
                for token in manager._masked_reasoning_ends(request):
                    words[node, token >> 5] &= ~np.uint32(1 << token % 32)
            elif grammar.is_terminated():
                return
            else:
                grammar.fill_bitmask(masks, node)
            for child, token in children[node]:
                if not int(words[node, token >> 5]) >> token % 32 & 1:
                    continue
                longer, first_fed, first_masked = [*path, token], 0, 0
                if is_reasoning:
                    bounds = manager._get_constraint_bounds(request, longer)
                    first_fed, first_masked = bounds
                if first_fed >= len(longer):
                    visit(child, longer, first_masked > len(longer))
                elif grammar.accept_tokens(request.request_id, [token]):
                    visit(child, longer, False)
                    grammar.rollback(1)

        visit(0, [], manager._get_constraint_bounds(request, ()).constraint_start > 0)
