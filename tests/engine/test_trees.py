"""Token trees give plain decoding's very tokens, greedy or seeded.

The target has four likely tokens, so a random draft's tree is often right, and
seldom along its first branch. Half of its layers have a window.
"""

import pytest
import torch
from transformers import MinistralConfig, MinistralForCausalLM

from tests.support import relative_error, tiny
from tests.support.drafts import TOLERANCE
from tests.support.engines import (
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
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.plugins.burst import graphs, trees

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
WINDOW = dict(
    sliding_window=20, layer_types=["sliding_attention", "full_attention"] * 2
)


def seeded(seed, tokens=22, **fields):
    return SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True, **fields)


# The length of a prompt, and how it is continued.
REQUESTS = [
    (70, greedy(30)),
    (100, greedy(28)),  # Up to the model's length.
    (33, seeded(1)),
    (15, seeded(2, temperature=1.5, top_k=3, top_p=0.9, logprobs=2)),
    (50, seeded(3, frequency_penalty=0.5)),
    (64, seeded(4, temperature=2, stop_token_ids=list(range(4, 130)), tokens=40)),
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    def four_likely(tensors):
        head = tensors["lm_head.weight"]
        head[:4], head[4:] = 9 * torch.cat([head[:2], -head[:2]]), 0.1 * head[4:]
        return tensors

    torch.manual_seed(0)
    config = MinistralConfig(**tiny.SHAPE, **WINDOW, num_hidden_layers=tiny.DEPTH)
    folder = tiny.save(MinistralForCausalLM(config), tmp_path_factory.mktemp("target"))
    tiny.edit(folder, {"architectures": ["MistralForCausalLM"]})
    tiny.rewrite(folder, four_likely)
    return folder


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
    with engine(target, spec, **SMALL) as llm:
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


def test_the_budget_with_prefills_on_our_attention(target, draft, plain, monkeypatch):
    """Without a GPU, a step is told that it has a graph, and then runs eagerly."""
    lone_prefills, real = [], trees.TreeAttention.prepare

    def prepare(attention, batch):
        real(attention, batch)
        if batch.has_prefill and not batch.num_draft_tokens:
            lone_prefills.append((batch.num_tokens <= 80, attention.is_needed))

    monkeypatch.setattr(trees.TreeAttention, "prepare", prepare)
    monkeypatch.setattr(graphs, "most_tree_rows", lambda config: 80)
    spec = dflash(draft, 4, speculator_options={"verify_budget": "auto"})
    with engine(target, spec, **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        assert replies(decode(llm, 3)) == replies([*plain[:3], plain[-1]])
    assert set(lone_prefills) == {(True, True), (False, False)}


@pytest.mark.parametrize("ranks", [1 if ON_GPU else 2])
def test_dflash2_without_lookup(target, tmp_path, plain, ranks, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    spec = dflash(
        tiny.save_dflash2(tmp_path),
        3,
        speculator_options=TREES | {"context_lookup": False},
    )
    options = dict(SMALL, tensor_parallel_size=ranks, async_scheduling=False)
    with engine(target, spec, OUR_DFLASH2, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True] * ranks
        assert replies(decode(llm, 3)) == replies([*plain[:3], plain[-1]])
        assert read_acceptance(llm).tokens_a_step > 1.2
