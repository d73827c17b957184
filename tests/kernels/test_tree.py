from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.test_processors import penalties_of
from tests.support import DEVICE
from tests.support.trees import lineage, random_trees
from vllm.v1.spec_decode.burst.messages import NUM_BINS
from vllm.v1.worker.gpu.spec_decode.burst.planning import allot, grow
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    CHILDREN,
    NOISE_WEIGHT,
    SHARPNESS,
)
from vllm.v1.worker.gpu.spec_decode.burst.tree import moves, paths
from vllm.v1.worker.gpu.spec_decode.burst.verify import noise

PLANNERS = [grow.grow_trees_triton, grow.grow_trees_reference]


def plan_inputs(seed, depth, count, nodes, device=DEVICE, by_parent=False):
    """A greedy request with a match, a sampled one with none, and one with a chain."""
    torch.manual_seed(seed)
    tokens = torch.rand(3, depth, 20).topk(count).indices
    found = torch.randint(20, (3, nodes - 1))
    parents = [CHILDREN.value] if by_parent else []
    candidates = tokens, 2 * torch.randn(3, depth, *parents, count)
    requests = [2, 0, 1], [False, True, False], [40, 5, 9], [0.7, 0, 0], [3, 4, 5]
    return (
        grow.Candidates(*(x.to(device) for x in candidates)),
        found.to(device),
        torch.tensor([6, 0, 3], device=device),
        grow.Requests(*(torch.tensor(x, device=device) for x in requests)),
        random_trees([-1] * 3, nodes, seed, device),
        torch.full_like(found, -7, device=device),
    )


def empty_stats(device=DEVICE):
    prob_histogram, masks = (
        torch.zeros(NUM_BINS + 3, device=device).long().split(NUM_BINS)
    )
    counts = torch.zeros(3, NUM_BINS, dtype=torch.int32, device=device)
    return grow.PlanStats(counts[:, 0] + 1, counts, prob_histogram, masks)


def plan_penalties(device=DEVICE):
    return penalties_of([(1.3, 0.4, 0.7), (1, 0, 0), (0.8, 0, 1.5)], 20, device)


def texts_of(inputs, request):
    *_, requests, trees, out = inputs
    parents, tokens = (
        trees.parents[requests.slots[request]].tolist(),
        out[request].tolist(),
    )
    lines = (lineage(parents, node)[1:] for node in range(1, len(parents)))
    return [tuple(tokens[node - 1] for node in line) for line in lines]


@pytest.mark.parametrize(
    ("depth", "count", "nodes"), [(7, 15, 33), (3, 4, 63), (1, 2, 6), (2, 15, 2)]
)
@pytest.mark.parametrize("by_parent", [False, True])
@pytest.mark.parametrize("penalized", [False, True])
def test_planner_equals_reference(depth, count, nodes, by_parent, penalized):
    results = []
    for run in PLANNERS:
        inputs = plan_inputs(nodes, depth, count, nodes, by_parent=by_parent)
        run(*inputs, stats := empty_stats(), plan_penalties() if penalized else None)
        results.append([part.tolist() for part in (*inputs[4][:4], inputs[5], *stats)])
        assert (
            stats.prob_histogram.equal(stats.counts.sum(0))
            and stats.prob_histogram[-1] == 3 * nodes - 3
        )
        assert all(len(set(texts_of(inputs, r))) == nodes - 1 for r in (0, 1))
        assert set(inputs[5][2].tolist()) == {-7}
        assert inputs[4].depths[1].tolist() == list(range(nodes))
    assert results[0] == results[1]


def test_a_tree_holds_the_likeliest_prefixes_under_the_targets_noise():
    candidates, _, _, requests, *_ = inputs = plan_inputs(0, 3, 5, 21)
    grow.grow_trees_reference(*inputs, empty_stats())
    tokens, positions = candidates.tokens[1], torch.arange(39, 42, device=DEVICE)
    gumbels = noise.gumbel(requests.seeds[0], positions[:, None], tokens, False)
    scores = candidates.scores[1] + NOISE_WEIGHT.value * 0.7 * gumbels
    chances = (SHARPNESS.value * scores).softmax(1).tolist()
    everything = {(): 1.0}
    for depth, row in enumerate(tokens.tolist()):
        for text in [text for text in everything if len(text) == depth]:
            for token, chance in zip(row, chances[depth], strict=True):
                everything[*text, token] = everything[text] * chance
    assert texts_of(inputs, 1) == sorted(everything, key=everything.get)[::-1][1:21]


@pytest.mark.parametrize("run", PLANNERS)
def test_a_penalty_counts_the_text_and_a_nodes_own_ancestors(run):
    """Each position has the same candidates, of which the output already has one."""
    candidates, _, matches, *_ = inputs = plan_inputs(0, 3, 4, 16)
    candidates.tokens[:] = torch.arange(4, device=DEVICE)
    candidates.scores.copy_(-0.1 * candidates.tokens)
    penalties = penalties_of([(1, 0, 50)] * 3, 20, DEVICE)
    penalties.output_counts.zero_()[:, 0] = 1
    run(*inputs[:2], 0 * matches, *inputs[3:], empty_stats(), penalties)
    orders = {text for n in (1, 2, 3) for text in permutations((1, 2, 3), n)}
    assert set(texts_of(inputs, 0)) == set(texts_of(inputs, 1)) == orders


@pytest.mark.parametrize("run", PLANNERS)
def test_candidates_that_are_all_masked_have_no_chance(run):
    candidates, _, matches, *_ = inputs = plan_inputs(0, 2, 4, 9)
    candidates.scores[:, 1] = -torch.inf
    run(*inputs[:2], 0 * matches, *inputs[3:], stats := empty_stats())
    assert stats.counts[2, -2] == 4


@pytest.mark.parametrize("run", PLANNERS)
def test_a_long_match_runs_past_the_draft_even_if_that_is_nan(run):
    candidates, found, matches, *_ = inputs = plan_inputs(0, 2, 15, 17)
    candidates.scores.fill_(torch.nan)
    matches.fill_(19)
    run(*inputs, empty_stats())
    assert tuple(found[0, :8].tolist()) in texts_of(inputs, 0)


def path_inputs(seed, device=DEVICE):
    """A whole tree, a prefill, a cut tree, and another whole one."""
    torch.manual_seed(seed)
    trees = random_trees([-1] * 4, 12, seed, device)
    counts, scored = torch.tensor([[0, 12, 5, 7, 12], [0, 12, 1, 7, 12]]).int()
    slots, tokens = torch.tensor([3, 0, 2, 1]), torch.arange(100, 136).int()
    starts = counts.cumsum(0).int(), scored.cumsum(0).int()
    rows = paths.Rows(
        *(x.to(device) for x in (slots, *starts, tokens.long() - 60, tokens))
    )
    # Each node's target wants one of the next few nodes, which may be its child.
    scored_rows = torch.tensor([*range(12), *range(16, 36)])
    drawn = (tokens[scored_rows] + torch.randint(1, 3, (32,))).to(device)
    buffers = trees.depths.new_zeros(4, 12), trees.depths.new_full((4,), -7)
    return rows, drawn, trees, paths.Paths(*buffers)


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_from_rows_to_trees_and_back(seed):
    results = []
    for kind in ("triton", "reference"):
        rows, drawn, trees, found = path_inputs(seed)
        getattr(paths, f"assign_positions_{kind}")(rows, trees)
        assert trees.slots.tolist() == [3, -1, 2, 1]
        assert rows.positions[:12].equal(40 + trees.depths[3].long())
        getattr(paths, f"find_accepted_paths_{kind}")(
            rows, drawn, trees, found, rows.slots.long() * 0
        )
        assert rows.positions.tolist() == list(range(40, 76))

        slots = torch.randperm(40)[:36].to(DEVICE)
        caches = torch.randn(2, 10, 4, 3, 700).to(DEVICE).transpose(2, 3)
        matrix = torch.arange(100, 136, device=DEVICE)[:, None].repeat(1, 5)
        caches[:, slots // 4, :, slots % 4] = matrix[:, :1, None, None].float()
        move = getattr(moves, f"move_{kind}")
        move(moves.Movable(list(caches)), rows.query_starts, slots, found)
        move(moves.Movable.of_rows(matrix), rows.query_starts, None, found)
        kept = rows.input_ids >= 0
        for moved in (matrix, caches[:, slots // 4, :, slots % 4].flatten(1)):
            assert (moved[kept] == rows.input_ids[kept, None]).all()
        results.append([part.tolist() for part in (*found, rows.input_ids)])
    assert results[0] == results[1]


def empty_emission(rows):
    """The second request is amid its prefill, and the third ends its own."""
    lengths = rows.query_starts.new_tensor([[52, 57, 64, 76], [58, 64, 58, 40]])
    counts = lengths.new_full((2, 4), -7)
    return paths.Emission(*lengths, rows.positions.new_full((4, 12), -7), *counts)


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_a_path_as_the_verdict(seed):
    results = []
    for kind in ("triton", "reference"):
        rows, drawn, trees, found = path_inputs(seed)
        paths.assign_positions(rows, trees)
        emission, masks = empty_emission(rows), rows.positions.new_full((4,), 0xAAA)
        getattr(paths, f"find_accepted_paths_{kind}")(
            rows, drawn, trees, found, masks, emission
        )
        path = found.nodes[0, : found.lengths[0]].long()
        assert emission.tokens[0, : len(path)].equal(drawn[path].long())
        assert (emission.tokens >= 0).sum(1).tolist() == emission.num_sampled.tolist()
        assert (emission.num_sampled + emission.num_rejected).tolist() == [12, 0, 7, 12]
        assert emission.num_sampled[2] == 1  # Its drafts are placeholders.
        odd = sum(node % 2 << depth for depth, node in enumerate(path.tolist()))
        assert masks[3] == odd + (len(path) > 1 and path[1] != 1)
        results.append([x.tolist() for x in (*emission, *found, masks, rows.positions)])
    assert results[0] == results[1]


def allot_inputs(bins, limits, device=DEVICE):
    """Slots run against the order of requests, each of which has one other row."""
    counts = (bins[:, :, None] <= torch.arange(NUM_BINS)).sum(1).int().flip(0)
    parts = (
        torch.arange(len(limits)).flip(0),
        limits.int(),
        0 * limits.int() + 1,
        counts,
    )
    return allot.AllotInputs(*(part.to(device) for part in parts))


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([2, 9, 150]), st.floats(0, 1))
def test_the_likeliest_nodes_of_the_batch_are_verified(seed, requests, share):
    torch.manual_seed(seed)
    bins = torch.randint(NUM_BINS, (requests, 20)).sort().values
    limits = torch.randint(21, (requests,))
    drafts, results = int(share * limits.sum()), []
    for run in (allot.allot_triton, allot.allot_reference):
        starts = torch.zeros(2, requests + 1, dtype=torch.int32, device=DEVICE)
        run(allot_inputs(bins, limits), drafts, *starts)
        results.append(starts.tolist())
    given = torch.tensor(results[0][1]).diff() - 1
    offered, taken = (bins[torch.arange(20) < n[:, None]] for n in (limits, given))
    assert taken.sort().values.equal(offered.sort().values[:drafts])
    assert results[0] == results[1] and (given <= limits).all()
