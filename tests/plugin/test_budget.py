"""The budget, against a simulated card and draft."""

import numpy as np
import pytest

from tests.support.card import CARDS, CHAINS, PLAN, TREES, Engine, FixedPolicy
from vllm.v1.core.sched.burst.budget import Budget, Load
from vllm.v1.core.sched.burst.controller import BudgetController
from vllm.v1.spec_decode.burst.step_sizes import StepSizes

both_shapes = pytest.mark.parametrize("sizes", [TREES, CHAINS], ids=["trees", "chains"])


def controller():
    return BudgetController(PLAN, runs_on_every_rank=False)


@both_shapes
@pytest.mark.parametrize("requests", [1, 8, 128])
@pytest.mark.parametrize("card", list(CARDS))
def test_it_is_as_fast_as_the_best_fixed_size(card, requests, sizes):
    """With 128 requests nearly every step has a prefill."""
    tokens = int(3000 * requests**0.8)
    best = max(
        Engine(card, sizes, requests).serve(FixedPolicy(sizes, index), tokens)[0]
        for index in range(len(sizes.choices(requests).rows))
    )
    engine, budget = Engine(card, sizes, requests), controller()
    engine.serve(budget, tokens // 3)
    assert engine.serve(budget, tokens)[0] > 0.96 * best


@pytest.mark.parametrize("card", ["dense", "hybrid", "experts"])
@pytest.mark.parametrize(("requests", "context"), [(1, 32e3), (1, 128e3), (8, 32e3)])
def test_the_first_long_reply_is_near_the_best_fixed_size(card, requests, context):
    """One reply ends before the budget has timed a second size."""

    def speed(policy, tokens):
        engine = Engine(card, TREES, requests, context=context)
        engine.left += 1e6
        return engine.serve(policy, tokens * requests)[0]

    choices = range(len(TREES.choices(requests).rows))
    best = max(speed(FixedPolicy(TREES, index), 300) for index in choices)
    assert speed(controller(), 300) > 0.9 * best


@pytest.mark.parametrize("rows", [8, 16])
def test_it_stays_within_the_rows_of_a_small_batch_kernel(rows):
    engine, budget = Engine(f"cliff at {rows}", TREES, 1), controller()
    engine.serve(budget, 2000)
    _, used = engine.serve(budget, 3000)
    assert used[rows] > 0.85 * used.total()


@both_shapes
@pytest.mark.parametrize("requests", [1, 16])
def test_a_useless_draft_stops_and_a_useful_one_comes_back(sizes, requests):
    engine, budget = Engine("dense", sizes, requests), controller()

    def count_plain_steps(quality):
        engine.quality = quality
        _, used = engine.serve(budget, 2000 * requests)
        return sum(used[rows] for rows in range(requests + 1)), used.total()

    plain, total = count_plain_steps(0)
    assert plain > 0.85 * total
    assert count_plain_steps(1)[0] < 200


def test_a_prefill_leaves_fewer_rows_for_drafts():
    budget = Budget(TREES)
    assert budget.rows(Load(4), 2000) < budget.rows(Load(4), 0)


@pytest.mark.parametrize("sizes", [TREES, CHAINS, StepSizes(15, 20, 64, True)])
def test_every_choice_fits_a_step(sizes):
    for requests in range(1, min(sizes.max_num_tokens, 1100)):
        rows, widths = sizes.choices(requests)
        assert (rows[0], widths[0]) == (requests, 0) and (np.diff(rows) > 0).all()
        assert (rows <= requests * (widths + 1)).all()
        assert widths.max() <= sizes.max_drafts
        assert rows[-1] <= max(sizes.max_rows(requests), requests)
