"""Pads a small EAGLE-3 draft to a public one's shapes, for the target of widened.py."""

import json

import torch
from safetensors.torch import save_file

from benchmarks.widened import QWEN3_8B, Widener, read_checkpoint

# A public draft has a head of its own, for this many of the target's tokens.
DRAFT_VOCAB_SIZE = 32_000


def widen_draft(
    source, target, folder, device, shape=QWEN3_8B, head_size=DRAFT_VOCAB_SIZE
):
    """`source` is in the format of `speculators`, and borrows `target`'s head.

    The wide head has the lowest token ids, which in a BPE vocabulary are the commonest.
    Like a public draft, it never drafts the others.
    """
    config, tensors = read_checkpoint(source)
    layer = config["transformer_layer_config"]
    widener = Widener(layer, shape, device)

    def widen(name, x):
        # Attention reads a token's embedding beside the hidden state.
        reads_both = name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")
        parts = x.chunk(2 if reads_both else 1, -1)
        return torch.cat([widener.widen(name, part, False) for part in parts], -1)

    wide = {name: widen(name, x) for name, x in tensors.items()}
    _, borrowed = read_checkpoint(target)
    head = borrowed.get("lm_head.weight", borrowed["model.embed_tokens.weight"])
    rows = torch.arange(head_size), head_size
    wide["lm_head.weight"] = widener.reader(
        head[:head_size].to(device).float(), rows, widener.stream
    )
    dtype = getattr(torch, shape["dtype"])
    saved = {name: x.to(dtype).cpu() for name, x in wide.items()}
    saved["d2t"] = torch.zeros(head_size, dtype=torch.int64)
    saved["t2d"] = torch.arange(shape["vocab_size"]) < head_size

    epsilon = {"rms_norm_eps": layer["rms_norm_eps"] * widener.share}
    config |= dict(
        transformer_layer_config=layer | shape | epsilon,
        draft_vocab_size=head_size,
        dtype=shape["dtype"],
    )
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
