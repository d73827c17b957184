"""The output has the target's distribution, and the harness notices when it has not."""

import pytest
import torch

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
)
from tests.verifier.harness import BigramModel, SteppingModel, TableModel, p_value
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.burst import verify as verifier
from vllm.v1.worker.gpu.spec_decode.burst.verify import VerifyConfig, noise, reference

METHODS = ["greedy drafts", "standard", "block"]
PLAUSIBLE, IMPOSSIBLE = 1e-4, 1e-12
model = TableModel(seed=0)


def fit(sampling, method, **options):
    outputs, _ = model.generate(sampling, method, **options)
    return p_value(outputs, model.exact(sampling))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", [name for name in SAMPLINGS if name != "greedy"])
def test_joint_distribution_equals_enumeration(name, method):
    assert fit(SAMPLINGS[name], method) > PLAUSIBLE


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(top_p=0.8)], ids=["", "top-p"]
)
@pytest.mark.parametrize("kind", [SteppingModel, BigramModel])
def test_drafts_that_depend_on_each_other(kind, sampling, method):
    table = kind(seed=0)
    outputs, _ = table.generate(sampling, method)
    assert p_value(outputs, table.exact(sampling)) > PLAUSIBLE


@pytest.mark.parametrize("method", METHODS)
def test_joint_distribution_in_fp64(method):
    assert fit(Sampling(), method, fp64=True) > PLAUSIBLE


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_temperature_zero_is_plain_decoding(method, seed):
    table = TableModel(seed)
    outputs, _ = table.generate(GREEDY, method, trials=3)
    assert outputs.tolist() == [table.exact(GREEDY).argmax()] * 3


@pytest.mark.cpu_only
@pytest.mark.parametrize("method", METHODS[1:])
class TestPlantedFaults:
    @pytest.fixture(autouse=True)
    def use_the_reference(self, monkeypatch):
        monkeypatch.setattr(verifier, "launch", reference)

    def test_shared_noise(self, method, monkeypatch):
        def targets_noise(seeds, anchors, depths, tokens, fp64):
            return noise.gumbel(seeds, anchors + depths, tokens, fp64)

        monkeypatch.setattr(noise, "draft_gumbel", targets_noise)
        assert fit(Sampling(), method) < IMPOSSIBLE

    def test_unadjusted_residual(self, method, monkeypatch):
        def decide(*args, real=reference.decide):
            accepted, residual = real(*args)
            return accepted, torch.ones_like(residual)

        monkeypatch.setattr(reference, "decide", decide)
        assert fit(Sampling(), method) < IMPOSSIBLE

    def test_wrong_q(self, method):
        def sharpen(proposals):
            q = proposals.probs**1.3
            proposals.probs.copy_(q / q.sum(-1, True))

        assert fit(Sampling(), method, tamper=sharpen) < IMPOSSIBLE


@pytest.mark.parametrize("draft_noise", [0.3, 1.0, 3.0])
def test_block_is_never_shorter_than_standard(draft_noise):
    gains = []
    for seed in range(3):
        table = TableModel(seed, draft_noise)
        block, standard = (
            table.generate(Sampling(), method, trials=20_000)[1].double()
            for method in ("block", "standard")
        )
        gain = block - standard
        gains.append(gain.mean() / (gain.std() / len(gain) ** 0.5 + 1e-12))
    assert min(gains) > -3.5 and max(gains) > 3.5  # In standard errors.


def one_step(logits, guess, samplings, seeds, method, fp64=False):
    """Logits are [requests, K + 1, vocabulary], and the guess has K rows."""
    count, depth, vocab = guess.shape
    slots, settings = torch.arange(count, device=DEVICE), settings_of(samplings, seeds)
    anchors, proposals = torch.full_like(slots, 7), None
    if method == "greedy drafts":
        drafts = guess.argmax(-1)
    else:
        proposals = empty_proposals(count, depth)
        drafts = verifier.sample_drafts(
            guess.flatten(0, 1), slots, anchors, settings, proposals, fp64
        )
    return verifier.verify(
        logits.flatten(0, 1),
        full_batch(drafts.view(count, depth), anchors),
        settings,
        proposals,
        VerifyConfig(depth, block=method == "block", fp64=fp64),
        kinds_of(samplings, vocab),
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_seeded_request_ignores_the_rest_of_its_batch(method):
    samplings = list(SAMPLINGS.values()) * 3
    logits, seeds = peaked_logits(len(samplings), 4, 500, seed=0), random_seeds(18, 0)
    guess = logits[:, :-1] + peaked_logits(len(samplings), 3, 500, seed=1, peaks=0) / 3
    together = one_step(logits, guess, samplings, seeds, method).tokens
    for index, sampling in enumerate(samplings):
        one = slice(index, index + 1)
        alone = one_step(logits[one], guess[one], [sampling], seeds[one], method)
        assert alone.tokens[0].tolist() == together[index].tolist()


@pytest.mark.parametrize("fp64", [False, True])
def test_greedy_drafts_give_the_token_that_plain_decoding_draws(fp64):
    logits, seeds = peaked_logits(40, 2, 500, seed=0) / 3, random_seeds(40, 0)
    ours = one_step(logits, logits[:, :1], [Sampling()], seeds, "greedy drafts", fp64)
    slots = torch.arange(40, device=DEVICE)
    plain = gumbel_sample(
        logits[:, 0].contiguous(),
        slots.int(),
        torch.ones(40, device=DEVICE),
        seeds,
        torch.full_like(slots, 7),
        apply_temperature=True,
        is_drafting=False,
        use_fp64=fp64,
    )
    assert ours.tokens[:, 0].tolist() == plain.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(top_p=0.97), SAMPLINGS["all filters"]],
    ids=["temperature", "top-p", "all filters"],
)
def test_a_million_trials_at_a_real_vocabulary(sampling, method):
    """A tenth of the mass lies in the tail, which no draft's candidates reach."""
    vocab, batch = 151_936, 2**13
    row = peaked_logits(1, vocab, seed=0).bfloat16()
    guess = (row + peaked_logits(1, vocab, seed=1, peaks=0) / 2).bfloat16()
    logits = row.expand(batch * 3, -1).unflatten(0, (batch, 3))
    guess = guess.expand(batch * 2, -1).unflatten(0, (batch, 2))
    tokens = torch.cat(
        [
            one_step(logits, guess, [sampling], random_seeds(batch, i), method).tokens
            for i in range(2**20 // batch)
        ]
    )
    chances = sampling.distribution(row[0])
    assert p_value(tokens[:, 0], chances) > PLAUSIBLE
    if method != "block":  # There, whether a second token exists depends on its value.
        assert p_value(tokens[:, 1][tokens[:, 1] >= 0], chances) > PLAUSIBLE
