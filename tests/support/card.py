"""A simulated engine on a simulated card, which a budget controller can steer.

Times are in milliseconds. The dense and expert curves follow steps measured on an H200,
of Qwen3-8B and of Qwen3.6-35B-A3B in FP8. The others are made up, to have traps.
"""

from bisect import bisect_left
from collections import Counter, deque
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from vllm.v1.core.sched.burst import controller as controller_module
from vllm.v1.spec_decode.burst.messages import BINS_PER_OCTAVE, NUM_BINS, StepReport
from vllm.v1.spec_decode.burst.step_sizes import GRAPH_ROWS, StepSizes

PLAN = SimpleNamespace(
    depth=7, max_drafts=62, max_num_tokens=8192, has_recurrent_layers=False
)
TREES, CHAINS = StepSizes.of(PLAN, True), StepSizes.of(PLAN, False)
# The chance of each node, or of each draft of a chain. They give about the acceptance
# lengths of the serving benchmark.
CHANCES = {TREES: 1.17 / np.arange(1.6, 63), CHAINS: 0.75 ** np.arange(1, 8)}


def dense(rows, decode_rows, requests):
    products = 4.9 + 0.002 * rows + 0.02 * max(rows - 128, 0)
    return products + 0.002 * decode_rows + 0.005 * requests


def experts(rows, decode_rows, requests):
    touched = 1 - (1 - 8 / 256) ** rows
    return 3.3 + 6.7 * touched + 0.006 * rows + 0.002 * decode_rows + 0.005 * requests


def attention(rows, requests, context):
    """Our kernel's time follows the tiles of 16 rows, of which the first is free."""
    tiles = -(-rows // (16 * max(requests, 1)))
    return 36 * 1.05e-6 * requests * context * max(1, 0.66 * tiles)


# The keys and values of a token, as a share of Qwen3-8B's.
KV_SHARES = {"hybrid": 0.45, "experts": 0.07}
# Each gives the target's time, from the rows of its graph, those that decode, and the
# requests.
CARDS = {
    "dense": dense,
    "tiled": lambda rows, *rest: dense(-(-rows // 128) * 128, *rest),
    "experts": experts,
    "cliff at 8": lambda rows, *rest: experts(rows, *rest) * (0.6 if rows <= 8 else 1),
    "cliff at 16": lambda rows, *rest: dense(rows, *rest) * (0.5 if rows <= 16 else 1),
    "hybrid": lambda rows, decode_rows, requests: (
        2 * dense(rows, decode_rows, requests) + 0.08 * decode_rows + 0.1 * requests
    ),
}


class Engine:
    """It keeps so many requests open, and schedules one step ahead of the GPU."""

    def __init__(
        self, card, sizes, requests, seed=0, host=2.5, prompt=200, context=300
    ):
        self.card, self.sizes, self.host = CARDS[card], sizes, host
        self.mean_prompt, self.context, self.quality = prompt, context, 1.0
        self.kv_share = KV_SHARES.get(card, 1)
        self.traffic, self.noise = np.random.default_rng(seed).spawn(2)
        self.left = self.traffic.uniform(1, 150, requests)  # tokens of each reply
        self.promised = np.append(0, CHANCES[sizes].cumsum())
        bins = (-BINS_PER_OCTAVE * np.log2(CHANCES[sizes])).astype(int)
        self.tree_histogram = np.bincount(bins, minlength=NUM_BINS).cumsum()
        self.histogram = 0 * self.tree_histogram
        self.now, self.gpu_free, self.room, self.queue = 1.0, 0.0, 0, deque()

    def tokens(self, rows, requests):
        places = np.arange(len(self.promised))
        accepted = np.interp(rows / requests - 1, places, self.promised)
        return 1 + self.quality * accepted

    def target_time(self, rows, prefill_rows, requests):
        total = rows + prefill_rows
        if self.sizes.has_trees and requests < total <= GRAPH_ROWS[-1]:
            total = GRAPH_ROWS[bisect_left(GRAPH_ROWS, total)]
        long_context = attention(rows, requests, self.context - 300)
        return self.card(total, rows, requests) + self.kv_share * long_context

    def serve(self, controller, num_tokens):
        """Give the tokens a second, and how many steps had each number of rows."""
        began, tokens, used = self.now, 0.0, Counter()
        clock = SimpleNamespace(perf_counter=lambda: self.now / 1e3)
        with patch.object(controller_module, "time", clock):
            while tokens < num_tokens:
                self.queue.append(self._launch(controller))
                if len(self.queue) == 1:
                    continue
                step, ready, rows, gained = self.queue.popleft()
                # The engine is sometimes stopped, which is no fault of the budget's.
                pause = 300 * (self.noise.random() < 0.01)
                self.now, began = max(self.now, ready) + pause, began + pause
                self.gpu_free += pause
                self.queue[0][1] += pause
                self._report(controller, step, rows)
                tokens += gained
                used[rows] += 1
        return 1e3 * tokens / (self.now - began), used

    def _launch(self, controller):
        is_new = self.left <= 0
        decoding, prompts = np.flatnonzero(~is_new).tolist(), {}
        for index in np.flatnonzero(is_new).tolist():
            prompts[index] = 2 + int(self.traffic.exponential(self.mean_prompt))
            self.left[index] += self.traffic.uniform(100, 200)
        requests, prefill_rows = len(decoding), sum(prompts.values())
        step = SimpleNamespace(
            num_scheduled_tokens=dict.fromkeys(decoding, self.room + 1) | prompts,
            scheduled_spec_decode_tokens=dict.fromkeys(decoding * bool(self.room)),
            scheduled_new_reqs=list(prompts),
            scheduled_cached_reqs=SimpleNamespace(
                num_computed_tokens=[self.context] * requests
            ),
        )
        rows, self.room = requests * (self.room + 1), controller.num_drafts(step)
        if self.sizes.has_trees and rows > requests:
            rows = min(rows, controller.num_decode_rows(step))
        each = self.tokens(rows, requests) if requests else 0
        self.left -= np.where(is_new, 1, each)
        # With chains, a prefill has no full graph, so the host launches its layers.
        launch = self.host * (1 + 0.01 * requests + 0.2 * len(prompts))
        launch += 3 * self.host * bool(prompts and not self.sizes.has_trees)
        busy = self.noise.uniform(1, 3) if self.noise.random() < 0.125 else 1
        start = max(self.gpu_free, self.now + self.host * busy / 2)
        self.now += launch + self.host * (busy - 1)
        target = self.target_time(rows, prefill_rows, requests)
        ready = max(start + target * self.noise.uniform(0.98, 1.02), self.now)
        # The tokens are sent before the draft pass runs.
        self.gpu_free = ready + bool(self.room) * (0.7 + 0.008 * len(self.left))
        return [step, ready, rows, each * requests + len(prompts)]

    def _report(self, controller, step, rows):
        requests, verified = len(step.scheduled_spec_decode_tokens), []
        if requests:
            verified = (rows - requests + np.arange(requests)) // requests
            if self.sizes.has_trees:
                accepted = self.noise.poisson(self.tokens(rows, requests) - 1, requests)
                self.histogram = self.histogram + requests * self.tree_histogram
            else:
                draws = self.noise.random((requests, 1))
                right = (draws < self.quality * CHANCES[self.sizes]).sum(1)
                accepted = np.minimum(right, verified)
            verified = verified.tolist()
            for counts in zip(verified, accepted.tolist(), strict=True):
                controller.observe_request(*counts)
        has_trees = self.sizes.has_trees
        report = StepReport(has_trees, self.histogram if has_trees else None)
        output = SimpleNamespace(report=report, num_verified_tokens_per_req=verified)
        controller.observe_step(step, output)


class FixedPolicy:
    """It takes one size, or beside a prefill the nearest rows that fill a graph."""

    def __init__(self, sizes, index):
        self.sizes, self.index = sizes, index

    def _pick(self, values):
        return int(values[min(self.index, len(values) - 1)])

    def num_drafts(self, step):
        return self._pick(self.sizes.choices(len(step.num_scheduled_tokens)).widths)

    def num_decode_rows(self, step):
        requests = len(step.scheduled_spec_decode_tokens)
        rows = self._pick(self.sizes.choices(len(step.num_scheduled_tokens)).rows)
        if prefill := sum(map(step.num_scheduled_tokens.get, step.scheduled_new_reqs)):
            filling = self.sizes.rows_beside(prefill, requests)
            return int(filling[np.abs(filling - rows).argmin()])
        return rows

    def observe_request(self, num_verified, num_accepted):
        pass

    def observe_step(self, step, output):
        pass
