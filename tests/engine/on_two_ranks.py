"""test_ranks.py runs these on both ranks at once, as RL trainers run vLLM."""

import os
import random
from itertools import count
from types import SimpleNamespace

import pytest
from torch.distributed import TCPStore

from tests.support import engines, tiny
from tests.support.drafts import SYNTHETIC, check
from tests.support.eagle import Eagle3
from tests.support.engines import (
    DEFAULTS,
    OUR_DFLASH2,
    OUR_DSPARK,
    OURS,
    dflash,
    dspark,
    generate,
    greedy,
    replies,
)
from tests.support.oracle import Oracle
from tests.support.requests import SMALL
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.utils.network_utils import get_open_port
from vllm.v1.core.sched.burst import controller
from vllm.v1.worker.gpu.spec_decode.burst.drafting import pass_count


@pytest.fixture(autouse=True)
def own_rendezvous(request, monkeypatch):
    """An engine destroys its process group, and torchrun's store can make only one."""
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        store.set(request.node.name, str(get_open_port()))
    monkeypatch.setenv("MASTER_PORT", store.get(request.node.name).decode())
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "False")


def start(target, spec, expect=OURS, **options):
    options |= dict(distributed_executor_backend="external_launcher", seed=0)
    return engines.engine(
        target, spec, expect, tensor_parallel_size=2, **SMALL | options
    )


def check_text(llm, target, tokens):
    prompts, oracle = tiny.prompts(9, 30, 4), Oracle(target)
    ours = replies(generate(llm, prompts, greedy(tokens)))
    assert ours == [oracle.greedy(*pair) for pair in zip(prompts, ours, strict=True)]


def test_ranks_with_different_clocks_choose_one_budget(tmp_path, monkeypatch):
    noise, clock = random.Random(os.environ["RANK"]), [1.0]

    def tick():
        clock[0] += 10 ** noise.uniform(-3, 0)
        return clock[0]

    wide = dict(vocab_size=8200)
    target = tiny.save_predictable_target(tmp_path / "target", **wide)
    with start(target, dflash(tiny.save_draft(tmp_path / "draft", **wide))) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        assert llm.collective_rpc("draft_formats") == [("fp8", "shortlist")]
        with monkeypatch.context() as patch:
            patch.setattr(controller, "time", SimpleNamespace(perf_counter=tick))
            check_text(llm, target, 60)
        assert clock[0] > 1
        budget = (
            llm.llm_engine.engine_core.engine_core.scheduler.budget_controller.budget
        )
        timed = {key: costs.ratios for key, costs in budget.costs.items()}
        assert any(timed.values())
        assert controller.get_tp_group().broadcast_object(timed) == timed


def test_ranks_with_different_clocks_run_the_same_passes(
    predictable_pair, tmp_path, monkeypatch
):
    """Only the first rank finds the passes slow, and each pass has collectives."""
    monkeypatch.setattr("vllm.v1.core.sched.burst.budget.ROUND_STEPS", 8)
    target, draft = predictable_pair[0], Eagle3(predictable_pair[0], tmp_path)
    clock = count(step=2 * (os.environ["RANK"] == "0")).__next__
    spec = draft.spec(speculator_options=DEFAULTS)
    with start(target, spec, draft.live) as llm, monkeypatch.context() as patch:
        patch.setattr(pass_count, "time", SimpleNamespace(perf_counter=clock))
        generate(llm, tiny.prompts(9), greedy(100))
        [passes] = llm.collective_rpc(lambda w: w.model_runner.speculator.passes.chosen)
        assert passes < 3 or engines.ON_GPU


def test_sampling_sharded_by_batch(target, draft, caplog):
    options = DEFAULTS | dict(verify_budget=None, context_lookup=True)
    spec = dflash(draft, speculator_options=options)
    with start(target, spec, enable_batch_sharded_sampling=True) as llm:
        assert llm.collective_rpc(lambda w: bool(w.model_runner.batch_sharder)) == [
            True
        ]
        check_text(llm, target, 10)


@pytest.mark.parametrize("method", ["dflash", "dflash2", "dspark"])
def test_drafts_equal_the_references(target, draft, tmp_path, method):
    if method == "dspark":
        oracle = SpeculatorsOracle(target, tmp_path, "dspark", shortlist=200)
        spec, expect = dspark(tmp_path, 8, dspark_draft_topk=200), OUR_DSPARK
    elif method == "dflash2":
        oracle = Oracle(target, tiny.save_dflash2(tmp_path))
        spec, expect = dflash(tmp_path), OUR_DFLASH2
    else:
        oracle, spec, expect = Oracle(target, draft), dflash(draft), OURS
    with start(target, spec | SYNTHETIC, expect) as llm:
        check(llm, oracle, lambda: generate(llm, tiny.prompts(40, 7), greedy(16)))
