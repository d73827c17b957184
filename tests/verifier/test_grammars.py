"""A node's mask is the one that vLLM fills at the end of a chain of its ancestors."""

import random
from types import SimpleNamespace

import pytest
import xgrammar

from tests.support.trees import lineage, random_trees
from vllm.v1.core.sched.burst.grammars import NodeMasks
from vllm.v1.spec_decode.burst.messages import SKIP_SHIFT
from vllm.v1.structured_output import ConstraintBounds, StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

VOCABULARY, STOP, NODES = [*"abc", "</s>"], 3, 40


class Manager(StructuredOutputManager):
    """Reasoning lasts until the first b. If that end is implicit, b is content too."""

    def __init__(self, end):
        model = SimpleNamespace(is_diffusion=False, get_vocab_size=VOCABULARY.__len__)
        self.vllm_config = SimpleNamespace(
            num_spec_tokens_for_verification=NODES,
            model_config=model,
            scheduler_config=SimpleNamespace(max_num_seqs=1),
        )
        self._grammar_bitmask, self._full_mask, self.end = None, -1, end
        self.fill_bitmask_parallel_threshold = 128

    def _masked_reasoning_ends(self, request):
        return (STOP,)

    def _get_constraint_bounds(self, request, tokens):
        if self.end is None:
            return ConstraintBounds(0, 0)
        if 1 not in tokens:
            return ConstraintBounds(len(tokens) + 1, len(tokens) + 1)
        after = tokens.index(1) + 1
        return ConstraintBounds(after - (self.end == "implicit"), after)


@pytest.mark.parametrize("end", [None, "explicit", "implicit"])
def test_masks_equal_those_of_chains(end):
    info = xgrammar.TokenizerInfo(VOCABULARY, stop_token_ids=[STOP])
    compiled = xgrammar.GrammarCompiler(info).compile_regex("(a[ab]|b[bc]|c){1,3}")
    grammar = XgrammarGrammar(4, xgrammar.GrammarMatcher(compiled), compiled)
    structured, manager = SimpleNamespace(grammar=grammar), Manager(end)
    request = SimpleNamespace(request_id="r", structured_output_request=structured)
    masks, compared = NodeMasks(manager, 4), []
    masks.guides.follow = lambda request: None
    for seed in range(20):
        parents = random_trees([], NODES, seed, "cpu").parents[0].tolist()
        tokens = random.Random(seed).choices(range(4), [3, 3, 3, 1], k=NODES)
        drafts = [tokens[n] | n - 1 - parents[n] << SKIP_SHIFT for n in range(1, NODES)]
        output = masks.fill([(request, drafts)])
        rows = output.rows[0].items()
        ours = {node: output.grammar_bitmask[row, 0] & 15 for node, row in rows}
        assert grammar.num_processed_tokens == 0
        for node in range(NODES):
            path = [tokens[n] for n in lineage(parents, node)[1:]]
            chain = (
                manager.grammar_bitmask({"r": request}, ["r"], {"r": path})[:, 0] & 15
            )
            if all(mask >> t & 1 for mask, t in zip(chain, path, strict=False)):
                compared.append(ours.get(node, 15))
                assert compared[-1] == chain[len(path)]
    assert len(compared) > 100 and len(set(compared)) > 4
