"""Trees on recurrent layers give the text and the cache hits of plain decoding."""

import pytest
from PIL import Image

from tests.support import hybrids, tiny
from tests.support.engines import (
    NO_DRAFT,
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

pytestmark = pytest.mark.cpu_only  # vLLM's recurrent layers have no fp32 on a GPU.
DEPTH, BLOCK = 4, 64
SMALL = dict(
    max_model_len=208,
    max_num_batched_tokens=96,
    enable_prefix_caching=True,
    block_size=BLOCK,
)
TEXT_ONLY = SMALL | dict(skip_tokenizer_init=True, language_model_only=True)
FEW_BLOCKS = dict(num_gpu_blocks_override=17)
# The length of a prompt, and how it is continued. Most replies cross into a new block.
REQUESTS = [
    (110, greedy(40)),
    (1, greedy(12)),
    (55, seeded(1, 24)),
    (50, seeded(2, 24, temperature=1.5, top_k=3, top_p=0.9)),
    (60, seeded(3, 12, frequency_penalty=0.5)),
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = hybrids.save(hybrids.qwen3_5, tmp_path_factory.mktemp("qwen"))
    return hybrids.add_processor(folder)


@pytest.fixture(scope="module")
def draft(predictable_pair):
    return predictable_pair[1]


def converse(llm):
    """The second turn finds a state that was saved in the middle of a path."""
    lengths, params = zip(*REQUESTS, strict=True)
    prompts = tiny.prompts(*lengths)
    outputs = generate(llm, prompts, list(params))
    generate(llm, prompts[:1], greedy(1))  # The others may have evicted its blocks.
    turns = generate(llm, prompts[:1], params[0])
    turns += generate(llm, [prompts[0] + replies(turns)[0] * 2], greedy(8))
    image = {"image": Image.effect_mandelbrot((192, 128), (-2, -1, 1, 1), 20)}
    asked = {"prompt": hybrids.IMAGE_PROMPT, "multi_modal_data": image}
    outputs += llm.generate(asked, seeded(4, 24), use_tqdm=False)
    assert (
        outputs[-1].prompt_token_ids.count(hybrids.IMAGE_TOKENS["image_token_id"]) > 4
    )
    outputs += generate(llm, prompts[4:], params[4])  # A step may have only chains.
    return replies(outputs + turns), [turn.num_cached_tokens for turn in turns]


def check_text(llm, target, tokens=30):
    prompts, oracle = tiny.prompts(50, 1, 110), Oracle(target)
    outputs = generate(llm, prompts, greedy(tokens))
    for prompt, reply in zip(prompts, replies(outputs), strict=True):
        assert oracle.greedy(prompt, reply) == reply


def test_the_defaults_with_images_cache_hits_and_preemption(qwen, draft):
    options = SMALL | FEW_BLOCKS | dict(limit_mm_per_prompt={"image": 1, "video": 0})
    with engine(qwen, None, NO_DRAFT, **options) as llm:
        plain, plain_hits = converse(llm)
    with engine(qwen, dflash(draft, DEPTH), graphs=True, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        assert llm.llm_engine.vllm_config.cache_config.block_size == BLOCK
        ours, hits = converse(llm)
        assert counter(llm, "num_preemptions") > 0
        assert all(read_acceptance(llm).histogram[: DEPTH + 1])
    assert ours == plain
    assert hits == plain_hits == [BLOCK, 2 * BLOCK]


@pytest.mark.parametrize(
    ("make", "budget"), [(hybrids.qwen3_next, 20), (hybrids.nemotron_h, "auto")]
)
def test_other_families(make, budget, draft, tmp_path):
    target = hybrids.save(make, tmp_path)
    spec = dflash(draft, DEPTH, speculator_options={"verify_budget": budget})
    options = TEXT_ONLY | dict(enable_prefix_caching=budget == "auto")
    with engine(target, spec, graphs=True, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        check_text(llm, target)
        if budget == "auto":  # A prefill in a graph saves its state at a block's end.
            [prompt] = tiny.prompts(BLOCK + 4, seed=3)
            llm.collective_rpc("count_replays")
            first = generate(llm, [prompt], greedy(1))
            assert llm.collective_rpc("take_replays")[0]["target"]
            [again] = outputs = generate(llm, [prompt], greedy(12))
            assert first[0].num_cached_tokens == 0 and again.num_cached_tokens == BLOCK
            [reply] = replies(outputs)
            assert Oracle(target).greedy(prompt, reply) == reply
        assert read_acceptance(llm).tokens_a_step > 1.5


def test_experts_and_dflash2_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    target = hybrids.save(hybrids.qwen3_5_moe, tmp_path / "target")
    spec = dflash(tiny.save_dflash2(tmp_path / "draft", **tiny.WIDE), 3)
    with engine(target, spec, OUR_DFLASH2, tensor_parallel_size=2, **TEXT_ONLY) as llm:
        assert llm.collective_rpc("has_trees") == [True, True]
        check_text(llm, target, 20)
        assert read_acceptance(llm).tokens_a_step > 1.2


def test_a_hybrid_that_finds_no_trees_runs_vllms_chains(qwen, draft, monkeypatch):
    monkeypatch.setattr(attention, "KNOWN_IMPLS", ())
    with engine(qwen, dflash(draft, DEPTH), **TEXT_ONLY) as llm:
        assert llm.collective_rpc("has_trees") == [False]
        assert llm.collective_rpc("max_drafts") == [DEPTH]
        check_text(llm, qwen, 16)
