"""A bigram head's candidates are scored after each parent, and trees follow suit."""

import pytest
import torch

from tests.kernels.test_select_path import HEAD_ROWS, VOCAB, path_inputs_of
from tests.kernels.test_tree import PLANNERS, empty_stats, plan_inputs, texts_of
from tests.support import DEVICE, relative_error
from vllm.model_executor.drafters.bigram import BigramKind
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import select_path
from vllm.v1.worker.gpu.spec_decode.burst.planning import children
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    EVEN_MATCH,
    NOISE_WEIGHT,
    SHARPNESS,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.sources import BigramSource
from vllm.v1.worker.gpu.spec_decode.burst.verify import noise

SCORERS = [children.score_children_triton, children.score_children_reference]
KINDS = [BigramKind.VANILLA, BigramKind.SELECTOR, BigramKind.GATED]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


def block_inputs(kind, count, length, size, rank, *args, **named):
    """Give a block as the planner records it, the lookup's tokens, and the path."""
    inputs = path_inputs_of(kind, count, length, size, rank, *args, **named)
    shortlist, bigram, anchors, path = inputs
    select_path(shortlist, bigram, anchors, None, path)
    found = torch.randint(VOCAB, (count + 1, 62), device=path.tokens.device)
    source = BigramSource(found)
    source.record(shortlist, bigram, anchors.tokens, path.scores)
    return source.block, found, path


@each_kind
@pytest.mark.parametrize(
    ("length", "size", "rank", "dtype", "reduced"),
    [
        (4, 16, 256, torch.bfloat16, False),
        (3, 300, 270, torch.float32, True),
        (2, 5, 32, torch.float16, True),
        (1, 1, 1, torch.float32, False),
    ],
)
def test_kernel_equals_reference(kind, length, size, rank, dtype, reduced):
    block, found, _ = block_inputs(kind, 2, length, size, rank, dtype, reduced)
    ours, expected = (score(block, found) for score in SCORERS)
    assert torch.equal(ours.tokens, expected.tokens)
    assert ours.scores.shape == expected.scores.shape
    in_tf32 = DEVICE.type == "cuda" and dtype != torch.float32
    assert relative_error(ours.scores, expected.scores) < (5e-3 if in_tf32 else 1e-5)


@each_kind
@pytest.mark.parametrize("score", SCORERS)
def test_the_heads_own_path_keeps_its_scores(score, kind):
    block, found, path = block_inputs(kind, 2, 4, 40, 24, reduced=True)
    block.places[:] = block.places.roll(3, 1)  # The path's tokens are now the fourth.
    tokens, scores = score(block, found)
    assert torch.equal(tokens[:, :, 3], path.tokens)
    expected = path.scores.gather(1, block.places)
    assert relative_error(scores[:, :, 3].flatten(0, 1), expected) < 1e-5


@pytest.mark.parametrize("score", SCORERS)
def test_padding_and_nan_stay_in_bounds(score):
    block, found, _ = block_inputs(BigramKind.GATED, 2, 3, 20, 4, reduced=True)
    expected = score(block, found)
    block.anchors[0], found[0] = 10**9, -(10**9)
    block.shortlist.logits[:3], block.shortlist.rows[:3] = torch.nan, 10**9
    tokens, scores = score(block, found)
    assert (tokens[0] == HEAD_ROWS - 1 + block.shortlist.d2t[-1]).all()
    assert torch.equal(scores[1], expected.scores[1])


def likeliest_prefixes(block, request, count, gumbels=None, found=(), match=0):
    """Score every prefix from the selector's tables, with no table of parents."""
    shortlist, bigram, anchors, places = block
    length, chances = len(places) // len(anchors), {(): 1.0}
    for depth in range(length):
        at = request * length + depth
        tokens, logits = (part[at, places[at]] for part in shortlist[:2])
        for text in [text for text in chances if len(text) == depth]:
            parent = text[-1] if text else anchors[request]
            query = bigram.previous[parent] * bigram.context[at]
            x = logits + bigram.scale * bigram.following[tokens] @ query
            if gumbels is not None:
                x += NOISE_WEIGHT.value * gumbels[depth, tokens]
            probs = (SHARPNESS.value * x).softmax(0).tolist()
            after = dict(zip(tokens.tolist(), probs, strict=True))
            if match and text == found[:depth]:
                odds = ((match + depth) / EVEN_MATCH.value) ** 1.5
                after = {token: p / (1 + odds) for token, p in after.items()}
                after[found[depth]] = after.get(found[depth], 0) + odds / (1 + odds)
            chances |= {(*text, t): chances[text] * p for t, p in after.items()}
    return sorted(chances, key=chances.get, reverse=True)[1 : count + 1]


@pytest.mark.parametrize(("score", "run"), list(zip(SCORERS, PLANNERS, strict=True)))
def test_a_child_is_scored_after_its_own_parent(score, run):
    block, _, path = block_inputs(BigramKind.SELECTOR, 3, 3, 20, 8)
    _, found, matches, requests, *rest = plan_inputs(0, 3, 15, 63)
    # The lookup starts with a token that is no candidate, and goes on with one that is.
    found[0, 0], found[0, 1] = VOCAB - 1, path.tokens[0, 1]
    inputs = score(block, found), found, matches, requests, *rest
    run(*inputs, empty_stats())

    looked_up = tuple(found[0].tolist())
    greedy = [text for text in texts_of(inputs, 0) if len(text) <= 3]
    assert greedy == likeliest_prefixes(block, 0, len(greedy), None, looked_up, 6)
    assert any(
        text[0] == VOCAB - 1 and text != looked_up[: len(text)] for text in greedy
    )

    positions, tokens = (torch.arange(*x, device=DEVICE) for x in ((39, 42), (VOCAB,)))
    gumbels = 0.7 * noise.gumbel(requests.seeds[0], positions[:, None], tokens, False)
    assert texts_of(inputs, 1) == likeliest_prefixes(block, 1, 62, gumbels)
