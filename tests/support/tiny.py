"""Tiny random checkpoints, saved by the code that saves the public ones."""

import json
from functools import reduce
from pathlib import Path

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import load_file, save_file
from transformers import (
    Gemma4ForCausalLM,
    Gemma4TextConfig,
    MinistralConfig,
    MinistralForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
)

VOCAB, MASK, DEPTH = 512, 511, 4
SHAPE = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=96,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=512,
    tie_word_embeddings=False,
)
WIDE = dict(vocab_size=4100)
DFLASH2 = dict(
    conv_kernel_size=2, conv_group_size=16, selector_rank=24, selector_top_k=16
)


def save(model, folder):
    """Every norm and bias is random too, so that a misplaced one shows."""
    for name, weight in model.named_parameters():
        if "codebook" in name or "markov_w" in name:
            weight.data.normal_(0, 0.6)  # Enough for a link to change most drafts.
        elif weight.dim() == 2:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
        else:
            weight.data.normal_(
                1 if "norm" in name or "base_kernel" in name else 0, 0.3
            )
    model.save_pretrained(folder)
    return str(folder)


def save_target(folder, **changes):
    torch.manual_seed(0)
    config = Qwen3Config(**SHAPE | changes, num_hidden_layers=DEPTH)
    return save(Qwen3ForCausalLM(config), folder)


def four_likely(tensors):
    head = tensors["lm_head.weight"]
    head[:4], head[4:] = 9 * torch.cat([head[:2], -head[:2]]), 0.1 * head[4:]
    return tensors


def save_predictable_target(folder, **changes):
    """It has four likely tokens, so a random draft's tree is often right.

    Half of its layers have a window, and its vocabulary is wide enough for a shortlist.
    """
    torch.manual_seed(0)
    window = dict(
        sliding_window=20, layer_types=["sliding_attention", "full_attention"] * 2
    )
    config = MinistralConfig(**SHAPE | WIDE | window | changes, num_hidden_layers=DEPTH)
    folder = save(MinistralForCausalLM(config), folder)
    edit(folder, {"architectures": ["MistralForCausalLM"]})
    rewrite(folder, four_likely)
    return folder


def save_gemma(folder):
    """A target whose embedding is scaled by 8."""
    torch.manual_seed(0)
    config = Gemma4TextConfig(
        **SHAPE,
        num_hidden_layers=DEPTH,
        layer_types=["sliding_attention", "full_attention"] * 2,
        global_head_dim=64,
        hidden_size_per_layer_input=0,
    )
    return save(Gemma4ForCausalLM(config), folder)


def save_draft(folder, model=DFlashDraftModel, **changes):
    torch.manual_seed(1)
    fields = dict(
        SHAPE,
        num_hidden_layers=2,
        num_target_layers=DEPTH,
        block_size=8,
        dflash_config={"mask_token_id": MASK, "target_layer_ids": [0, 2]},
    )
    return save(model(Qwen3Config(**fields | changes)), folder)


def save_dflash2(folder, options=None, **changes):
    options = dict(mask_token_id=MASK, target_layer_ids=[0, 2], **DFLASH2) | (
        options or {}
    )
    save_draft(folder, DFlash2DraftModel, dflash_config=options, **changes)
    # The public checkpoints' codebooks have no suffix, and stock takes only those.
    rewrite(
        folder, lambda t: {k.replace("book.weight", "book"): v for k, v in t.items()}
    )
    return str(folder)


def rewrite(folder, change):
    file = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def edit(folder, changes):
    """Dots join the keys of nested objects."""
    file = Path(folder, "config.json")
    config = json.loads(file.read_text())
    for path, value in changes.items():
        *sections, key = path.split(".")
        reduce(dict.get, sections, config)[key] = value
    file.write_text(json.dumps(config))
    return folder


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(MASK, (n,), generator=generator).tolist() for n in lengths]
