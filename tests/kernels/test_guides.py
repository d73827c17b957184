"""A tree that is grown along a guide obeys its grammar, and has what that forces."""

import json

import pytest
import torch

from tests.kernels.test_tree import PLANNERS, empty_stats, plan_inputs, texts_of
from tests.support import DEVICE
from tests.support.grammars import SAMPLE, SCHEMA, VOCAB, Grammars, allowed_after
from vllm.v1.worker.gpu.spec_decode.burst.planning.guides import Guides

NODES, NUM_SAMPLED = 24, 7


def no_guides(device=DEVICE):
    texts = torch.zeros(3, 128, dtype=torch.int32, device=device)
    return Guides(texts, VOCAB, device)


@pytest.fixture(scope="module")
def grammars():
    return Grammars()


def guided_step(grammars, text, inputs):
    """Slots 2 and 0 have just written the end of `text`, unseen by the host."""
    tokens, guides, stats = grammars.tokenizer.encode(text), no_guides(), empty_stats()
    requests = [grammars.request(name, json=SCHEMA) for name in "ab"]
    for request in requests:
        grammars.write(request, tokens[:-NUM_SAMPLED])
    grammars.node_masks.guides.sent.clear()  # This runner is new.
    output = grammars.node_masks.fill([(request, []) for request in requests])
    guides.update(output.guides, {"a": 2, "b": 0})
    guides.tensors.texts[:, 1 : len(tokens) + 1] = torch.tensor(tokens)
    inputs[3].lengths.fill_(len(tokens) + 1)
    stats.num_sampled.fill_(min(NUM_SAMPLED, len(tokens)))
    grammars.write(requests[0], tokens[-NUM_SAMPLED:])
    return requests[0], stats, guides


def random_inputs(grammars, seed, by_parent=False):
    """Candidates are drawn from the tokens of JSON, so that some are allowed."""
    candidates, found, *_ = inputs = plan_inputs(
        seed, 5, 15, NODES, by_parent=by_parent
    )
    usual = set(grammars.tokenizer.encode(json.dumps(SAMPLE, indent=1)))
    usual = torch.tensor(sorted(usual), device=DEVICE)[torch.randperm(len(usual))]
    candidates.tokens.copy_(usual[candidates.tokens])
    found.copy_(usual[found])
    return inputs


@pytest.mark.parametrize(
    ("end", "by_parent"), [(1, False), (14, True), (22, False), (47, True), (-9, False)]
)
def test_planner_equals_reference_and_obeys_the_grammar(grammars, end, by_parent):
    text, results = json.dumps(SAMPLE | {"name": "red"}, indent=1)[:end], []
    for run in PLANNERS:
        inputs = random_inputs(grammars, end, by_parent)
        request, stats, guides = guided_step(grammars, text, inputs)
        run(*inputs, stats, None, guides)
        parts = *inputs[4][:4], inputs[5], *stats, guides.tensors.habits
        results.append([part.tolist() for part in parts])
        for path in texts_of(inputs, 0) + texts_of(inputs, 1):
            assert path[-1] in allowed_after(request, path[:-1])
    assert results[0] == results[1]


@pytest.mark.parametrize("run", PLANNERS)
def test_forced_text_and_indentation_need_no_draft(grammars, run):
    inputs = random_inputs(grammars, 0)
    inputs[0].scores.fill_(-torch.inf), inputs[2].zero_()
    _, stats, guides = guided_step(grammars, '{\n "name": "",\n "tags": [],', inputs)
    run(*inputs, stats, None, guides)
    texts = map(grammars.tokenizer.decode, map(list, texts_of(inputs, 0)))
    assert any(text.endswith('"size": {"width":') for text in texts)
    assert (guides.tensors.habits[2] >= 0).sum() >= 3


@pytest.mark.parametrize("run", PLANNERS)
def test_a_step_with_no_grammar_is_planned_as_with_no_guides(grammars, run):
    inputs, plain = random_inputs(grammars, 1), random_inputs(grammars, 1)
    _, stats, guides = guided_step(grammars, '{"name":', inputs)
    guides.update(None, {})
    run(*inputs, stats, None, guides)
    run(*plain[:3], inputs[3], *plain[4:], empty_stats())
    assert inputs[5].equal(plain[5]) and inputs[4].parents.equal(plain[4].parents)


def test_a_slots_next_request_inherits_no_habit(grammars):
    _, _, guides = guided_step(grammars, '{"name":', random_inputs(grammars, 0))
    guides.tensors.habits.fill_(7)
    requests = [(grammars.request(name, json=SCHEMA), []) for name in "ac"]
    guides.update(grammars.node_masks.fill(requests).guides, {"a": 2, "c": 0})
    assert guides.tensors.habits.amax(1).tolist() == [-1, 7, 7]
