"""Speculative decoding of a made-up model whose every continuation can be listed."""

import torch

from tests.support import DEVICE
from tests.verifier.cases import (
    empty_proposals,
    full_batch,
    kinds_of,
    random_seeds,
    settings_of,
)
from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import (
    Anchors,
    DraftSampling,
    SelectedPath,
    select_path,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify import (
    MAX_CANDIDATES,
    VerifyConfig,
    sample_drafts,
    verify,
)

VOCAB, LENGTH, DRAFTS = 4, 4, 2
TRIALS = 60_000
# A proposal has one unused place, and not 60, which would take most of the CPU's time.
WIDTH = MAX_CANDIDATES if DEVICE.type == "cuda" else VOCAB + 1


class TableModel:
    """Has a table of logits by text. A text is a number in base VOCAB + 1."""

    def __init__(self, seed, draft_noise=1.0):
        generator = torch.Generator().manual_seed(seed)
        texts = (VOCAB + 1) ** (LENGTH + DRAFTS)
        self.target = torch.randn(texts, VOCAB, generator=generator).to(DEVICE)
        noise = torch.randn(texts, DRAFTS, VOCAB, generator=generator).to(DEVICE)
        # Like a block drafter, it guesses every position from the accepted text alone.
        text, guesses = torch.arange(texts, device=DEVICE), []
        for _ in range(DRAFTS):
            guesses.append(self.target[text])
            text = extend(text, guesses[-1].argmax(-1)) % texts
        self.draft = torch.stack(guesses, 1) + draft_noise * noise

    def exact(self, sampling):
        """The probability of each of the VOCAB ** LENGTH outputs."""
        texts = torch.zeros(1, dtype=torch.int64, device=DEVICE)
        chances = torch.ones(1, device=DEVICE)
        for _ in range(LENGTH):
            steps = sampling.distribution(self.target[texts])
            chances = (chances[:, None] * steps).flatten()
            texts = extend(texts[:, None], torch.arange(VOCAB, device=DEVICE)).flatten()
        return chances

    def sample(self, guess, texts, slots, anchors, draws):
        rows = guess.flatten(0, 1)
        return sample_drafts(rows, slots, anchors, *draws).view(-1, DRAFTS)

    def generate(self, sampling, method, fp64=False, tamper=None, trials=TRIALS):
        """Each trial's output as an index into `exact`, and its first step's length."""
        slots = torch.arange(trials, device=DEVICE)
        settings = settings_of([sampling], random_seeds(trials, 0))
        proposals = None
        if method != "greedy drafts":
            proposals = empty_proposals(trials, DRAFTS, WIDTH)
        rule = VerifyConfig(DRAFTS, block=method == "block", fp64=fp64)
        text, output, size = (torch.zeros_like(slots) for _ in range(3))
        steps = []
        while len(active := slots[size < LENGTH]):
            guess, anchors = self.draft[text[active]], size[active] + 11
            drafts = guess.argmax(-1)
            if proposals is not None:
                draws = DraftSampling(settings, proposals, fp64)
                drafts = self.sample(guess, text[active], active, anchors, draws)
            if tamper:
                tamper(proposals)
            seen = [text[active]]
            for column in drafts.T:
                seen.append(extend(seen[-1], column))
            verdict = verify(
                self.target[torch.stack(seen, 1).flatten()],
                full_batch(drafts, anchors, active),
                settings,
                proposals,
                rule,
                kinds_of([sampling], VOCAB),
            )
            steps.append(verdict.num_sampled)
            for depth, tokens in enumerate(verdict.tokens.T):
                counts = (depth < verdict.num_sampled) & (size[active] < LENGTH)
                who, tokens = active[counts], tokens[counts]
                text[who] = extend(text[who], tokens)
                output[who] = output[who] * VOCAB + tokens
                size[who] += 1
        return output, steps[0]


class SteppingModel(TableModel):
    """Drafts like MTP: one pass for each, a position later, given those before it."""

    def sample(self, guess, texts, slots, anchors, draws):
        drafts = []
        for depth in torch.arange(DRAFTS, device=DEVICE):
            rows = self.draft[texts, 0]
            drafts.append(sample_drafts(rows, slots, anchors + depth, *draws, depth))
            texts = extend(texts, drafts[-1])
        return torch.stack(drafts, 1)


class BigramModel(TableModel):
    """Drafts like DSpark: among all tokens but one, each linked to the one before."""

    def sample(self, guess, texts, slots, anchors, draws):
        logits, rows = guess.flatten(0, 1).topk(VOCAB - 1)
        bigram = BigramHead(
            BigramKind.VANILLA, self.target[:VOCAB], self.target[-VOCAB:] / 2
        )
        out = SelectedPath(rows.new_empty(len(slots), DRAFTS), torch.empty_like(logits))
        start = Anchors(texts % (VOCAB + 1) - 1, anchors, slots)
        select_path(Shortlist(rows, logits), bigram, start, draws, out)
        return out.tokens


def extend(text, token):
    return text * (VOCAB + 1) + token + 1


def p_value(outcomes, chances):
    """Pearson's test. Rare outcomes are pooled, by rank, until each bin expects 20."""
    counts = outcomes.bincount(minlength=len(chances)).double()
    if counts[chances == 0].any():
        return 0.0
    expected, order = (chances.double() * len(outcomes)).sort()
    bins = ((expected.cumsum(0) - expected) // 20).unique(return_inverse=True)[1]
    seen, expected = (bins.bincount(x) for x in (counts[order], expected))
    statistic = ((seen - expected) ** 2 / expected).sum()
    freedom = statistic.new_tensor(max(len(seen) - 1, 1))
    return float(torch.special.gammaincc(freedom / 2, statistic / 2))
