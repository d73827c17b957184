"""Checkpoints that the authors' package cannot run draft as they do in stock."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import relative_error, tiny
from tests.support.engines import (
    ON_GPU,
    OURS,
    STOCK,
    dflash,
    engine,
    generate,
    greedy,
    record,
    replies,
)
from vllm import SamplingParams


def speculators_format(folder, config, tensors):
    """With its own embedding and a reduced head. The anchor's row predicts too."""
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
        transformer_layer_config=config,
        aux_hidden_state_layer_ids=[1, 3],
        draft_vocab_size=128,
        mask_token_id=tiny.MASK,
        sample_from_anchor=True,
    )


def mimo_format(folder, config, tensors):
    """Sinks, scaled values, a window in both directions and a learnt mask embedding."""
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
    )
    return config


def interleaved_rope(folder, config, tensors):
    return config | {"is_neox_style": False}


@pytest.mark.parametrize("convert", [speculators_format, mimo_format, interleaved_rope])
def test_drafts_equal_stocks(target, tmp_path, convert):
    tiny.save_draft(tmp_path)
    config_file, weights_file = tmp_path / "config.json", tmp_path / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(weights_file).items()}
    config = convert(tmp_path, json.loads(config_file.read_text()), tensors)
    config_file.write_text(json.dumps(config))
    save_file(tensors, weights_file)

    options, tolerance = {"skip_tokenizer_init": True}, 2e-2 if ON_GPU else 1e-4
    if ON_GPU and convert is mimo_format:  # FlashAttention takes sinks in bf16 only.
        options["dtype"], tolerance = "bfloat16", 6e-2

    def drafts(burst, expect):
        spec, prompts = dflash(tmp_path), tiny.prompts(40, 7)
        with engine(target, spec, expect, burst, **options) as llm:
            _, drafted = record(llm, lambda: generate(llm, prompts, greedy(6)))
        return [draft for _, draft in drafted]

    ours, stock = drafts("1", OURS), drafts("0", STOCK)
    assert len(ours) >= 8
    for a, b in zip(ours, stock, strict=True):
        assert torch.equal(a.logits.isfinite(), b.logits.isfinite())
        finite = (draft.logits.nan_to_num(neginf=0) for draft in (a, b))
        assert relative_error(*finite) < tolerance


def test_the_target_keeps_the_tokens_that_the_draft_lacks(target, tmp_path):
    """MiMo's draft has 512 fewer than its target."""
    options = {"mask_token_id": 0, "target_layer_ids": [0, 2]}
    draft = tiny.save_draft(tmp_path, vocab_size=tiny.VOCAB - 16, dflash_config=options)
    spec, beyond = dflash(draft, draft_sample_method="probabilistic"), range(500, 504)
    params = SamplingParams(max_tokens=24, logit_bias=dict.fromkeys(beyond, 30), seed=0)
    with engine(target, spec, skip_tokenizer_init=True) as llm:
        [reply] = replies(generate(llm, [[1, 2, 510]], params))
    assert len(reply) == 24 and len(set(reply)) > 1 and set(reply) <= set(beyond)
