"""The `select_path` kernel equals its reference, and records what it drew from."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import DEVICE, relative_error
from tests.verifier.cases import (
    SAMPLINGS,
    Sampling,
    empty_proposals,
    random_seeds,
    settings_of,
)
from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import (
    Anchors,
    DraftSampling,
    SelectedPath,
    kernel,
    reference,
)

VOCAB, HEAD_ROWS = 900, 700


def path_inputs_of(
    kind, count, length, size, rank, dtype=torch.float32, reduced=False, device=DEVICE
):
    torch.manual_seed(0)

    def normal(*shape, scale=1.0):
        return (torch.randn(*shape, device=device) * scale).to(dtype)

    rows = torch.rand(count * length, HEAD_ROWS, device=device).topk(size).indices
    ids = torch.randperm(VOCAB, device=device)[:HEAD_ROWS]
    d2t = ids - torch.arange(HEAD_ROWS, device=device) if reduced else None
    parts = 3 if kind == BigramKind.RNN else 1
    weights = normal(parts * rank, 2 * rank + 8, scale=rank**-0.5).split(rank, 1)
    bigram = BigramHead(
        kind,
        normal(VOCAB, rank),
        normal(HEAD_ROWS, rank, scale=2 * rank**-0.5),
        None if kind == BigramKind.VANILLA else normal(count * length, parts * rank),
        weights[0] if kind in (BigramKind.GATED, BigramKind.RNN) else None,
        weights[1] if kind == BigramKind.RNN else None,
        0.75,
    )
    anchors = Anchors(
        torch.randint(VOCAB, (count, 8), dtype=torch.int32, device=device)[:, 0],
        torch.randint(1000, (count, 8), device=device)[:, 0],
        torch.randperm(count, device=device),
    )
    logits = normal(count * length, size).float()
    out = SelectedPath(
        rows.new_full((count, length), -7), torch.full_like(logits, torch.nan)
    )
    return Shortlist(rows, logits, d2t), bigram, anchors, out


def run(path, inputs, samplings=None, fp64=False):
    *given, out = inputs
    out, draws = SelectedPath(*(x.clone() for x in out)), None
    if samplings:
        count, length = out.tokens.shape
        settings = settings_of(samplings, random_seeds(count, 1))
        draws = DraftSampling(settings, empty_proposals(count, length), fp64)
    path.select_path(*given, draws, out)
    return out, draws and draws.proposals


def by_token(proposals):
    tokens, probs = proposals
    dense = probs.new_zeros(*probs.shape[:2], VOCAB)
    return dense.scatter_add(2, tokens.long().clamp(min=0), probs)


@pytest.mark.parametrize("kind", BigramKind, ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("size", "rank", "dtype", "reduced"),
    [
        (16, 256, torch.float16, False),
        (300, 70, torch.float32, True),
        (1, 1, torch.float32, False),
    ],
)
def test_greedy_paths_agree(kind, size, rank, dtype, reduced):
    inputs = path_inputs_of(kind, 2, 5, size, rank, dtype, reduced)
    (ours, _), (expected, _) = run(kernel, inputs), run(reference, inputs)
    assert torch.equal(ours.tokens, expected.tokens)
    assert relative_error(ours.scores, expected.scores) < 1e-5


@pytest.mark.parametrize(("size", "fp64"), [(16, False), (16, True), (300, False)])
def test_sampled_paths_agree(size, fp64):
    samplings = list(SAMPLINGS.values())
    inputs = path_inputs_of(
        BigramKind.SELECTOR, len(samplings), 4, size, 24, reduced=True
    )
    ours, expected = (
        run(path, inputs, samplings, fp64) for path in (kernel, reference)
    )
    assert torch.equal(ours[0].tokens, expected[0].tokens)
    assert torch.equal(ours[1].tokens, expected[1].tokens)
    assert relative_error(ours[1].probs, expected[1].probs) < 1e-5


@pytest.mark.parametrize("path", [kernel, reference])
@pytest.mark.parametrize("name", SAMPLINGS)
def test_q_is_the_filtered_row_that_was_drawn_from(path, name):
    inputs = shortlist, bigram, anchors, _ = path_inputs_of(
        BigramKind.VANILLA, 2, 3, 40, 8
    )
    shortlist.logits[:, 20:] = shortlist.logits[:, :20]  # Links decide between these.
    out, proposals = run(path, inputs, [SAMPLINGS[name]])
    previous = torch.cat([anchors.tokens[:, None], out.tokens[:, :-1]], 1).flatten()
    bias = bigram.previous[previous] @ bigram.following.T * bigram.scale
    dense = bias.new_full((6, VOCAB), -torch.inf)
    dense.scatter_(1, shortlist.rows, shortlist.logits + bias.gather(1, shortlist.rows))
    q = by_token(proposals)[anchors.slots].flatten(0, 1)
    assert relative_error(q, SAMPLINGS[name].distribution(dense)) < 1e-5
    assert q.gather(1, out.tokens.view(-1, 1)).min() > 0


@pytest.mark.parametrize("path", [kernel, reference])
def test_ties_fill_a_proposal_and_no_more(path):
    inputs = path_inputs_of(BigramKind.VANILLA, 2, 2, 100, 4)
    inputs[0].logits.zero_(), inputs[1].previous.zero_()
    _, proposals = run(path, inputs, [Sampling()])
    assert (proposals.probs == 1 / 64).all()
    assert torch.equal(
        proposals.tokens[inputs[2].slots].flatten(0, 1), inputs[0].rows[:, :64].int()
    )


@pytest.mark.parametrize("path", [kernel, reference])
@pytest.mark.parametrize("samplings", [None, [Sampling()]], ids=["greedy", "sampled"])
def test_padding_and_nan_stay_in_bounds(path, samplings):
    inputs = shortlist, _, anchors, _ = path_inputs_of(BigramKind.GATED, 3, 2, 5, 4)
    anchors.slots[:] = anchors.slots.new_tensor([-1, 0, 1])
    anchors.tokens[2] = 10**9
    shortlist.logits[2:4], shortlist.rows[2:4] = torch.nan, 10**9
    out, proposals = run(path, inputs, samplings)
    assert (out.tokens[0] == 0).all()
    assert ((out.tokens >= 0) & (out.tokens < HEAD_ROWS)).all()
    if proposals:
        assert (proposals.tokens[0] == -1).all()  # So no draft of it is accepted.
        assert (proposals.tokens[2] == -7).all()


@pytest.mark.parametrize("path", [kernel, reference])
@pytest.mark.parametrize(
    "samplings", [None, [Sampling(0.01, top_p=0.9)]], ids=["greedy", "sampled"]
)
def test_huge_logits_keep_their_order(path, samplings):
    inputs = shortlist, *_ = path_inputs_of(BigramKind.VANILLA, 1, 3, 4, 4)
    limit = torch.finfo(torch.float32).max
    rows = [[-3e35, -1e35, -2e35], [-torch.inf, -limit, torch.nan], [1e35, limit, 0]]
    shortlist.logits[:, 0], shortlist.logits[:, 1:] = -torch.inf, torch.tensor(rows)
    out, _ = run(path, inputs, samplings)
    assert torch.equal(out.tokens[0], shortlist.rows[:, 2])


@pytest.mark.cpu_only
def test_the_reference_needs_no_fp64():
    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.update(x.dtype for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    inputs = path_inputs_of(BigramKind.SELECTOR, 2, 3, 16, 8)
    with Watch():
        run(reference, inputs, [SAMPLINGS["all filters"]])
    assert torch.float32 in dtypes and torch.float64 not in dtypes
