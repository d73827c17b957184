"""The simulated engine of card.py, with a drafter that makes one token a pass."""

from functools import cache
from types import SimpleNamespace

import numpy as np

from tests.support.card import PLAN, TREES, Engine, FixedPolicy
from vllm.v1.spec_decode.burst.messages import (
    BINS_PER_OCTAVE,
    NUM_BINS,
    PassReport,
    StepReport,
)

NUM_TREES = 400
# The runners-up have these shares of the chance that the chain's token leaves.
RUNNERS_UP = 0.3 / np.arange(1, 15) ** 1.4


@cache
def trees(rate, num_passes):
    """Give the chances and depths of many trees' nodes, the likeliest first.

    `rate` is the mean chance of the chain's token, given its parent.
    """
    shape = NUM_TREES, PLAN.depth, 1
    best = np.random.default_rng(0).beta(2 * rate, 2 * (1 - rate), shape)
    given = np.concatenate([best, (1 - best) * RUNNERS_UP], 2)
    chances = (given * best.cumprod(1) / best)[:, :num_passes].reshape(NUM_TREES, -1)
    depths = np.arange(chances.shape[1]) // given.shape[2]
    spare = (0, 0), (0, PLAN.max_drafts)
    chances = np.pad(chances, spare, constant_values=1e-9)
    order = np.argsort(-chances, 1)[:, : PLAN.max_drafts]
    chances = np.take_along_axis(chances, order, 1).ravel()
    depths = np.pad(depths, spare[1])[order].ravel()
    order = np.argsort(-chances)
    return chances[order], depths[order]


@cache
def reach(rate, num_passes, width):
    """Give the chance of accepting a draft at each depth, from `width` nodes a tree."""
    chances, depths = (x[: round(width * NUM_TREES)] for x in trees(rate, num_passes))
    return np.bincount(depths, chances, PLAN.depth) / NUM_TREES


@cache
def histogram(rate, num_passes):
    bins = (-BINS_PER_OCTAVE * np.log2(trees(rate, num_passes)[0])).astype(int)
    counts = np.bincount(bins.clip(max=NUM_BINS - 1), minlength=NUM_BINS)
    return counts.cumsum() / NUM_TREES


class PassEngine(Engine):
    """Each pass after the first takes `pass_ms`."""

    def __init__(self, card, requests, rate, pass_ms):
        super().__init__(card, TREES, requests)
        self.rate, self.pass_ms = rate, pass_ms
        self.num_passes, self.passes_run = PLAN.depth, []

    def tokens(self, rows, requests):
        return 1 + reach(self.rate, self.num_passes, rows / requests - 1).sum()

    def _launch(self, controller):
        launched = super()._launch(controller)
        step = launched[0]
        step.verified_passes = self.num_passes
        if step.scheduled_spec_decode_tokens:
            self.num_passes = controller.num_passes(step)
        if self.room:
            self.gpu_free += (self.num_passes - 1) * self.pass_ms
            self.passes_run.append(self.num_passes)
        return launched

    def _report(self, controller, step, rows):
        requests, count = len(step.scheduled_spec_decode_tokens), step.verified_passes
        output = SimpleNamespace(
            report=StepReport(True), num_verified_tokens_per_req=[]
        )
        if requests:
            verified = ((rows - requests + np.arange(requests)) // requests).tolist()
            chances = reach(self.rate, count, rows / requests - 1)
            accepted = (self.noise.random((requests, 1)) < chances).sum(1).tolist()
            for counts in zip(verified, accepted, strict=True):
                controller.observe_request(*counts)
            self.histogram = self.histogram + requests * histogram(self.rate, count)
            is_timed = count > 1 and len(self.passes_run) % 4 == 0
            seconds = self.pass_ms / 1e3 * self.noise.choice([1, 1.05, 4])
            output.report = StepReport(
                True,
                self.histogram,
                lookup_masks=np.zeros(requests, dtype=int),
                slots=np.arange(requests),
                passes=PassReport(count, seconds if is_timed else None),
            )
            output.num_verified_tokens_per_req = verified
            output.sampled_token_ids = [[0] * (n + 1) for n in accepted]
        controller.observe_step(step, output)


class FixedPasses(FixedPolicy):
    def __init__(self, index, count):
        super().__init__(TREES, index)
        self.count = count

    def num_passes(self, step):
        return self.count
