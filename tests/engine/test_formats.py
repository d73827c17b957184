"""Checkpoints that the authors' package cannot run draft as they do in stock."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import relative_error, tiny
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DSPARK,
    OURS,
    STOCK,
    STOCK_DSPARK,
    dflash,
    dspark,
    engine,
    generate,
    greedy,
    record,
    replies,
)
from vllm import SamplingParams


def speculators_format(folder, config, tensors):
    """Its own embedding, a reduced head and interleaved RoPE. The anchor predicts."""
    ids = torch.randperm(tiny.VOCAB)[:128]
    tensors["d2t"] = ids - torch.arange(128)
    tensors["t2d"] = torch.zeros(tiny.VOCAB, dtype=torch.bool).index_fill_(0, ids, True)
    tensors["lm_head.weight"] = torch.randn(128, 64) / 8
    tensors["embed_tokens.weight"] = torch.randn(tiny.VOCAB, 64) / 8
    del config["dflash_config"]
    return dict(
        architectures=config.pop("architectures"),
        speculators_model_type="dflash",
        speculators_config=dict(
            algorithm="dflash",
            proposal_methods=[dict(proposal_type="greedy", speculative_tokens=7)],
            verifier=dict(name_or_path="unused"),
        ),
        transformer_layer_config=config | {"is_neox_style": False},
        aux_hidden_state_layer_ids=[1, 3],
        draft_vocab_size=128,
        mask_token_id=tiny.MASK,
        sample_from_anchor=True,
    )


def mimo_format(folder, config, tensors):
    """Sinks, scaled values, a window in both directions and a learnt mask embedding.

    It also taps the last layer under vLLM's own key, as NVIDIA's drafts do.
    """
    for layer in range(2):
        tensors[f"layers.{layer}.self_attn.attention_sink_bias"] = torch.randn(4) + 2
    embedding = {"mask_token_id": tiny.MASK, "embedding": torch.randn(64)}
    torch.save(embedding, folder / "mask_embedding.pt")
    config["rope_parameters"]["partial_rotary_factor"] = 0.5
    config["dflash_config"] |= dict(
        use_swa=True,
        swa_window_size=16,
        attention_sink_bias=True,
        attention_value_scale=0.6,
        target_layer_ids=[0, tiny.DEPTH - 1],
    )
    return config | {"eagle_aux_hidden_state_layer_ids": [1, tiny.DEPTH]}


def muse_format(folder, config, tensors):
    """Another architecture, with other names for two tensors and two-way windows."""
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    return dict(
        tiny.SHAPE,
        architectures=["MuseGlimmerAssistantModel"],
        model_type="muse_glimmer_assistant",
        num_hidden_layers=2,
        sliding_window=16,
        block_size=8,
        mask_token_id=tiny.MASK,
        target_layer_ids=[0, tiny.DEPTH - 1],
    )


def omni_format(folder, config, tensors):
    """Its mask is one more token than the target has, so its head needs no d2t."""
    tensors["embed_tokens.weight"] = torch.randn(tiny.VOCAB + 1, 64) / 8
    tensors["markov_head.markov_w1.weight"] = torch.randn(tiny.VOCAB + 1, 8) / 2
    tensors["markov_head.markov_w2.weight"] = torch.randn(tiny.VOCAB, 8) / 2
    del config["dflash_config"]
    return config | dict(
        architectures=["Qwen3OmniDSparkModel"],
        vocab_size=tiny.VOCAB + 1,
        draft_vocab_size=tiny.VOCAB,
        mask_token_id=tiny.VOCAB,
        target_layer_ids=[0, tiny.DEPTH - 1],
        markov_rank=8,
    )


def save(folder, convert):
    tiny.save_draft(folder)
    config_file, weights_file = folder / "config.json", folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(weights_file).items()}
    config = convert(folder, json.loads(config_file.read_text()), tensors)
    config_file.write_text(json.dumps(config))
    save_file(tensors, weights_file)
    return folder


def drafts(target, spec, expect, burst, **options):
    spec, prompts = spec | {"speculator_options": EXACT}, tiny.prompts(40, 7)
    with engine(
        target, spec, expect, burst, skip_tokenizer_init=True, **options
    ) as llm:
        _, drafted = record(llm, lambda: generate(llm, prompts, greedy(6)))
    assert len(drafted) >= 8
    return [draft for _, draft in drafted]


@pytest.mark.parametrize("convert", [speculators_format, mimo_format, muse_format])
def test_drafts_equal_stocks(target, tmp_path, convert):
    spec = dflash(save(tmp_path, convert))
    options, tolerance = {}, 2e-2 if ON_GPU else 1e-4
    if ON_GPU and convert is mimo_format:  # FlashAttention takes sinks in bf16 only.
        options["dtype"], tolerance = "bfloat16", 6e-2

    ours = drafts(target, spec, OURS, "1", **options)
    stock = drafts(target, spec, STOCK, "0", **options)
    for a, b in zip(ours, stock, strict=True):
        assert torch.equal(a.logits.isfinite(), b.logits.isfinite())
        finite = (draft.logits.nan_to_num(neginf=0) for draft in (a, b))
        assert relative_error(*finite) < tolerance


@pytest.mark.skipif(ON_GPU, reason="in fp16, one near-tie changes the rest of a path")
def test_qwen3_omnis_dspark_drafts_as_stocks(target, tmp_path):
    spec = dspark(save(tmp_path, omni_format))
    ours = drafts(target, spec, OUR_DSPARK, "1")
    stock = drafts(target, spec, STOCK_DSPARK, "0")
    assert [draft.tokens for draft in ours] == [draft.tokens for draft in stock]


def test_the_target_keeps_the_tokens_that_the_draft_lacks(target, tmp_path):
    """MiMo's draft has 512 fewer than its target. This one is also a .bin file."""
    options = {"mask_token_id": 0, "target_layer_ids": [0, 2]}
    draft = tiny.save_draft(tmp_path, vocab_size=tiny.VOCAB - 16, dflash_config=options)
    weights = tmp_path / "model.safetensors"
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    spec, beyond = (
        dflash(draft, draft_sample_method="probabilistic", speculator_options={}),
        range(500, 504),
    )
    params = SamplingParams(max_tokens=24, logit_bias=dict.fromkeys(beyond, 30), seed=0)
    with engine(target, spec, skip_tokenizer_init=True) as llm:
        [reply] = replies(generate(llm, [[1, 2, 510]], params))
    assert len(reply) == 24 and len(set(reply)) > 1 and set(reply) <= set(beyond)
