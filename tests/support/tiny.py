"""Tiny random checkpoints, saved by the code that saves the public ones."""

import torch
from dflash.model import DFlashDraftModel
from transformers import Qwen3Config, Qwen3ForCausalLM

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


def _save(model, folder):
    """Every norm and bias is random too, so that a misplaced one shows."""
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
        else:
            weight.data.normal_(1 if "norm" in name else 0, 0.3)
    model.save_pretrained(folder)
    return str(folder)


def save_target(folder):
    torch.manual_seed(0)
    return _save(
        Qwen3ForCausalLM(Qwen3Config(**SHAPE, num_hidden_layers=DEPTH)), folder
    )


def save_draft(folder, **changes):
    torch.manual_seed(1)
    fields = dict(
        SHAPE,
        num_hidden_layers=2,
        num_target_layers=DEPTH,
        block_size=8,
        dflash_config={"mask_token_id": MASK, "target_layer_ids": [0, 2]},
    )
    return _save(DFlashDraftModel(Qwen3Config(**fields | changes)), folder)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(MASK, (n,), generator=generator).tolist() for n in lengths]
