"""A tiny random Qwen3 gives transformers' tokens under each of vLLM's options."""

import inspect

import pytest
import torch

from tests.support import tiny
from tests.support.custom import CountingScheduler
from tests.support.engines import (
    DEFAULTS,
    NO_DRAFT,
    STOCK,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.oracle import Oracle
from vllm import SamplingParams

SCHEDULE = [(1, 2, 7), (3, 8, 2)]


def check(target, spec, **options):
    """Returns how many tokens were drafted."""
    prompts = tiny.prompts(1, 16, 45)
    with engine(
        target, spec, dtype="float32", skip_tokenizer_init=True, **options
    ) as llm:
        ours = replies(generate(llm, prompts, greedy(24)))
        drafted = counter(llm, "spec_decode_num_draft_tokens")
    oracle = Oracle(target)
    assert ours == [oracle.greedy(*pair) for pair in zip(prompts, ours, strict=True)]
    return drafted


@pytest.mark.parametrize(
    "options",
    [
        dict(
            use_local_argmax_reduction=True,
            num_speculative_tokens_per_batch_size=SCHEDULE,
        ),
        pytest.param(dict(enable_adaptive_verification=True), marks=pytest.mark.gpu),
    ],
    ids=["local argmax, K by batch size", "adaptive verification"],
)
def test_with_stocks_options(target, draft, options):
    assert check(target, dflash(draft, speculator_options={}, **options)) > 0


def test_a_users_scheduler_and_worker_run_under_ours(target, draft):
    own = dict(
        scheduler_cls=CountingScheduler, worker_cls="tests.support.custom.OwnWorker"
    )
    spec = dflash(draft, speculator_options=DEFAULTS | {"verify_budget": 9})
    with engine(
        target, spec, skip_tokenizer_init=True, async_scheduling=False, **own
    ) as llm:
        generate(llm, tiny.prompts(5), greedy(3))
        core = llm.llm_engine.engine_core.engine_core
        runner = core.model_executor.driver_worker.worker.model_runner
        assert core.scheduler.steps >= runner.steps > 0 and runner.trees
        for part in core.scheduler, runner, runner.model_state:
            assert not [
                n for n in vars(part) if inspect.isfunction(getattr(type(part), n, 0))
            ]


def test_without_a_draft_nothing_is_ours(target, caplog):
    assert check(target, None, expect=NO_DRAFT) == 0
    assert "Initializing" in caplog.text and "vllm-burst is" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_pipeline_parallel(target, draft, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    spec = dflash(draft, speculator_options={"context_lookup": True})
    assert check(target, spec, pipeline_parallel_size=2) > 0


def test_what_we_do_not_serve_runs_on_stock_and_says_why(target, draft, caplog):
    spec = dflash(draft, rejection_sample_method="fly", fly_window_size=2)
    check(target, spec | {"fly_entropy_threshold": 1e9}, expect=STOCK)
    assert "inactive, since rejection_sample_method is 'fly'" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", ["greedy", "probabilistic"])
def test_the_host_never_waits_for_the_gpu(target, draft, drafts):
    params = [
        SamplingParams(max_tokens=16, ignore_eos=True, **fields)
        for fields in (
            dict(temperature=0),
            {},
            dict(top_p=0.9),
            dict(frequency_penalty=1),
        )
    ]
    spec = dflash(draft, draft_sample_method=drafts)
    with engine(target, spec, skip_tokenizer_init=True) as llm:
        llm.collective_rpc("forbid_synchronization")
        outputs = generate(llm, tiny.prompts(3, 20, 7, 90), params)
    assert [len(reply) for reply in replies(outputs)] == [16] * 4
