"""The budget's choice of passes, against a simulated card and draft."""

from itertools import product
from statistics import median
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.card import CHAINS, PLAN, TREES, Engine
from tests.support.pass_card import FixedPasses, PassEngine
from vllm.v1.core.sched.burst import pass_scheduler
from vllm.v1.core.sched.burst.controller import BudgetController
from vllm.v1.core.sched.burst.pass_scheduler import PassController, count_gains
from vllm.v1.spec_decode.burst.messages import StepReport


def controller():
    return PassController(PLAN, runs_on_every_rank=False)


@pytest.mark.parametrize(
    ("card", "requests", "rate", "pass_ms", "gain"),
    [
        ("dense", 1, 0.5, 0.3, 1.05),
        ("dense", 8, 0.7, 1.0, 1.1),
        ("dense", 1, 0.8, 0.2, 0.97),
        ("hybrid", 64, 0.7, 0.4, 0.97),
    ],
)
def test_it_is_as_fast_as_the_best_fixed_count(card, requests, rate, pass_ms, gain):
    """`gain` is over the best fixed size with all passes."""
    setting, tokens = (card, requests, rate, pass_ms), int(2000 * requests**0.8)
    sizes = range(1, len(TREES.choices(requests).rows))
    fixed = {
        policy: PassEngine(*setting).serve(FixedPasses(*policy), tokens)[0]
        for policy in product(sizes, (1, 3, 5, PLAN.depth))
    }
    engine, budget = PassEngine(*setting), controller()
    engine.serve(budget, tokens // 3)
    speed, _ = engine.serve(budget, tokens)
    assert speed > 0.96 * max(fixed.values())
    assert speed > gain * max(fixed[size, PLAN.depth] for size in sizes)


def test_passes_come_back_with_acceptance():
    engine, budget = PassEngine("dense", 1, 0.3, 0.5), controller()
    engine.serve(budget, 1000)
    assert median(engine.passes_run[-100:]) <= 2
    engine.rate = 0.9
    engine.serve(budget, 4000)
    assert median(engine.passes_run[-100:]) >= 6


def test_chains_are_budgeted_as_a_block_drafts_are():
    ours, theirs = (
        Engine("dense", CHAINS, 8).serve(kind(PLAN, False), 8000)
        for kind in (PassController, BudgetController)
    )
    assert ours == theirs


def test_a_pass_gains_nothing_that_the_lookup_had():
    """Bit n is the nth draft's, and is set where the draft had put another first."""
    masks, lengths = [0b1, 0b100, 0b11110, 0b1000, 0], [3, 4, 6, 2, 0]
    report = StepReport(True, lookup_masks=np.array(masks), slots=np.arange(5))
    replies = [[0] * length for length in lengths]
    output = SimpleNamespace(report=report, sampled_token_ids=replies)
    assert count_gains(output, 3) == [2, 1, 1]


def test_a_rank_takes_the_first_ranks_times(monkeypatch):
    """The second rank's own passes would take no time."""
    sent, runs = [], []
    for pass_ms, broadcast in [
        (1.0, lambda message: sent.append(message) or message),
        (0.0, lambda message: sent.pop(0)),
    ]:
        group = SimpleNamespace(broadcast_object=broadcast)
        for module in pass_scheduler.__name__, BudgetController.__module__:
            monkeypatch.setattr(f"{module}.get_tp_group", lambda group=group: group)
        engine = PassEngine("dense", 4, 0.6, pass_ms)
        engine.serve(PassController(PLAN, runs_on_every_rank=True), 3000)
        runs.append(engine.passes_run)
    assert runs[0] == runs[1] and median(runs[0]) < PLAN.depth
