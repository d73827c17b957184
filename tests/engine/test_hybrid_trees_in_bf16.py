"""On a GPU, a hybrid's trees stray from the fp32 model no more than plain decoding."""

import pytest
import torch

from tests.support import hybrids, tiny
from tests.support.engines import NO_DRAFT, dflash, engine, generate, greedy, replies
from tests.support.oracle import Oracle
from vllm.entrypoints.burst.counters import read_acceptance

pytestmark = pytest.mark.gpu
TOKENS = 2000
OPTIONS = dict(
    dtype="bfloat16",
    max_model_len=2560,
    max_num_batched_tokens=256,
    skip_tokenizer_init=True,
    language_model_only=True,
    enable_prefix_caching=True,
    mamba_ssm_cache_dtype="float32",
    additional_config={"gdn_prefill_backend": "triton"},
)


def count_strays(llm, oracle):
    """Count the tokens that the fp32 model would not choose, early and late."""
    prompts = tiny.prompts(300, 1, 70, 20, 9, 400)
    outputs = generate(llm, prompts, greedy(TOKENS))
    strays = [
        torch.tensor(oracle.greedy(prompt, reply)) != torch.tensor(reply)
        for prompt, reply in zip(prompts, replies(outputs), strict=True)
    ]
    return torch.stack(strays).view(len(prompts), 2, -1).sum((0, 2))


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (hybrids.qwen3_5, dict(compilation_config={})),
        (hybrids.qwen3_5_moe, dict(kv_cache_dtype="fp8")),
        (hybrids.qwen3_5, dict(quantization="modelopt_fp4")),
        (hybrids.nemotron_h, {}),
    ],
    ids=["delta net, compiled", "experts and an FP8 cache", "NVFP4", "Mamba2"],
)
def test_long_replies_do_not_drift(make, flags, tmp_path):
    target = hybrids.save(make, tmp_path / "target", hybrids.DELTA_NET)
    draft = tiny.save_draft(tmp_path / "draft", **hybrids.LONG)
    quantized = "quantization" in flags and hybrids.in_nvfp4(target)
    target, oracle = quantized or target, Oracle(target)
    with engine(target, None, NO_DRAFT, **OPTIONS | flags) as llm:
        plain = count_strays(llm, oracle)
    with engine(target, dflash(draft), **OPTIONS | flags) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        ours = count_strays(llm, oracle)
        tokens_a_step = read_acceptance(llm).tokens_a_step
    print(f"Off: {ours.tolist()}, plain {plain.tolist()}. {tokens_a_step:.2f} a step.")
    assert tokens_a_step > 1.5
    # The allowance is four standard deviations of the difference of two counts.
    assert (ours <= plain + 4 * (ours + plain + 1).sqrt()).all()
