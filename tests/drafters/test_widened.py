"""The benchmarks' widened pair computes what the small pair does."""

import json

import torch
import xgrammar
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    MistralForCausalLM,
)

from benchmarks import filler, widened
from benchmarks.serving_schemas import REPLY_SCHEMA, widen_tokenizer
from tests.support import relative_error, tiny
from tests.support.grammars import tokens_of, train_tokenizer
from tests.support.oracle import Oracle

WIDE = dict(
    vocab_size=600,
    hidden_size=144,
    intermediate_size=128,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=128,
    dtype="float32",
)


def test_logits_of_target_and_draft(draft, tmp_path):
    torch.manual_seed(0)
    small = LlamaForCausalLM(LlamaConfig(**tiny.SHAPE, num_hidden_layers=tiny.DEPTH))
    source = tiny.save(small, tmp_path / "small")
    target, wide_draft = tmp_path / "target", tmp_path / "draft"
    widened.widen_target(source, target, 7, "cpu", WIDE, tiny.DEPTH + 2)
    widened.widen_draft(draft, wide_draft, "cpu", WIDE, tiny.DEPTH + 2)
    deeper = WIDE | dict(num_hidden_layers=3, layer_types=["full_attention"] * 3)
    widened.widen_draft(draft, tmp_path / "deeper", "cpu", deeper, tiny.DEPTH + 2)
    shards = [load_file(file) for file in target.glob("*.safetensors")]
    tensors = {name: x for shard in shards for name, x in shard.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})

    [text] = tiny.prompts(30)
    wide = MistralForCausalLM.from_pretrained(target, use_kernels=False)
    ours, expected = (model(torch.tensor([text])).logits[0] for model in (wide, small))
    assert relative_error(ours[:, : tiny.VOCAB], expected) < 1e-4
    assert relative_error(ours[:, -1], expected[:, 7]) < 1e-4
    expected = Oracle(source, draft).draft_logits(text, 20, 7)
    for folder in (wide_draft, tmp_path / "deeper"):
        ours = Oracle(target, folder).draft_logits(text, 20, 7)
        assert relative_error(ours[:, : tiny.VOCAB], expected) < 1e-4

    # The draft's logits come from the target's states, so this checks both.
    padded = filler.padded(text, 130, WIDE["vocab_size"])
    ours = Oracle(target, wide_draft).draft_logits(padded, 120, 7)
    assert relative_error(ours[:, : tiny.VOCAB], expected) < 1e-4


def test_added_tokens_have_names_that_only_free_text_allows(tmp_path):
    (small := train_tokenizer()).save_pretrained(tmp_path)
    wide = AutoTokenizer.from_pretrained(
        widen_tokenizer(tmp_path, tmp_path / "w", 1024)
    )
    text = '{"steps": [{"explanation": "red\u4e00'
    assert wide.encode(text) == small.encode(text) and len(wide) == 1024
    info = xgrammar.TokenizerInfo.from_huggingface(wide)
    assert info.special_token_ids == [] and info.stop_token_ids == [small.eos_token_id]
    compiler, masks = xgrammar.GrammarCompiler(info), []
    matcher = xgrammar.GrammarMatcher(
        compiler.compile_json_schema(json.dumps(REPLY_SCHEMA))
    )
    for part in text.partition('"red'):
        assert matcher.accept_string(part)
        matcher.fill_next_token_bitmask(
            mask := xgrammar.allocate_token_bitmask(1, 1024)
        )
        masks.append([t for t in tokens_of(mask.numpy()) if t >= len(small)])
    assert all(b'"' in info.decoded_vocab[token] for token in masks[0])
    assert len(masks[1]) > 300
