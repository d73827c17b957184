"""Planned trees, walked by the target's own draws, give the target's distribution."""

import pytest
import torch

from tests.support import DEVICE
from tests.support.trees import random_trees
from tests.verifier.cases import Sampling, kinds_of, random_seeds, settings_of
from tests.verifier.harness import DRAFTS, LENGTH, VOCAB, TableModel, extend, p_value
from vllm.v1.spec_decode.burst.messages import NUM_BINS
from vllm.v1.worker.gpu.spec_decode.burst.planning import grow
from vllm.v1.worker.gpu.spec_decode.burst.tree import paths
from vllm.v1.worker.gpu.spec_decode.burst.verify import (
    Batch,
    Verdict,
    VerifyConfig,
    verify,
)

NODES, TRIALS = 6, 2500


def step(model, sampling, settings, trees, texts, sizes, slots):
    """The verdict for each of `slots`, whose texts have `sizes` tokens."""
    count, is_chain = len(slots), torch.zeros(TRIALS, dtype=torch.bool, device=DEVICE)
    logits, tokens = model.draft[texts[slots]].topk(VOCAB - 1)
    drafts, lengths = tokens.new_zeros(count, NODES - 1), sizes + 12
    requests = grow.Requests(slots, is_chain, lengths, *settings[::4])
    candidates = grow.Candidates(tokens, logits)
    counts = torch.zeros(TRIALS, NUM_BINS, dtype=torch.int32, device=DEVICE)
    stats = grow.PlanStats(slots + 1, counts, counts[0].long(), counts[:, 0].long())
    found = drafts.clone()
    grow.grow_trees(candidates, found, 0 * slots, requests, trees, drafts, stats)

    seen = texts[slots, None].repeat(1, NODES)
    for node in range(1, NODES):
        before = seen.gather(1, trees.parents[slots, node, None].long())[:, 0]
        seen[:, node] = extend(before, drafts[:, node - 1])
    starts = torch.arange(count * NODES + 1, dtype=torch.int32, device=DEVICE)
    ids = torch.cat([drafts[:, :1], drafts], 1).flatten().int()
    positions = (lengths[slots] - 1).repeat_interleave(NODES)
    rows = paths.Rows(slots, *[starts[::NODES].clone()] * 2, positions, ids)
    paths.assign_positions(rows, is_chain, trees)
    alone = Batch(starts, slots.repeat_interleave(NODES), ids, positions)
    scores, kinds = model.target[seen.flatten()], kinds_of([sampling], VOCAB)
    drawn = verify(scores, alone, settings, None, VerifyConfig(1), kinds).tokens[:, 0]
    emission = paths.Emission(slots, 0 * sizes, seen, slots.clone(), slots.clone())
    found = paths.Paths(trees.depths.clone(), slots.int())
    paths.find_accepted_paths(rows, drawn, trees, found, stats.lookup_masks, emission)
    return Verdict(*emission[2:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(top_p=0.8)], ids=["", "top-p"]
)
def test_joint_distribution_equals_enumeration(sampling):
    model, slots = TableModel(seed=0), torch.arange(TRIALS, device=DEVICE)
    settings = settings_of([sampling], random_seeds(TRIALS, 0))
    trees = random_trees([-1] * TRIALS, NODES, 0, DEVICE)
    texts, outputs, sizes = (torch.zeros_like(slots) for _ in range(3))
    lengths = []
    while len(active := slots[sizes < LENGTH]):
        verdict = step(model, sampling, settings, trees, texts, sizes, active)
        lengths.append(verdict.num_sampled.float().mean())
        for depth, tokens in enumerate(verdict.tokens.T[: DRAFTS + 1]):
            counts = (depth < verdict.num_sampled) & (sizes[active] < LENGTH)
            who, tokens = active[counts], tokens[counts]
            texts[who] = extend(texts[who], tokens)
            outputs[who], sizes[who] = outputs[who] * VOCAB + tokens, sizes[who] + 1
    assert p_value(outputs, model.exact(sampling)) > 1e-4
    assert p_value(outputs, TableModel(seed=1).exact(Sampling())) < 1e-12
    chains = model.generate(sampling, "greedy drafts", trials=TRIALS)[1]
    assert lengths[0] > 1.1 * chains.float().mean()
