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
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.history import History
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import (
    Penalties,
    penalize_rows,
)

pytestmark = pytest.mark.slow
NODES, TRIALS = 6, 2500
PLAUSIBLE, IMPOSSIBLE = 1e-4, 1e-12
REPETITION, FREQUENCY, PRESENCE = 1.6, 0.5, 1.0
PROMPT_TOKEN = 2


def count_tokens(texts):
    """Give [texts, VOCAB]: how often each text has each token."""
    places = (VOCAB + 1) ** torch.arange(LENGTH + DRAFTS, device=DEVICE)
    digits = texts[:, None] // places % (VOCAB + 1)
    return torch.nn.functional.one_hot(digits, VOCAB + 1).sum(1)[:, 1:]


def with_penalties(model):
    """Give the model whose logits are those of `model` under the penalties."""
    penalized, x = TableModel(seed=0), model.target
    counts = count_tokens(torch.arange(len(x), device=DEVICE))
    repeats = (counts > 0) | (torch.arange(VOCAB, device=DEVICE) == PROMPT_TOKEN)
    x = torch.minimum(x / REPETITION, x * REPETITION).where(repeats, x)
    penalized.target = x - FREQUENCY * counts - PRESENCE * counts.sign()
    return penalized


class TreeDecoding:
    """Each trial is a request, with a slot of its own."""

    def __init__(self, model, sampling, penalized=False):
        self.model, self.sampling, self.penalized = model, sampling, penalized
        self.settings = settings_of([sampling], random_seeds(TRIALS, 0))
        self.trees = random_trees([-1] * TRIALS, NODES, 0, DEVICE)
        self.texts = torch.zeros(TRIALS, dtype=torch.int64, device=DEVICE)
        self.sizes = self.texts.clone()

    def generate(self):
        """Give each trial's output, and the mean length of the first step."""
        slots, texts, sizes = (
            torch.arange(TRIALS, device=DEVICE),
            self.texts,
            self.sizes,
        )
        outputs, lengths = torch.zeros_like(slots), []
        while len(active := slots[sizes < LENGTH]):
            verdict = self.step(active)
            lengths.append(verdict.num_sampled.float().mean())
            for depth, tokens in enumerate(verdict.tokens.T[: DRAFTS + 1]):
                counts = (depth < verdict.num_sampled) & (sizes[active] < LENGTH)
                who, tokens = active[counts], tokens[counts]
                texts[who] = extend(texts[who], tokens)
                outputs[who], sizes[who] = outputs[who] * VOCAB + tokens, sizes[who] + 1
        return outputs, lengths[0]

    def penalties(self):
        settings = torch.tensor([REPETITION, FREQUENCY, PRESENCE], device=DEVICE)
        counts = count_tokens(self.texts).int().contiguous()
        prompts = counts.new_full((TRIALS, 1), 1 << PROMPT_TOKEN)
        return Penalties(settings.repeat(TRIALS, 1), prompts, counts)

    def parents_in_history(self):
        return self.trees.parents

    def step(self, slots):
        model, settings, trees, count = (
            self.model,
            self.settings,
            self.trees,
            len(slots),
        )
        logits, tokens = model.draft[self.texts[slots]].topk(VOCAB - 1)
        drafts, lengths = tokens.new_zeros(count, NODES - 1), self.sizes + 12
        requests = grow.Requests(slots, lengths < 0, lengths, *settings[::4])
        sources = grow.Candidates(tokens, logits), drafts.clone(), 0 * slots
        counts = torch.zeros(TRIALS, NUM_BINS, dtype=torch.int32, device=DEVICE)
        stats = grow.PlanStats(slots + 1, counts, counts[0].long(), counts[:, 0].long())
        grow.grow_trees(*sources, requests, trees, drafts, stats)

        seen = self.texts[slots, None].repeat(1, NODES)
        for node in range(1, NODES):
            before = seen.gather(1, trees.parents[slots, node, None].long())[:, 0]
            seen[:, node] = extend(before, drafts[:, node - 1])
        starts = torch.arange(count * NODES + 1, dtype=torch.int32, device=DEVICE)
        ids = torch.cat([drafts[:, :1], drafts], 1).flatten().int()
        positions = (lengths[slots] - 1).repeat_interleave(NODES)
        rows = paths.Rows(slots, *[starts[::NODES].clone()] * 2, positions, ids)
        paths.assign_positions(rows, trees)
        alone = Batch(starts, slots.repeat_interleave(NODES), ids, positions)
        scores, kinds = model.target[seen.flatten()], kinds_of([self.sampling], VOCAB)
        if self.penalized:  # They read counts of the accepted tokens, and not the text.
            places = alone.slots, starts[:-1] % NODES, starts[:-1].long(), ids
            shapes = self.parents_in_history(), trees.depths
            history = History(*places, *shapes, counts, lengths, NODES, NUM_BINS)
            penalize_rows(scores, scores, history, self.penalties())
        drawn = verify(scores, alone, settings, None, VerifyConfig(1), kinds).tokens[
            :, 0
        ]
        emission = paths.Emission(
            slots, 0 * lengths, seen, slots.clone(), slots.clone()
        )
        found = paths.Paths(trees.depths.clone(), slots.int())
        paths.find_accepted_paths(
            rows, drawn, trees, found, stats.lookup_masks, emission
        )
        return Verdict(*emission[2:])


class HistoryOfTheEarlierRows(TreeDecoding):
    """Has the fault of treating a tree's rows as a chain, as vLLM's processors do."""

    def parents_in_history(self):
        earlier = (torch.arange(NODES, device=DEVICE) - 1).clamp(min=0)
        return earlier.int().repeat(TRIALS, 1)


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(top_p=0.8)], ids=["", "top-p"]
)
def test_joint_distribution_equals_enumeration(sampling):
    model = TableModel(seed=0)
    outputs, length = TreeDecoding(model, sampling).generate()
    assert p_value(outputs, model.exact(sampling)) > PLAUSIBLE
    assert p_value(outputs, TableModel(seed=1).exact(Sampling())) < IMPOSSIBLE
    chains = model.generate(sampling, "greedy drafts", trials=TRIALS)[1]
    assert length > 1.1 * chains.float().mean()


def test_penalties_in_trees():
    model, sampling = TableModel(seed=0), Sampling(0.9, top_k=3, top_p=0.95)
    outputs, length = TreeDecoding(model, sampling, penalized=True).generate()
    assert p_value(outputs, with_penalties(model).exact(sampling)) > PLAUSIBLE
    assert p_value(outputs, model.exact(sampling)) < IMPOSSIBLE
    assert length > 1.5


def test_penalties_by_the_earlier_rows_are_noticed():
    """With no filter every output is possible, so only their frequencies can tell."""
    model = TableModel(seed=0)
    outputs, _ = HistoryOfTheEarlierRows(model, Sampling(), penalized=True).generate()
    assert p_value(outputs, with_penalties(model).exact(Sampling())) < IMPOSSIBLE
