"""On a GPU we start and answer wherever stock does, and keep its KV cache.

The pair has Qwen3's vocabulary, which sets the warm-up's peak, and small random layers.
"""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import Qwen3Config

from tests.support import hybrids, run, tiny

pytestmark = pytest.mark.gpu
SHAPE = dict(
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=128,
    max_position_embeddings=8192,
    dtype="bfloat16",
)
# The card in GiB, max_num_batched_tokens, max_num_seqs and K.
VLLM_DEFAULTS = {
    "serve, large card": (80, 8192, 1024),
    "LLM, large card": (80, 16384, 1024),
    "serve, small card": (24, 2048, 256),
    "LLM, small card": (24, 8192, 256),
}
SETTINGS = {
    **{
        f"{name}, K={k}": (*each, k)
        for name, each in VLLM_DEFAULTS.items()
        for k in (7, 15)
    },
    # With these, vLLM's warm-ups have more requests than a draft pass holds.
    "512 tokens, 512 requests": (80, 512, 512, 7),
    "2048 tokens, 1024 requests": (80, 2048, 1024, 7),
    "1024 tokens, 256 requests": (80, 1024, 256, 7),
    "1000 tokens, 333 requests": (80, 1000, 333, 7),
}
PEAK_GIB = 9  # Of one engine.


def save_configs(folder):
    layers = dict(architectures=["Qwen3ForCausalLM"], num_hidden_layers=4)
    Qwen3Config(**SHAPE, **layers).save_pretrained(folder / "target")
    layers = dict(
        architectures=["DFlashDraftModel"], num_hidden_layers=1, block_size=16
    )
    taps = {"mask_token_id": 151_669, "target_layer_ids": [0, 2]}
    Qwen3Config(**SHAPE, **layers, dflash_config=taps).save_pretrained(folder / "draft")


def start(folder, side, card, tokens, requests, drafts, **more):
    flags = json.dumps(dict(more, max_num_batched_tokens=tokens, max_num_seqs=requests))
    module, pair = "tests.support.start_up", (folder / "target", folder / "draft")
    result = run(sys.executable, "-m", module, side, *pair, drafts, card, flags)
    found = re.search(r"RESULT (\d+)", result.stdout)
    assert found, result.stdout[-3000:] + result.stderr[-5000:]
    return int(found[1])


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    save_configs(folder := tmp_path_factory.mktemp("pair"))
    fitting = torch.cuda.mem_get_info()[0] // (PEAK_GIB << 30)
    with ThreadPoolExecutor(max(min(fitting, len(os.sched_getaffinity(0))), 1)) as pool:
        yield {
            (name, side): pool.submit(start, folder, side, *setting)
            for name, setting in SETTINGS.items()
            for side in ("trees", "chains", "stock")
        }


@pytest.mark.parametrize("side", ["trees", "chains"])
@pytest.mark.parametrize("name", SETTINGS)
def test_starts_answers_and_keeps_the_cache(engines, name, side):
    ours, stock = (engines[name, each].result() for each in (side, "stock"))
    print(f"{name}, {side}: {ours} tokens of cache, {ours / stock:.2%} of stock's")
    assert ours >= 0.98 * stock


def test_a_hybrid_captures_its_graphs_before_its_cache_has_memory(tmp_path):
    """With vLLM's own sizing, only the null block can be touched until then."""
    hybrids.save(hybrids.qwen3_5, tmp_path / "target", hybrids.DELTA_NET)
    tiny.save_draft(tmp_path / "draft", **hybrids.LONG)
    flags = dict(
        dtype="bfloat16",
        language_model_only=True,
        additional_config={"gdn_prefill_backend": "triton"},
    )
    assert start(tmp_path, "trees", *SETTINGS["serve, small card, K=7"], **flags) > 0
