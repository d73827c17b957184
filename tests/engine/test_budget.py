"""Whatever a budget chooses from step to step, the text is the target's."""

import sys
from itertools import cycle

import pytest

from tests.support import run, tiny
from tests.support.engines import (
    DEFAULTS,
    NO_DRAFT,
    ON_GPU,
    OUR_DFLASH2,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    mtp,
    our_mtp,
    record,
    replies,
)
from tests.support.families import QWEN, Qwen
from tests.support.oracle import Oracle
from vllm import SamplingParams
from vllm.v1.core.sched.burst.budget import Budget


def agreement(oracle, outputs):
    pairs = [
        pair
        for output, reply in zip(outputs, replies(outputs), strict=True)
        for pair in zip(
            reply, oracle.greedy(output.prompt_token_ids, reply), strict=True
        )
    ]
    return sum(a == b for a, b in pairs) / len(pairs)


@pytest.mark.parametrize("drafter", ["mtp", "dflash2"][: 1 + ON_GPU])
def test_a_hybrid_whose_chains_stop_and_start(drafter, tmp_path, monkeypatch):
    widths = cycle([3, 0, 3, 3, 0, 0, 1, 1, 2])
    monkeypatch.setattr(Budget, "width", lambda budget, load: next(widths))
    if ON_GPU:  # vLLM's prefill kernels have faulted there on narrower heads.
        for key in "linear_key_head_dim", "linear_value_head_dim":
            monkeypatch.setitem(QWEN, key, 128)
    family, prompts = Qwen(tmp_path / "target"), tiny.prompts(9, 20)
    spec = mtp(speculator_options=DEFAULTS | {"token_trees": False})
    live = our_mtp(family)
    if drafter == "dflash2":
        spec, live = (
            dflash(
                tiny.save_dflash2(tmp_path / "draft"),
                3,
                speculator_options={"token_trees": False},
            ),
            OUR_DFLASH2,
        )
    options = dict(family.engine_options, skip_tokenizer_init=True)
    if ON_GPU:
        options |= dict(
            dtype="bfloat16", additional_config={"gdn_prefill_backend": "triton"}
        )
    script = [family.continued(prompt, 24) for prompt in prompts]
    with engine(family.folder, spec, live, **options) as llm:
        outputs, _ = record(
            llm, lambda: generate(llm, prompts, greedy(24)), False, script
        )
        assert counter(llm, "spec_decode_num_accepted_tokens") > 4
    # In bf16, near-ties flip.
    assert agreement(family.oracle, outputs) >= (0.85 if ON_GPU else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_defaults_compiled_and_with_no_wait_for_the_gpu(predictable_pair, cache):
    options = dict(compilation_config={}, kv_cache_dtype=cache, max_model_len=512)
    options["dtype"] = "float16" if cache == "auto" else "bfloat16"
    (target, draft), prompts = predictable_pair, tiny.prompts(300, 3, 70, 20, 9)
    params, least = [greedy(40 + 30 * n) for n in range(5)], 0.97
    options["skip_tokenizer_init"] = True
    if cache == "fp8":  # It flips many close choices, with no draft too.
        with engine(target, None, NO_DRAFT, **options | {"enforce_eager": True}) as llm:
            plain = agreement(Oracle(target), generate(llm, prompts, params))
        least = max(plain - 0.08, 0.6)
    with engine(target, dflash(draft), **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        assert llm.collective_rpc("draft_formats") == [("fp8", "shortlist")]
        llm.collective_rpc("forbid_synchronization")
        outputs = generate(llm, prompts, params)
        assert agreement(Oracle(target), outputs) > least
        assert counter(llm, "spec_decode_num_accepted_tokens") > 200
        generate(llm, prompts, SamplingParams(top_p=0.9, max_tokens=30, logprobs=1))
        forced = generate(llm, prompts, greedy(150, allowed_token_ids=[3, 5]))
        assert {token for reply in replies(forced) for token in reply} <= {3, 5}


@pytest.mark.gpu
def test_chains_replay_one_graph_for_a_step_with_a_prefill(predictable_pair):
    (target, draft), prompts = predictable_pair, tiny.prompts(100, 3, 70, 20, 9)
    spec = dflash(draft, speculator_options={"token_trees": False})
    options = dict(compilation_config={}, max_num_seqs=3, skip_tokenizer_init=True)
    with engine(target, spec, **options) as llm:
        assert llm.collective_rpc("has_trees") == [False]
        llm.collective_rpc("count_replays")
        [replays] = llm.collective_rpc("take_replays")
        generate(llm, tiny.prompts(40, seed=40), greedy(1))
        assert replays["target"] == 1
        outputs = generate(llm, prompts, [greedy(20 + 20 * n) for n in range(5)])
        assert counter(llm, "spec_decode_num_accepted_tokens") > 50
    assert agreement(Oracle(target), outputs) > 0.97


@pytest.mark.gpu
def test_batch_invariance(predictable_pair):
    """It switches kernels for the whole process, so the engine gets its own."""
    result = run(sys.executable, "-m", "tests.support.invariance", *predictable_pair)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
