"""Only -inf and NaN mask a token: finite logits of any size keep their order."""

import pytest
import torch

from tests.support import DEVICE
from tests.verifier.cases import (
    GREEDY,
    Sampling,
    empty_proposals,
    full_batch,
    kinds_of,
    random_seeds,
    settings_of,
)
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.burst.verify import VerifyConfig, reference
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import launch

# A row has two chunks, and more tokens than the shortlist holds.
VOCAB = 151_936 if DEVICE.type == "cuda" else 4_200
# 0.01 is the least temperature that vLLM admits.
SAMPLINGS = [
    GREEDY,
    Sampling(1.0),
    Sampling(0.01),
    Sampling(2.0, top_k=2),
    Sampling(0.01, top_p=0.9),
    Sampling(0.5, min_p=0.1),
]
COUNT = len(SAMPLINGS)
BEST, SECOND, THIRD, MASKED = VOCAB - 9, 40, VOCAB - 20, 7
FP32_MAX, BF16_MAX = torch.finfo(torch.float32).max, torch.finfo(torch.bfloat16).max
# The dtype, and the logits of BEST, SECOND and THIRD.
ROWS = {
    "-1e35": (torch.float32, -1e35, -2e35, -3e35),
    "lowest fp32": (torch.float32, -FP32_MAX, -torch.inf, torch.nan),
    "lowest bf16": (torch.bfloat16, -0.98 * BF16_MAX, -0.99 * BF16_MAX, -BF16_MAX),
    "highest fp32": (torch.float32, FP32_MAX, 0.9 * FP32_MAX, -FP32_MAX),
}
paths = pytest.mark.parametrize("path", [launch, reference], ids=["kernel", "torch"])


def row_of(name, best=BEST, second=SECOND):
    dtype, *values = ROWS[name]
    row = torch.full((VOCAB,), -torch.inf)
    row[[best, second, THIRD]] = torch.tensor(values)
    return row.to(DEVICE, dtype)


def step(path, logits, guess, method):
    """Returns the drafts and the verified tokens. Every request has the same rows."""
    slots, depth = torch.arange(COUNT, device=DEVICE), len(guess)
    settings, proposals = settings_of(SAMPLINGS, random_seeds(COUNT, 0)), None
    drafts = guess.float().nan_to_num(-torch.inf, neginf=-torch.inf).argmax(1)
    drafts = drafts.repeat(COUNT)
    if method != "greedy drafts":
        proposals, guess = empty_proposals(COUNT, depth), guess.repeat(COUNT, 1)
        drafts = path.sample_drafts(guess, slots, slots, settings, proposals, False)
    batch, rule = (
        full_batch(drafts.view(COUNT, depth), slots),
        VerifyConfig(depth, method == "block"),
    )
    kinds = kinds_of(SAMPLINGS, VOCAB)
    verdict = path.verify(
        logits.repeat(COUNT, 1), batch, settings, proposals, rule, kinds
    )
    return drafts.view(COUNT, depth).tolist(), verdict.tokens.tolist()


@paths
@pytest.mark.parametrize(
    ("name", "method", "wrong"),
    [
        *((name, "greedy drafts", SECOND) for name in ROWS),
        ("lowest bf16", "greedy drafts", MASKED),
        ("-1e35", "standard", SECOND),
        ("lowest bf16", "standard", MASKED),
        ("lowest fp32", "block", MASKED),
        ("highest fp32", "block", SECOND),
    ],
)
def test_the_largest_logit_wins(path, name, method, wrong):
    """The first draft is right, and the second is not."""
    row = row_of(name)
    guess = torch.stack([row, row_of(name, best=wrong, second=BEST)])
    drafts, tokens = step(path, row.expand(3, -1), guess, method)
    assert drafts == [[BEST, wrong]] * COUNT
    assert tokens == [[BEST, BEST, -1]] * COUNT


@paths
@pytest.mark.parametrize("method", ["greedy drafts", "standard"])
def test_a_flat_row_of_the_lowest_value_gives_no_masked_token(path, method):
    logits = torch.full((2, VOCAB), -FP32_MAX, device=DEVICE)
    logits[:, :SECOND] = -torch.inf
    _, tokens = step(path, logits, row_of("-1e35", best=MASKED)[None], method)
    assert all(first >= SECOND and second == -1 for first, second in tokens)


@paths
@pytest.mark.parametrize("block", [False, True])
def test_a_residual_that_rounds_to_nothing_gives_no_masked_token(path, block):
    """The draft's q of one token rounds to the target's p of 1, yet it drew another."""
    logits = torch.full((2, 64), -torch.inf, device=DEVICE)
    logits[:, SECOND], proposals = 0, empty_proposals(1, 1)
    proposals.tokens.fill_(-1)[0, 0, :2] = torch.tensor([MASKED, SECOND])
    proposals.probs.zero_()[0, 0, :2] = torch.tensor([1e-8, 1])
    draft = torch.tensor([[MASKED]], device=DEVICE)
    batch, settings = full_batch(draft, draft[0]), settings_of([Sampling()], [0])
    kinds, rule = kinds_of([Sampling()], 64), VerifyConfig(1, block)
    verdict = path.verify(logits, batch, settings, proposals, rule, kinds)
    assert verdict.tokens.tolist() == [[SECOND, -1]]


@paths
def test_equal_huge_logits_give_the_token_of_plain_decoding(path):
    """They absorb the noise, so vLLM draws the lowest id, and not any of them."""
    row = row_of("-1e35")
    row[THIRD] = row[BEST]
    _, tokens = step(path, row.expand(2, -1), row[None].roll(1), "greedy drafts")
    slots, settings = torch.arange(3, device=DEVICE), SAMPLINGS[:3]
    temperature, *_, seeds = settings_of(settings, random_seeds(COUNT, 0)[:3])
    plain = gumbel_sample(
        row.repeat(3, 1), slots.int(), temperature, seeds, slots, True, False
    )
    assert [first for first, _ in tokens[:3]] == plain.tolist() == [THIRD] * 3
