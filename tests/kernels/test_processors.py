"""A node is processed as vLLM processes the last row of a chain of its ancestors."""

import random
from itertools import accumulate, chain

import pytest
import torch

from tests.support import DEVICE
from tests.support.trees import lineage, random_trees
from vllm.v1.worker.gpu.sample.bad_words import apply_bad_words
from vllm.v1.worker.gpu.sample.penalties import apply_penalties
from vllm.v1.worker.gpu.sample.thinking_budget import apply_thinking_budget
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors import (
    bad_words,
    penalties,
    thinking,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.history import History

NODES, VOCAB = 9, penalties.CHUNK + 100
# Texts have few tokens, so that they repeat. One is in a second chunk, and one has
# the sign bit of a word of the prompt's mask.
A, B, C = TOKENS = 0, 31, VOCAB - 1
# By slot. The second text is shorter than a marker.
PROMPT_LENS, LENGTHS = [4, 1, 3], [9, 1, 4]
# These open reasoning, close it, and are forced.
MARKERS = [([A], [B], [B]), ([A, B], [C, C], [B, A, B, C, C])]


def ints(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def penalties_of(settings, vocab, device):
    generator, slots = torch.Generator().manual_seed(0), len(settings)
    bits = torch.randint(-(2**31), 2**31, (slots, -(-vocab // 32)), generator=generator)
    counts = torch.randint(-3, 3, (slots, vocab), generator=generator).clamp(min=0)
    tensors = torch.tensor(settings).float(), bits.int(), counts.int()
    return penalties.Penalties(*(x.to(device) for x in tensors))


def bad_words_of(lists, device):
    def table(rows):
        return ints([row + [0] * (600 - len(row)) for row in rows], device)

    return bad_words.BadWords(
        table([list(chain(*words)) for words in lists]),
        table([[0, *accumulate(map(len, words))] for words in lists]),
        ints([len(words) for words in lists], device),
        ints(PROMPT_LENS, device),
    )


class Step:
    """A whole tree, a prefill of three tokens, and a tree that was cut."""

    def __init__(self, seed, device=DEVICE):
        choose = random.Random(seed).choices
        trees = random_trees([-1] * 2, NODES, seed, device)
        slots, nodes = [2] * NODES + [1] + [0] * 6, [*range(NODES), 0, *range(6)]
        row_tokens = [*range(NODES), *range(NODES + 2, NODES + 9)]
        input_ids = choose(TOKENS, k=NODES + 9)
        self.history = History(
            ints(slots, device).long(),
            ints(nodes, device),
            ints(row_tokens, device).long(),
            ints(input_ids, device),
            trees.parents,
            trees.depths,
            ints([choose(TOKENS, k=12) for _ in LENGTHS], device),
            ints(LENGTHS, device),
            NODES,
            12,
        )
        generator = torch.Generator().manual_seed(seed)
        self.logits = torch.randn(len(slots), VOCAB, generator=generator).to(device)

        # For vLLM, each row is the last of a chain of its own.
        rows = [
            (slot, depth, input_ids[at - node + ancestor])
            for slot, node, at in zip(slots, nodes, row_tokens, strict=True)
            for depth, ancestor in enumerate(
                lineage(trees.parents[slot].tolist(), node)
            )
        ]
        self.slots, self.depths, self.input_ids = ints(rows, device).T.contiguous()
        self.owners = (self.depths == 0).cumsum(0) - 1

    def by_vllm(self, process):
        chains = self.logits[self.owners]
        process(chains)
        return chains[self.depths.roll(-1) == 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_penalties(dtype):
    step = Step(0)
    source = torch.nn.functional.pad(step.logits.to(dtype), (0, 4))[:, :VOCAB]
    source[:, 5] = -torch.inf
    step.logits = source.float().contiguous()
    state = penalties_of([(1, 0.3, -0.5), (1, 0, 0), (1.3, 0.4, 0.7)], VOCAB, DEVICE)
    state.output_counts[:, TOKENS], state.prompt_bits[2, 0] = 0, -(2**31)
    rows = step.slots, step.input_ids, step.depths
    expected = step.by_vllm(
        lambda x: apply_penalties(x, *rows, *state.settings.T.contiguous(), *state[1:])
    )
    for run in penalties.penalize_rows_triton, penalties.penalize_rows_reference:
        run(source, out := torch.empty_like(expected), step.history, state)
        torch.testing.assert_close(out, expected)
        run(in_place := step.logits.clone(), in_place, step.history, state)
        torch.testing.assert_close(in_place, expected)


@pytest.mark.parametrize("seed", range(3))
def test_bad_words(seed):
    step, choose = Step(seed), random.Random(seed).choices
    history, unmatched = step.history, [[7, 8]] * bad_words.WORDS.value
    words = [[*choose(TOKENS, k=n % 4), 100 + n] for n in range(12)]
    state = bad_words_of([words, [], words], DEVICE)
    texts = history.texts, state.prompt_lens, history.lengths
    expected = step.by_vllm(
        lambda x: apply_bad_words(
            x, step.slots, *state[:3], *texts, step.input_ids, step.depths, len(words)
        )
    )
    assert len(expected.isinf().unique(dim=0)) > 3
    state = bad_words_of([words, [], unmatched + words], DEVICE)
    for run in bad_words.mask_bad_words_triton, bad_words.mask_bad_words_reference:
        run(out := step.logits.clone(), history, state)
        assert out.equal(expected)


@pytest.mark.parametrize("markers", MARKERS, ids=["one token", "several"])
def test_thinking_budget(markers):
    markers, forced = [ints(marker) for marker in markers], []
    for seed in range(4):
        step, budgets = Step(seed), ints([2, seed % 2 - 1, 1])
        history, cache = step.history, [ints([start] * 3) for start in (-1, -1, 0)]
        slots = torch.arange(3, device=DEVICE), step.slots
        rows = history.texts, history.lengths, step.input_ids, step.depths
        arguments = *slots, budgets, *rows, *cache, *markers
        expected = step.by_vllm(lambda x, a=arguments: apply_thinking_budget(x, *a))
        state = thinking.Thinking(budgets, *cache[:2], *markers)
        for run in thinking.end_thinking_triton, thinking.end_thinking_reference:
            run(out := step.logits.clone(), history, state)
            assert out.equal(expected)
        forced += (expected != step.logits).nonzero()[:, 1].tolist()
    assert set(forced) >= set(markers[2][:2].tolist()) and len(forced) < 50
