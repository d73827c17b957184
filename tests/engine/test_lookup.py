"""A random draft is never right, so whatever is accepted here was looked up."""

import pytest

from tests.support import tiny
from tests.support.engines import (
    NO_DRAFT,
    ON_GPU,
    OUR_DFLASH2,
    configure,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    mtp,
    replies,
)
from tests.support.families import QwenMoe
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.v1.worker.gpu.spec_decode.burst.options import DRAFT_CHAINS

LOOKUP = {"context_lookup": True, "token_trees": False}
SMALL = dict(dtype="float32", skip_tokenizer_init=True, block_size=16)
# So few tokens are allowed that every reply soon repeats itself.
FEW = dict(allowed_token_ids=[3, 5, 8])
PARAMS = [
    greedy(60, **FEW),
    greedy(53),
    SamplingParams(temperature=0.1, seed=1, max_tokens=60, ignore_eos=True, **FEW),
    SamplingParams(temperature=1, seed=2, max_tokens=30, top_k=5, ignore_eos=True),
]


def decode(llm):
    return replies(generate(llm, tiny.prompts(70, 33, 64, 50), PARAMS))


def test_past_the_drafts_depth_under_preemption(target, tmp_path):
    with engine(target, None, NO_DRAFT, **SMALL) as llm:
        plain = decode(llm)
    options = LOOKUP | {"verify_budget": 12}
    spec = dflash(tiny.save_dflash2(tmp_path), 3, speculator_options=options)
    tight = dict(num_gpu_blocks_override=20, max_num_batched_tokens=72)
    with engine(target, spec, OUR_DFLASH2, **SMALL, **tight) as llm:
        ours = decode(llm)
        # On a GPU attention multiplies in TF32, and the second reply has near-ties.
        for index in (0, 2, 3) if ON_GPU else range(4):
            assert ours[index] == plain[index]
        assert counter(llm, "num_preemptions") > 0
        assert read_acceptance(llm).by_position[11] > 0
        assert llm.collective_rpc("draft_depth") == [3]


@pytest.mark.skipif(ON_GPU, reason="these layers have no fp32 on a GPU")
def test_behind_mtp_on_a_hybrid(tmp_path, caplog):
    family, prompts = QwenMoe(tmp_path), tiny.prompts(9)
    live = ["LoopedMTPSpeculator", "BurstRejectionSampler", family.mtp_class]
    spec = mtp(speculator_options=LOOKUP | {"token_trees": True, "verify_budget": None})
    with engine(family.folder, spec, live, skip_tokenizer_init=True) as llm:
        [reply] = replies(generate(llm, prompts, greedy(32, allowed_token_ids=[3])))
        assert reply == [3] * 32 and read_acceptance(llm).by_position[2] > 0.2
    assert "Drafts are chains: token trees do not work with a draft" in caplog.text


def test_the_trained_block_limits_the_depth_and_not_the_budget(target, draft):
    options = LOOKUP | {"verify_budget": 20}
    spec = configure(target, draft, 9, spec={"speculator_options": options})
    assert (spec.num_speculative_tokens, spec.speculator_config.num_query_tokens) == (
        20,
        8,
    )
    assert options == LOOKUP | {"verify_budget": 20}


def test_stock_ignores_the_budget(target, draft, monkeypatch):
    monkeypatch.setenv("VLLM_BURST", "0")
    options = LOOKUP | {"verify_budget": 20}
    spec = configure(target, draft, spec={"speculator_options": options})
    assert (spec.num_speculative_tokens, spec.speculator_config.num_query_tokens) == (
        3,
        4,
    )


@pytest.mark.parametrize(
    ("options", "others", "message"),
    [
        (
            DRAFT_CHAINS | {"verify_budget": 9},
            {},
            "needs context_lookup or token_trees",
        ),
        (LOOKUP | {"verify_budget": 2}, {}, "at least num_speculative_tokens, 3"),
        (LOOKUP | {"verify_budget": 9}, {"enable_adaptive_verification": True}, "off"),
        (LOOKUP, {"draft_sample_method": "probabilistic"}, "needs draft_sample_method"),
        ({"verify_budget": "auto"}, {"rejection_sample_method": "block"}, "standard"),
        ({"verify_budget": "all"}, {}, "cannot have verify_budget='all'"),
    ],
)
def test_what_cannot_work_is_refused(target, draft, options, others, message):
    with pytest.raises(ValueError, match=message):
        configure(target, draft, spec={"speculator_options": options} | others)
