"""8-bit weights, the shortlist head and bounded context, against exact drafts."""

from statistics import median

import pytest

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, check, regret, staggered
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DFLASH2,
    OURS,
    dflash,
    engine,
    generate,
    greedy,
    record,
)
from tests.support.oracle import Oracle

WIDE = dict(vocab_size=8200)
CHEAP = dict(draft_weights="fp8", draft_head="shortlist")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("target"), **WIDE)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return tiny.save_draft(folder, attention_bias=True, **WIDE)


def start(target, draft, options, expect=OURS, spec=None, **engine_options):
    spec = dflash(draft, **SYNTHETIC | {"speculator_options": options}, **spec or {})
    return engine(target, spec, expect, skip_tokenizer_init=True, **engine_options)


@pytest.fixture(scope="class")
def llm(target, draft):
    with start(target, draft, CHEAP) as llm:
        assert llm.collective_rpc("draft_formats") == [("fp8", "shortlist")]
        yield llm


class TestDFlash:
    def test_drafts_are_close_to_exact_ones(self, llm, target, draft):
        prompts = tiny.prompts(150, 17, 2)
        assert regret(llm, Oracle(target, draft), lambda: staggered(llm, prompts)) < 0.1

    @pytest.mark.parametrize("by_layer", [False, True])
    def test_new_weights_of_the_draft(self, llm, target, draft, tmp_path, by_layer):
        other = tiny.save_draft(tmp_path, attention_bias=True, **WIDE)
        tiny.rewrite(
            other, lambda tensors: {k: x.roll(1, 0) for k, x in tensors.items()}
        )
        assert regret(llm, Oracle(target, other)) > 1
        for folder in (other, draft):
            file = f"{folder}/model.safetensors"
            llm.collective_rpc("update_draft", args=(file, by_layer))
            llm.reset_prefix_cache()
            assert regret(llm, Oracle(target, folder)) < 0.1

    def test_a_new_head_of_the_target(self, llm, draft, tmp_path):
        other, name = tiny.save_target(tmp_path, **WIDE), "lm_head.weight"
        tiny.rewrite(other, lambda tensors: tensors | {name: tensors[name].flip(0)})
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        llm.reset_prefix_cache()
        assert regret(llm, Oracle(other, draft)) < 0.1


def test_sampled_drafts_in_int8(target, draft):
    options, spec = (
        CHEAP | {"draft_weights": "int8"},
        {"draft_sample_method": "probabilistic"},
    )
    with start(target, draft, options, spec=spec) as llm:
        assert llm.collective_rpc("draft_formats") == [("int8", "shortlist")]
        assert regret(llm, Oracle(target, draft)) < 0.02


@pytest.mark.parametrize("ranks", [1 if ON_GPU else 2])
def test_dflash2_over_a_sharded_vocabulary(target, tmp_path, ranks, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    draft = tiny.save_dflash2(
        tmp_path, {"selector_top_k": 4}, attention_bias=True, **WIDE
    )
    with start(target, draft, CHEAP, OUR_DFLASH2, tensor_parallel_size=ranks) as llm:
        assert llm.collective_rpc("draft_formats") == [("fp8", "shortlist")] * ranks
        _, drafted = record(llm, lambda: generate(llm, tiny.prompts(40, 7), greedy(10)))
    oracle, places = Oracle(target, draft), []
    for text, each in drafted:
        logits = oracle.draft_logits(text, each.anchor, 7)
        places += (logits > logits[range(7), each.tokens, None]).sum(1).tolist()
    # The selector chooses among the best four of 8,200, from both halves of them.
    assert 0 < median(places) < 4 and max(places) < 200
    assert {token > 4200 for _, each in drafted for token in each.tokens} == {
        False,
        True,
    }


def test_only_the_first_and_latest_tokens_reach_a_bounded_draft(target, draft):
    options = EXACT | {"draft_context": 64, "fuse_cache_writes": False}
    oracle = Oracle(target, draft)
    with start(target, draft, options, block_size=16) as llm:
        check(llm, oracle, lambda: generate(llm, tiny.prompts(60), greedy(16)))
        oracle.dropped = lambda length: range(16, 16 + (length - 80) // 16 * 16)
        check(
            llm, oracle, lambda: generate(llm, tiny.prompts(200, 80), greedy(24)), False
        )
