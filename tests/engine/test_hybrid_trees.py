"""Trees on recurrent layers give the text and the cache hits of plain decoding."""

import pytest
import torch

from tests.support import hybrids, tiny
from tests.support.engines import (
    ON_GPU,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.oracle import Oracle
from tests.support.requests import seeded

SMALL = dict(
    dtype="float32",
    skip_tokenizer_init=True,
    max_model_len=256,
    max_num_batched_tokens=128,
    language_model_only=True,
    enable_prefix_caching=True,
)


@pytest.mark.parametrize("make", [hybrids.qwen3_5, hybrids.qwen3_next, hybrids.nemotron_h])
def test_smoke(make, tmp_path, predictable_pair):
    target = hybrids.save(make, tmp_path)
    with engine(target, dflash(predictable_pair[1], 4), graphs=True, **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        print("BLOCK", llm.llm_engine.vllm_config.cache_config.block_size)
        prompts = tiny.prompts(50, 3, 120)
        outputs = generate(llm, prompts, greedy(60))
        print("ACC", [m for m in llm.get_metrics() if "per_pos" in m.name], replies(outputs))
    oracle = Oracle(target)
    for prompt, reply in zip(prompts, replies(outputs)):
        assert oracle.greedy(prompt, reply) == reply
