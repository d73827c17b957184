"""The kernels that plan trees with no draft model."""

import pytest
import torch

from tests.kernels.test_tree import empty_stats
from tests.support import DEVICE
from tests.support.trees import lineage, random_trees
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import Requests
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import Texts
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval import (
    branches,
    corpus,
    matches,
    successors,
)

VOCAB, SLOTS, ANY_LENGTH = 9000, [2, 0, 1], matches.MatchLengths(1, 16)
ADDERS = [corpus.add_reply_triton, corpus.add_reply_reference]
FINDERS = [matches.find_matches_triton, matches.find_matches_reference]
LEARNERS = [successors.learn_successors_triton, successors.learn_successors_reference]
GROWERS = [branches.grow_branches_triton, branches.grow_branches_reference]


def make_texts(*by_slot, device=DEVICE):
    """The rest of each row holds an earlier request's tokens."""
    tokens = torch.ones(3, 1500, dtype=torch.int32)
    for row, text in zip(tokens, by_slot, strict=True):
        row[: len(text)] = torch.as_tensor(text)
    lengths = torch.tensor([len(text) for text in by_slot]).int()
    parts = tokens, lengths, torch.tensor(SLOTS), torch.ones(3).int()
    return Texts(*(x.to(device) for x in parts))


def random_texts(device=DEVICE):
    torch.manual_seed(0)
    texts = torch.randint(5, (1300,)), torch.randint(5, (1,)), torch.randint(9, (60,))
    return make_texts(*texts, device=device)


def make_corpus(texts, add=corpus.add_reply_reference, capacity=1400):
    """Slots 0 and 1 have one tenant. The third reply overwrites part of the first."""
    replies = corpus.Corpus.allocate(capacity, 3, texts.slots.device)
    for slot, salt in enumerate([None, None, "other"]):
        replies.assign(slot, salt)
    for slot, start in (0, 4), (1, 1), (2, 12), (0, 1200), (2, 0):
        add(replies, texts.tokens, texts.lengths, slot, start)
    return replies


def make_rows(seed, dtype=torch.float32, device=DEVICE):
    """Tokens repeat, share an entry, or are placeholders. One row has two finite."""
    torch.manual_seed(seed)
    logits = torch.randn(9, VOCAB)
    logits[:, :9] += 8 + 2 * torch.randn(9, 9)
    logits[1, 8500], logits[2, 20], logits[4, 2:] = 12, torch.nan, -torch.inf
    input_ids = torch.tensor([7, 7, 3, 1, 2, 3, 4, 2049, 0, -1, 4]).int()
    slots, nodes = torch.tensor([2] * 6 + [0] * 3), torch.tensor([*range(6), 0, 1, 2])
    parts = logits.to(dtype), slots, nodes.int(), torch.arange(2, 11), input_ids
    return successors.ScoredRows(*(x.to(device) for x in parts))


def make_table(learn=successors.learn_successors_reference, device=DEVICE):
    table = successors.SuccessorTable.allocate(3, device)
    for seed in range(2):
        learn(make_rows(seed, device=device), table)
    return table


def grow_inputs(texts, replies, table, nodes):
    """The request in slot 0 samples, and the one in slot 1 needs a chain."""
    device = texts.slots.device
    found = matches.find_matches_reference(texts, replies, ANY_LENGTH, 0)
    settings = [False, True, False], [0.7, 0, 0], [3, 4, 5]
    is_chain, *sampling = (torch.tensor(x, device=device) for x in settings)
    return (
        branches.Findings(found, texts.tokens, replies and replies.tokens, table),
        Requests(texts.slots, is_chain, texts.lengths, *sampling),
        random_trees([-1] * 3, nodes, 0, device),
        torch.zeros(3, nodes - 1, dtype=torch.int64, device=device),
        empty_stats(device),
        VOCAB,
    )


def paths_of(inputs, request):
    _, _, trees, out, *_ = inputs
    parents, tokens = trees.parents[SLOTS[request]].tolist(), out[request].tolist()
    lines = [lineage(parents, node) for node in range(len(parents))]
    assert trees.depths[SLOTS[request]].tolist() == [len(line) - 1 for line in lines]
    bits = [sum(1 << node for node in line) for line in lines]
    assert trees.ancestors[SLOTS[request]].tolist() == bits
    return [tuple(tokens[node - 1] for node in line[1:]) for line in lines[1:]]


@pytest.mark.parametrize("capacity", [1400, 40])
def test_the_corpus_equals_its_reference(capacity):
    ours, expected = (make_corpus(random_texts(), add, capacity) for add in ADDERS)
    assert all(map(torch.equal, ours, expected))
    assert (expected.tokens >= 0).sum() > capacity * 0.9


@pytest.mark.parametrize("lengths", [ANY_LENGTH, matches.MatchLengths(2, 3)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_matches_equal_their_reference(lengths, is_shared):
    texts = random_texts()
    replies = make_corpus(texts) if is_shared else None
    ours, expected = (find(texts, replies, lengths, 1300) for find in FINDERS)
    assert ours.equal(expected) and expected[1].count_nonzero() > 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_successors_equal_their_reference(dtype):
    tables = [successors.SuccessorTable.allocate(3, DEVICE) for _ in LEARNERS]
    for seed in range(2):
        for learn, table in zip(LEARNERS, tables, strict=True):
            learn(make_rows(seed, dtype), table)
    ours, expected = tables
    assert ours.keys.equal(expected.keys) and ours.tokens.equal(expected.tokens)
    torch.testing.assert_close(ours.probs, expected.probs, atol=2e-3, rtol=0)
    known = [keys[keys >= 0].tolist() for keys in ours.keys]
    assert known == [[0, 4, 0], [], [1, 2, 3, 4, 0]]
    assert 8500 in successors.read_entry(ours, 2, 1, 1)
    assert set(successors.read_entry(ours, 2, 4, 4)) == {0, 1}


@pytest.mark.parametrize(("nodes", "is_shared"), [(33, True), (20, False), (2, False)])
def test_trees_equal_their_reference(nodes, is_shared):
    texts, table, results = random_texts(), make_table(), []
    for grow in GROWERS:
        inputs = grow_inputs(
            texts, make_corpus(texts) if is_shared else None, table, nodes
        )
        grow(*inputs)
        paths = [paths_of(inputs, request) for request in range(3)]
        assert all(len(set(each)) == nodes - 1 for each in paths)
        assert len(paths[2][-1]) == nodes - 1
        results.append((paths, [x.tolist() for x in inputs[4][:4]]))
    assert results[0] == results[1]


@pytest.mark.parametrize("grow", GROWERS)
def test_each_match_is_a_branch_and_a_new_token_gets_its_successors(grow):
    text = [50, 51, 52, 60, 61, 62, 9, 51, 52, 70, 71, 72, 50, 51, 52]
    table = make_table()
    inputs = grow_inputs(make_texts([30, 31, 4], [5], text), None, table, 21)
    grow(*inputs)
    repeating, fresh = paths_of(inputs, 0), paths_of(inputs, 1)
    assert repeating[0] == (60,) and {(60, 61, 62), (70, 71)} <= set(repeating)
    likeliest = [*successors.read_entry(table, 0, 4, 4)][:2]
    assert {(token,) for token in likeliest} <= set(fresh)
