"""What a KV connector stores beside trees gives transformers' text once loaded."""

import pytest

from tests.support import hybrids, tiny
from tests.support.engines import (
    ON_GPU,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.offloading import HostRuntime
from tests.support.oracle import Oracle
from vllm.config import KVTransferConfig
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

pytestmark = pytest.mark.skipif(ON_GPU, reason="the comparison needs fp32")
SMALL = dict(
    graphs=True,
    block_size=16,
    skip_tokenizer_init=True,
    enable_prefix_caching=True,
    max_model_len=208,
    max_num_batched_tokens=96,
    num_gpu_blocks_override=40,
)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With no window, the draft's pages are not in the tensors of the target's."""
    folder = tiny.save_target(tmp_path_factory.mktemp("target"), **tiny.WIDE)
    tiny.rewrite(folder, tiny.four_likely)
    return folder


@pytest.fixture(scope="module")
def spec(predictable_pair):
    return dflash(predictable_pair[1], 4)


@pytest.fixture
def offloading(monkeypatch):
    registry = DeviceRuntimeFactory._registry
    monkeypatch.setitem(registry, PlatformEnum.OOT, lambda: HostRuntime)
    options = dict(cpu_bytes_to_use=1 << 25, offload_prompt_only=False)
    return dict(kv_role="kv_both", kv_connector_extra_config=options)


def check_text(llm, oracle, prompts, tokens):
    """Give the whole texts, and how many prompt tokens the connector loaded."""
    assert llm.reset_prefix_cache()
    outputs = generate(llm, prompts, greedy(tokens))
    answers = replies(outputs)
    for prompt, reply in zip(prompts, answers, strict=True):
        assert oracle.greedy(prompt, reply) == reply
    texts = [prompt + reply for prompt, reply in zip(prompts, answers, strict=True)]
    return texts, [output.num_cached_tokens for output in outputs]


def check_second_turn(llm, target, lengths, tokens, loaded):
    oracle = Oracle(target)
    assert llm.collective_rpc("has_trees") == [True]
    texts, hits = check_text(llm, oracle, tiny.prompts(*lengths), tokens)
    assert not any(hits) and read_acceptance(llm).tokens_a_step > 1.5
    generate(llm, [[1]], greedy(2))  # Blocks are stored as later steps run.
    assert check_text(llm, oracle, texts, 12)[1] == loaded


def test_generated_tokens_are_offloaded_as_committed(target, spec, offloading):
    transfer = KVTransferConfig(
        "WatchedOffloading",
        kv_connector_module_path="tests.support.offloading",
        **offloading,
    )
    with engine(target, spec, kv_transfer_config=transfer, **SMALL) as llm:
        check_second_turn(llm, target, (5, 20), 50, loaded=[48, 64])


def test_a_state_from_the_middle_of_a_path_is_offloaded(spec, offloading, tmp_path):
    target = hybrids.save(hybrids.qwen3_5_moe, tmp_path)
    transfer = KVTransferConfig("OffloadingConnector", **offloading)
    options = SMALL | dict(block_size=64, kv_transfer_config=transfer)
    with engine(target, spec, prefix_cache_retention_interval=None, **options) as llm:
        check_second_turn(llm, target, (50,), 30, loaded=[64])


def test_prompts_that_are_saved_by_layer_stay_out_of_graphs(target, spec, tmp_path):
    transfer = KVTransferConfig(
        "ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(tmp_path)},
    )
    oracle, prompts = Oracle(target), tiny.prompts(40)
    with engine(target, spec, kv_transfer_config=transfer, **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        llm.collective_rpc("count_replays")
        [replays] = llm.collective_rpc("take_replays")
        generate(llm, tiny.prompts(20, seed=1), greedy(1))
        assert replays["target"] == 0
        assert check_text(llm, oracle, prompts, 16)[1] == [0]
        assert check_text(llm, oracle, prompts, 16)[1] == [32]
        assert replays["target"] > 0 and read_acceptance(llm).tokens_a_step > 1.5
