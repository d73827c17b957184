"""The budget, against a simulated card and draft, and the defaults that turn it on."""

from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.engines import configure
from vllm.plugins.burst import defaults
from vllm.v1.worker.gpu.spec_decode.burst.budget import Budget, Load, Menu, odds
from vllm.v1.worker.gpu.spec_decode.burst.options import DRAFT_CHAINS, Options

TREES, CHAINS = Menu(7, 62, 8192, True), Menu(7, 7, 8192, False)
# The chance of each node, or of each draft of a chain.
GOOD = {TREES: 0.7 / np.arange(1, 63), CHAINS: 0.75 ** np.arange(1, 8)}


def serve(budget, requests, steps, knee=200, quality=1.0):
    """The tokens a second, as a share of the best fixed choice's, and the rows used."""
    menu, load, random = budget.menu, Load(requests), np.random.default_rng(0)
    chances, used, totals = GOOD[menu], Counter(), np.zeros(2)
    levels = (-odds.LEVELS_AN_OCTAVE * np.log2(chances)).astype(int)
    counts = np.bincount(levels, minlength=odds.LEVELS).cumsum()

    def yields(rows):
        width, places = rows / requests - 1, np.arange(menu.most + 1)
        accepted = quality * np.interp(width, places, np.append(0, chances.cumsum()))
        return 1 + accepted, max(1, rows / knee) + (rows > requests) * 0.15

    for _ in range(steps):
        rows, tally = requests * (budget.width(load) + 1), None
        drafting = np.arange(requests * (rows > requests))
        if menu.has_trees and len(drafting):
            rows, tally = budget.rows(load, 0), budget.odds.tally + requests * counts
        verified = (rows - requests + drafting) // requests
        if menu.has_trees:
            accepted = random.poisson(yields(rows)[0] - 1, len(drafting))
        else:
            right = random.random((len(drafting), 1)) < quality * chances
            accepted = np.minimum(right.sum(1), verified)
        budget.observe(verified, accepted, tally)
        # One step in eight meets a busy host.
        delay = random.uniform(0.98, 1.02) + (random.random() < 0.125)
        budget.observe_time(load, rows, yields(rows)[1] * delay)
        used[rows] += 1
        totals += yields(rows)
    best = max(np.divide(*yields(rows)) for rows in menu.choices(requests).rows)
    return np.divide(*totals) / best, used


@pytest.mark.parametrize("menu", [TREES, CHAINS], ids=["trees", "chains"])
@pytest.mark.parametrize("requests", [1, 4, 16, 128])
@pytest.mark.parametrize("knee", [16, 200, 2000], ids=["experts", "dense", "wide"])
def test_it_finds_the_best_size_of_step(menu, requests, knee):
    budget = Budget(menu)
    serve(budget, requests, 400, knee)
    assert serve(budget, requests, 600, knee)[0] > 0.95


@pytest.mark.parametrize("menu", [TREES, CHAINS], ids=["trees", "chains"])
@pytest.mark.parametrize("requests", [1, 16])
def test_a_useless_draft_stops_and_a_useful_one_comes_back(menu, requests):
    budget = Budget(menu)
    share, used = serve(budget, requests, 1000, quality=0)
    assert share > 0.98 and used[requests] > 850
    share, used = serve(budget, requests, 1000)
    assert share > 0.85 and used[requests] < 200


def test_a_prefill_leaves_fewer_rows_for_drafts():
    budget = Budget(TREES)
    assert budget.rows(Load(4), 2000) < budget.rows(Load(4), 0)


@pytest.mark.parametrize("menu", [TREES, CHAINS, Menu(15, 20, 64, True)])
def test_every_choice_fits_a_step(menu):
    for requests in range(1, min(menu.max_rows, 1100)):
        _, rows, widths, _ = menu.choices(requests)
        assert (rows[0], widths[0]) == (requests, 0) and (np.diff(rows) > 0).all()
        assert (rows <= requests * (widths + 1)).all() and widths.max() <= menu.most
        assert rows[-1] <= max(menu.most_rows(requests), requests)


@pytest.mark.parametrize(
    ("on_gpu", "spec", "engine", "expected"),
    [
        (True, {}, {}, (True, True, "auto", 62)),
        (False, {}, {}, (False, False, None, 3)),
        (False, {"verify_budget": "auto"}, {}, (True, True, "auto", 62)),
        (True, {"verify_budget": 32}, {}, (True, True, 32, 32)),
        (True, {"verify_budget": None}, {}, (True, True, None, 3)),
        (True, {"token_trees": False}, {}, (True, False, "auto", 3)),
        (True, DRAFT_CHAINS, {}, (False, False, None, 3)),
        (True, {}, {"max_model_len": 60}, (True, True, "auto", 10)),
        (True, {}, {"pipeline_parallel_size": 2}, (True, False, None, 3)),
        (True, {}, {"enable_lora": True}, (True, True, None, 3)),
        (True, {}, {"load_format": "sharded_state"}, (False, False, None, 3)),
    ],
)
def test_defaults(target, draft, monkeypatch, on_gpu, spec, engine, expected):
    platform = Mock(wraps=defaults.current_platform, is_cuda=lambda: on_gpu)
    monkeypatch.setattr(defaults, "current_platform", platform)
    config = configure(target, draft, spec={"speculator_options": spec}, **engine)
    options = Options.of(config)
    found = options.context_lookup, options.token_trees, options.verify_budget
    assert (*found, config.num_speculative_tokens) == expected
    assert config.speculator_config.num_query_tokens == 4


@pytest.mark.parametrize(
    "tuning",
    [{"draft_sample_method": "probabilistic"}, {"rejection_sample_method": "block"}],
)
def test_stocks_own_tuning_keeps_chains(target, draft, monkeypatch, tuning):
    platform = Mock(wraps=defaults.current_platform, is_cuda=lambda: True)
    monkeypatch.setattr(defaults, "current_platform", platform)
    assert configure(target, draft, spec=tuning).speculator_options == DRAFT_CHAINS
