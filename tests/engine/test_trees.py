"""Token trees give plain decoding's very tokens, greedy or seeded."""

import pytest

from tests.support import relative_error, tiny
from tests.support.drafts import TOLERANCE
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
    replies,
)
from tests.support.oracle import Oracle
from tests.support.requests import seeded
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import attention

TREES = {"token_trees": True, "verify_budget": 20}
SMALL = dict(
    dtype="float32",
    skip_tokenizer_init=True,
    block_size=16,
    prefix_cache_retention_interval=16,
    max_model_len=128,
    max_num_batched_tokens=96,
    num_gpu_blocks_override=36,
)
# The length of a prompt, and how it is continued.
REQUESTS = [
    (70, greedy(30)),
    (100, greedy(28)),  # Up to the model's length.
    (33, seeded(1, 22)),
    (15, seeded(2, 22, temperature=1.5, top_k=3, top_p=0.9, logprobs=2)),
    (50, seeded(3, 22, frequency_penalty=0.5)),
    (64, seeded(4, temperature=1.3, stop_token_ids=[3], tokens=40)),
]


@pytest.fixture(scope="module")
def target(predictable_pair):
    return predictable_pair[0]


@pytest.fixture(scope="module")
def draft(predictable_pair):
    return predictable_pair[1]


def decode(llm, count=None):
    """The second turn finds the first's accepted paths in the prefix cache."""
    lengths, params = zip(*REQUESTS[:count], strict=True)
    prompts = tiny.prompts(*lengths)
    outputs = generate(llm, prompts, list(params))
    generate(llm, prompts[:1], params[0])
    [turn] = generate(llm, [prompts[0] + replies(outputs)[0]], greedy(6))
    assert turn.num_cached_tokens >= 80
    return [*outputs, turn]


@pytest.fixture(scope="module")
def plain(target):
    with engine(target, None, NO_DRAFT, **SMALL) as llm:
        return decode(llm)


def check_candidates(llm, oracle):
    """The draft reads the features of the accepted path, and of no other node."""
    llm.collective_rpc("record_candidates")
    [prompt] = tiny.prompts(20, seed=1)
    text = (
        prompt
        + replies(generate(llm, [prompt], seeded(5, 30, temperature=2, top_k=4)))[0]
    )
    [recorded] = llm.collective_rpc("take_candidates")
    recorded = [(length, logits) for length, logits in recorded if length <= len(text)]
    assert 3 < len(recorded) < 25
    for length, logits in recorded:
        expected = oracle.draft_logits(text, length - 1, 4).topk(15).values
        assert relative_error(logits, expected) < TOLERANCE


def test_dflash_with_lookup(target, draft, plain):
    spec = dflash(
        draft,
        4,
        speculator_options=TREES
        | {"context_lookup": True, "draft_weights": "original", "draft_head": "full"},
    )
    with engine(target, spec, graphs=True, **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        outputs = decode(llm)
        assert counter(llm, "num_preemptions") > 0
        assert read_acceptance(llm).tokens_a_step > 2
        check_candidates(llm, Oracle(target, draft))
    assert replies(outputs) == replies(plain)
    assert outputs[5].outputs[0].finish_reason == "stop"
    ours, expected = (
        [
            entry.logprob
            for place in run[3].outputs[0].logprobs
            for entry in place.values()
        ]
        for run in (outputs, plain)
    )
    assert ours == pytest.approx(expected, abs=5e-2 if ON_GPU else 1e-3)


def test_the_defaults_replay_graphs_for_short_prefills_too(target, draft, plain):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "max_cudagraph_capture_size": 80}
    options = SMALL | dict(graphs=True, compilation_config=graphs | {"mode": 0})
    with engine(target, dflash(draft, 4), **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        assert llm.collective_rpc("draft_formats") == [("fp8", "shortlist")]
        assert replies(decode(llm, 3)) == replies([*plain[:3], plain[-1]])
        assert read_acceptance(llm).tokens_a_step > 1.5
        llm.collective_rpc("count_replays")
        [replays] = llm.collective_rpc("take_replays")
        for length, expected in (90, 0), (60, 1):
            generate(llm, tiny.prompts(length, seed=length), greedy(1))
            assert replays["target"] == expected
        generate(llm, tiny.prompts(5), greedy(12))
        assert replays["draft"] > 0


def test_an_engine_that_finds_no_trees_is_sized_for_chains(
    target, draft, plain, monkeypatch, caplog
):
    monkeypatch.setattr(attention, "KNOWN_IMPLS", ())
    options = SMALL | dict(graphs=True, kernel_config={"enable_jit_warmup": not ON_GPU})
    with engine(target, dflash(draft, 4), **options) as llm:
        assert llm.collective_rpc("has_trees") == [False]
        assert llm.collective_rpc("max_drafts") == [4]
        graphs = llm.llm_engine.vllm_config.compilation_config
        stocks_limit = graphs.max_prefill_cudagraph_capture_tokens
        assert graphs.max_decode_cudagraph_capture_tokens == stocks_limit > 0
        assert replies(decode(llm, 3)) == replies([*plain[:3], plain[-1]])
    assert "token_trees: off, since the attention backend is" in caplog.text
    assert "verify_budget: auto, 0 to 4 drafts a request" in caplog.text


@pytest.mark.parametrize("ranks", [1 if ON_GPU else 2])
def test_dflash2_without_lookup(target, tmp_path, plain, ranks, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    options = DEFAULTS | {"context_lookup": False}
    spec = dflash(
        tiny.save_dflash2(tmp_path, **tiny.WIDE), 3, speculator_options=options
    )
    options = dict(SMALL, tensor_parallel_size=ranks, async_scheduling=False)
    with engine(target, spec, OUR_DFLASH2, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True] * ranks
        assert replies(decode(llm, 3)) == replies([*plain[:3], plain[-1]])
        assert read_acceptance(llm).tokens_a_step > 1.2
