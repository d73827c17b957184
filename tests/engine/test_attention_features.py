"""Trees give transformers' text on each kind of plain attention."""

import pytest
import torch
import transformers as hf

from tests.support import tiny
from tests.support.engines import (
    ON_GPU,
    OURS,
    RETRIEVAL,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.families import FULL, SHAPE, SLIDING, MiMo
from tests.support.oracle import Oracle
from vllm.entrypoints.burst.counters import read_acceptance

WINDOWS = SHAPE | dict(layer_types=[SLIDING, FULL] * 2, sliding_window=16)


def saved(model_class, config, folder):
    torch.manual_seed(0)
    folder = tiny.save(model_class(config), folder)
    return folder, folder


def sinks_and_narrow_values(folder):
    family = MiMo(folder)
    return family.folder, family.served_folder()


def sinks_in_every_layer(folder):
    experts = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=128)
    return saved(hf.GptOssForCausalLM, hf.GptOssConfig(**WINDOWS | experts), folder)


def soft_cap(folder):
    """The cap is low enough to change most weights."""
    config = hf.Gemma2Config(
        **WINDOWS | dict(tie_word_embeddings=True),
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=16,
    )
    return saved(hf.Gemma2ForCausalLM, config, folder)


def shared_kv(folder):
    shape = dict(global_head_dim=64, hidden_size_per_layer_input=0)
    config = hf.Gemma4TextConfig(**WINDOWS, **shape, num_kv_shared_layers=2)
    return saved(hf.Gemma4ForCausalLM, config, folder)


def four_likely(tensors):
    """A tied head stays small, or each token would predict itself."""
    if "lm_head.weight" in tensors:
        return tiny.four_likely(tensors)
    tiny.four_likely({"lm_head.weight": tensors["model.embed_tokens.weight"].div_(9)})
    return tensors


@pytest.mark.parametrize(
    "make", [sinks_and_narrow_values, sinks_in_every_layer, soft_cap, shared_kv]
)
def test_trees(make, tmp_path):
    target, served = make(tmp_path / "target")
    for folder in {target, served}:
        tiny.rewrite(folder, four_likely)
    draft, prompts = tiny.save_draft(tmp_path / "draft"), tiny.prompts(40, 3)
    spec = dflash(draft, 3, speculator_options={"verify_budget": 20})
    live = OURS
    if make is soft_cap:  # vLLM's Gemma 2 gives no features for a draft.
        spec, live = spec | dict(method="ngram", model=None), RETRIEVAL
    dtype = "bfloat16" if ON_GPU else "float32"  # Sinks and Gemma 2 have no fp16.
    with engine(served, spec, live, skip_tokenizer_init=True, dtype=dtype) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        outputs = generate(llm, prompts, greedy(30))
        assert read_acceptance(llm).tokens_a_step > 1.5
    oracle = Oracle(target)
    oracle.target.set_attn_implementation("eager")  # The others ignore a soft cap.
    assert any(len(set(reply)) > 2 for reply in replies(outputs))
    same = [
        torch.tensor(oracle.greedy(prompt, reply)) == torch.tensor(reply)
        for prompt, reply in zip(prompts, replies(outputs), strict=True)
    ]
    # In 16 bits, near-ties flip.
    assert torch.cat(same).float().mean() >= (0.9 if ON_GPU else 1)
