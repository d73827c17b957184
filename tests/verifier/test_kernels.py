"""The Triton kernels give the tokens that the PyTorch reference gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE
from tests.verifier.cases import (
    GREEDY,
    SAMPLINGS,
    Sampling,
    empty_proposals,
    full_batch,
    kinds_of,
    peaked_logits,
    random_seeds,
    settings_of,
    tensor,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify import Batch, VerifyConfig, reference
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import launch

EVERY_KIND = list(SAMPLINGS.values())
METHODS = ["greedy drafts", "standard", "block"]
# The interpreter is too slow for a real vocabulary. Both have several chunks.
VOCAB = 151_936 if DEVICE.type == "cuda" else 9_001


def draft(logits, samplings, seeds, anchors, method, fp64=False):
    """Drafts from a noisy copy of the logits, by both paths, which must agree."""
    count, width, _ = logits.shape
    generator = torch.Generator().manual_seed(1)
    noise = 0.6 * torch.randn(logits[:, :-1].shape, generator=generator)
    guess = (logits[:, :-1] + noise.to(logits)).flatten(0, 1)
    if method == "greedy drafts":
        return guess.float().nan_to_num(-1e9).argmax(-1).view(count, -1), None
    slots, settings = torch.arange(count, device=DEVICE), settings_of(samplings, seeds)
    ours, expected = (empty_proposals(count, width - 1) for _ in range(2))
    drafts = launch.sample_drafts(guess, slots, anchors, settings, ours, fp64)
    same = reference.sample_drafts(guess, slots, anchors, settings, expected, fp64)
    assert torch.equal(ours.tokens, expected.tokens)
    torch.testing.assert_close(ours.probs, expected.probs, atol=1e-6, rtol=1e-4)
    assert torch.equal(drafts, same)
    return drafts.view(count, -1), ours


def both(*arguments):
    ours, expected = launch.verify(*arguments), reference.verify(*arguments)
    for name, a, b in zip(ours._fields, ours, expected, strict=True):
        assert a.tolist() == b.tolist(), name
    return ours


def prepare(logits, samplings, method, **rule):
    """The verifier's arguments for [requests, K + 1, vocabulary] logits."""
    count, width, vocab = logits.shape
    seeds = random_seeds(count, 0)
    anchors = torch.arange(count, device=DEVICE) * 37 + 5
    rule = VerifyConfig(width - 1, block=method == "block", **rule)
    drafts, proposals = draft(logits, samplings, seeds, anchors, method, rule.fp64)
    return (
        logits.flatten(0, 1),
        full_batch(drafts, anchors),
        settings_of(samplings, seeds),
        proposals,
        rule,
        kinds_of(samplings, vocab),
    )


def compare(logits, samplings, method, **rule):
    return both(*prepare(logits, samplings, method, **rule))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("dtype", "fp64"), [(torch.bfloat16, False), (torch.float32, True)]
)
def test_every_kind_of_request_in_one_batch(method, dtype, fp64):
    samplings = EVERY_KIND * 2
    logits = peaked_logits(len(samplings), 4, VOCAB, seed=3).to(dtype)
    verdict = compare(logits, samplings, method, fp64=fp64)
    assert len(set(verdict.num_sampled.tolist())) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS[:2])
def test_many_unfiltered_draws(method):
    """Most draws are decided by a bound on the noise, and some in full."""
    count = 512 if DEVICE.type == "cuda" else 24
    samplings = [Sampling(0.4), Sampling(1.0), Sampling(2.5), Sampling(9.0)]
    logits = peaked_logits(count, 4, VOCAB, seed=6).bfloat16()
    compare(logits, samplings * (count // 4), method)


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("spread", [0.0, 0.02])
def test_flat_rows_overflow_the_shortlist_and_stay_exact(method, spread):
    samplings = [
        Sampling(top_k=50),
        Sampling(top_k=300, top_p=0.71),
        Sampling(top_k=5000),
        Sampling(top_p=0.9),
        Sampling(top_k=6000, top_p=0.8),
        Sampling(min_p=0.97),
    ]
    generator = torch.Generator().manual_seed(0)
    logits = 1 + spread * torch.randn(len(samplings), 2, VOCAB, generator=generator)
    compare(logits.to(DEVICE, torch.bfloat16), samplings, method)


@pytest.mark.parametrize("method", METHODS[:2])
def test_synthetic_acceptance_ignores_the_logits(method):
    logits = peaked_logits(len(EVERY_KIND), 4, VOCAB, seed=4)
    rates = tensor([1, 1, 0], torch.float32)
    verdict = compare(logits, EVERY_KIND, method, synthetic_rates=rates)
    assert set(verdict.num_sampled.tolist()) == {3}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, torch.inf])
def test_broken_rows_give_ids_inside_the_vocabulary(method, bad):
    logits = peaked_logits(len(EVERY_KIND), 3, 300, seed=5)
    logits[:, 0, ::7] = bad
    logits[:, 1:] = bad
    for rows in (logits, logits.flip(1)):
        arguments = prepare(rows, EVERY_KIND, method)
        # Rounding decides among infinite logits, so there the paths may differ.
        run = launch.verify if bad == torch.inf else both
        for verdict in (run(*arguments), reference.verify(*arguments)):
            for tokens, count in zip(verdict.tokens, verdict.num_sampled, strict=True):
                assert count >= 1
                assert all(0 <= token < 300 for token in tokens[:count].tolist())


requests = st.tuples(
    st.sampled_from(EVERY_KIND),
    st.integers(0, 4),  # rows
    st.sampled_from(["decoding", "placeholder", "last prefill chunk", "mid prefill"]),
)


@pytest.mark.slow
@given(
    st.lists(requests, min_size=1, max_size=5),
    st.sampled_from(METHODS),
    st.sampled_from([5, 131]),
    st.integers(0, 999),
)
def test_ragged_batches(described, method, vocab, seed):
    samplings, lengths, stages = zip(*described, strict=True)
    count, seeds = len(samplings), random_seeds(len(samplings), seed)
    logits = peaked_logits(count, 4, vocab, seed=seed, peaks=3)
    anchors = torch.full((count,), 20, device=DEVICE)
    drafts, proposals = draft(logits, samplings, seeds, anchors, method)
    drafts[[stage == "placeholder" for stage in stages], 1] = -1
    prefill = [{"mid prefill": 99, "last prefill chunk": 21}.get(s, 9) for s in stages]

    # Requests come in another order than their slots, and rows skip some tokens.
    order, full = list(reversed(range(count))), full_batch(drafts, anchors)
    rows = [4 * slot + row for slot in order for row in range(lengths[slot])]
    rows = tensor([*rows, 0, 0], torch.int64)  # Two rows of padding.
    batch = Batch(
        tensor([0, *(lengths[slot] for slot in order)], torch.int32).cumsum(0).int(),
        tensor(order, torch.int64),
        full.input_ids,
        full.positions,
        rows,
        tensor([20 + lengths[slot] for slot in order], torch.int32),
        tensor(prefill, torch.int32),
    )
    verdict = both(
        logits.flatten(0, 1)[rows],
        batch,
        settings_of(samplings, seeds),
        proposals,
        VerifyConfig(3, block=method == "block"),
        kinds_of(samplings, vocab),
    )
    max_emitted = {
        "decoding": 4,
        "placeholder": 2,
        "last prefill chunk": 1,
        "mid prefill": 0,
    }
    for slot, emitted in zip(order, verdict.num_sampled.tolist(), strict=True):
        limit = min(lengths[slot], max_emitted[stages[slot]])
        assert min(limit, 1) <= emitted <= limit


def test_padding_requests_leave_the_proposals_alone():
    proposals, slots = empty_proposals(2, 3), tensor([1, -1], torch.int32)
    settings = settings_of([Sampling()], random_seeds(2, 0))
    logits = peaked_logits(6, 300, seed=0)
    launch.sample_drafts(logits, slots, slots.long(), settings, proposals, False)
    assert proposals.probs[0].isnan().all()
    torch.testing.assert_close(proposals.probs[1].sum(-1).cpu(), torch.ones(3))


@pytest.mark.parametrize("path", [launch, reference], ids=["kernel", "reference"])
def test_drafts_drawn_a_depth_at_a_time_equal_a_whole_blocks(path):
    samplings, length = EVERY_KIND[:4], 3
    settings = settings_of(samplings, random_seeds(4, 0))
    logits, slots = (
        peaked_logits(4, length, 300, seed=0),
        tensor([2, 0, 3, 1], torch.int32),
    )
    whole, stepwise = (empty_proposals(4, length) for _ in range(2))
    given = slots, slots.long() + 9, settings
    expected = reference.sample_drafts(logits.flatten(0, 1), *given, whole, False)
    for depth in torch.arange(length, device=DEVICE):
        drafts = path.sample_drafts(logits[:, depth], *given, stepwise, False, depth)
        assert torch.equal(drafts, expected.view(4, length)[:, depth])
    assert torch.equal(stepwise.tokens, whole.tokens)
    torch.testing.assert_close(stepwise.probs, whole.probs, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("path", [launch, reference], ids=["kernel", "reference"])
def test_a_shortlist_gives_the_drafts_of_its_whole_row(path):
    settings = settings_of(EVERY_KIND[:4], random_seeds(4, 0))
    logits, slots = torch.randn(12, 300).to(DEVICE), tensor([2, 0, 3, 1], torch.int32)
    whole, short = (empty_proposals(4, 3) for _ in range(2))
    given = slots, slots.long() + 9, settings
    expected = reference.sample_drafts(logits, *given, whole, False)
    best, names = logits.topk(128)
    assert path.sample_drafts(best, *given, short, False, None, names).equal(expected)
    assert short.tokens.sort().values.equal(whole.tokens.sort().values)


def test_rows_with_no_drafts_as_a_tree_has_them():
    count, logits = len(EVERY_KIND), peaked_logits(2 * len(EVERY_KIND), 300, seed=0)
    rows = torch.arange(2 * count, device=DEVICE)
    starts = torch.arange(2 * count + 1, dtype=torch.int32, device=DEVICE)
    batch = Batch(starts, rows // 2, rows.int(), rows % 3, rows.flip(0))
    settings = settings_of(EVERY_KIND, random_seeds(count, 0))
    verdict = both(
        logits, batch, settings, None, VerifyConfig(1), kinds_of(EVERY_KIND, 300)
    )
    assert (verdict.tokens[:, 0] >= 0).all() and (verdict.num_sampled == 1).all()


def test_a_greedy_batch_launches_no_sampling_or_block_kernel(monkeypatch):
    for module, names in (
        (launch.scan, ["draw_kernel", "resample_kernel"]),
        (launch.rows, ["filter_kernel", "target_probs_kernel"]),
        (launch.decide, ["decide_kernel"]),
    ):
        for name in names:
            monkeypatch.setattr(module, name, None)
    compare(peaked_logits(2, 4, 300, seed=0), [GREEDY] * 2, "block")


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS[:2])
def test_rows_past_two_to_the_31_elements(method):
    samplings = EVERY_KIND * 2
    logits = peaked_logits(len(samplings), 4, VOCAB, seed=3).bfloat16()
    far = logits.new_empty(len(samplings), 4, 2**26)[..., :VOCAB].copy_(logits)
    assert far[-1].storage_offset() > 2**31
    near, distant = (compare(rows, samplings, method) for rows in (logits, far))
    assert torch.equal(near.tokens, distant.tokens)
