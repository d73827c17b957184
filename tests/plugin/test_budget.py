"""The budget, against a simulated card and draft."""

from collections import Counter

import numpy as np
import pytest

from vllm.v1.core.sched.burst.budget import Budget, Load
from vllm.v1.spec_decode.burst.messages import BINS_PER_OCTAVE, NUM_BINS
from vllm.v1.spec_decode.burst.step_sizes import StepSizes

TREES, CHAINS = StepSizes(7, 62, 8192, True), StepSizes(7, 7, 8192, False)
# The chance of each node, or of each draft of a chain.
GOOD = {TREES: 0.7 / np.arange(1, 63), CHAINS: 0.75 ** np.arange(1, 8)}


def serve(budget, requests, steps, knee=200, quality=1.0):
    """The tokens a second, as a share of the best fixed choice's, and the rows used."""
    sizes, load, random = budget.sizes, Load(requests), np.random.default_rng(0)
    probs, used, totals = GOOD[sizes], Counter(), np.zeros(2)
    bins = (-BINS_PER_OCTAVE * np.log2(probs)).astype(int)
    counts = np.bincount(bins, minlength=NUM_BINS).cumsum()

    def yields(rows):
        width, places = rows / requests - 1, np.arange(sizes.max_drafts + 1)
        accepted = quality * np.interp(width, places, np.append(0, probs.cumsum()))
        return 1 + accepted, max(1, rows / knee) + (rows > requests) * 0.15

    for _ in range(steps):
        rows, histogram = requests * (budget.width(load) + 1), None
        drafting = np.arange(requests * (rows > requests))
        if sizes.has_trees and len(drafting):
            rows, histogram = (
                budget.rows(load, 0),
                budget.acceptance.histogram + requests * counts,
            )
        verified = (rows - requests + drafting) // requests
        if sizes.has_trees:
            accepted = random.poisson(yields(rows)[0] - 1, len(drafting))
        else:
            right = random.random((len(drafting), 1)) < quality * probs
            accepted = np.minimum(right.sum(1), verified)
        budget.observe(verified, accepted, histogram)
        # One step in eight meets a busy host.
        delay = random.uniform(0.98, 1.02) + (random.random() < 0.125)
        budget.observe_time(load, rows, yields(rows)[1] * delay)
        used[rows] += 1
        totals += yields(rows)
    best = max(np.divide(*yields(rows)) for rows in sizes.choices(requests).rows)
    return np.divide(*totals) / best, used


@pytest.mark.parametrize("sizes", [TREES, CHAINS], ids=["trees", "chains"])
@pytest.mark.parametrize("requests", [1, 4, 16, 128])
@pytest.mark.parametrize("knee", [16, 200, 2000], ids=["experts", "dense", "wide"])
def test_it_finds_the_best_size_of_step(sizes, requests, knee):
    budget = Budget(sizes)
    serve(budget, requests, 400, knee)
    assert serve(budget, requests, 600, knee)[0] > 0.95


@pytest.mark.parametrize("sizes", [TREES, CHAINS], ids=["trees", "chains"])
@pytest.mark.parametrize("requests", [1, 16])
def test_a_useless_draft_stops_and_a_useful_one_comes_back(sizes, requests):
    budget = Budget(sizes)
    share, used = serve(budget, requests, 1000, quality=0)
    assert share > 0.98 and used[requests] > 850
    share, used = serve(budget, requests, 1000)
    assert share > 0.85 and used[requests] < 200


def test_a_prefill_leaves_fewer_rows_for_drafts():
    budget = Budget(TREES)
    assert budget.rows(Load(4), 2000) < budget.rows(Load(4), 0)


@pytest.mark.parametrize("sizes", [TREES, CHAINS, StepSizes(15, 20, 64, True)])
def test_every_choice_fits_a_step(sizes):
    for requests in range(1, min(sizes.max_num_tokens, 1100)):
        _, rows, widths, _ = sizes.choices(requests)
        assert (rows[0], widths[0]) == (requests, 0) and (np.diff(rows) > 0).all()
        assert (
            rows <= requests * (widths + 1)
        ).all() and widths.max() <= sizes.max_drafts
        assert rows[-1] <= max(sizes.max_rows(requests), requests)
