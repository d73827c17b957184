"""Pads a small Llama and its draft to a large model's shapes, keeping their function.

The pair then writes real text, with real acceptance, at a large model's cost. What is
added is random, and is multiplied by zero on its way into the residual stream.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from benchmarks.filler import IS_FILLER, IS_TEXT, hide_filler

QWEN3_8B = dict(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    dtype="bfloat16",
)
DEPTH = 36


class Widener:
    def __init__(self, config, shape, device):
        self.small, self.wide = SimpleNamespace(**config), SimpleNamespace(**shape)
        small, wide, self.device = self.small, self.wide, device
        size = config.get("head_dim") or small.hidden_size // small.num_attention_heads
        self.stretch = wide.head_dim // size
        assert wide.head_dim == self.stretch * size
        # A rotated pair keeps its frequency if both halves move this many times as far.
        channels = torch.arange(size) * self.stretch
        kv_heads = torch.arange(small.num_key_value_heads)
        group = torch.arange(small.num_attention_heads // len(kv_heads))
        wide_group = wide.num_attention_heads // wide.num_key_value_heads
        heads = (kv_heads[:, None] * wide_group + group).flatten()

        def axis(heads, count):
            kept = (heads[:, None] * wide.head_dim + channels).flatten()
            return kept, count * wide.head_dim

        # Each axis: where the small one's entries go, and its new length.
        self.channels = channels, wide.head_dim
        self.queries = axis(heads, wide.num_attention_heads)
        self.keys = axis(kv_heads, wide.num_key_value_heads)
        self.stream, self.neurons, self.tokens = (
            (torch.arange(config[name]), shape[name])
            for name in ("hidden_size", "intermediate_size", "vocab_size")
        )
        self.share = small.hidden_size / wide.hidden_size

    def vector(self, x, axis):
        """A norm's weights. Zeros dilute the mean square, which this undoes."""
        kept, size = axis
        wide = torch.ones(size, device=self.device)
        wide[kept] = x * (len(kept) / size) ** 0.5
        return wide

    def reader(self, x, rows, columns):
        """Its added columns meet zeros or are zero. Its added rows are never heard."""
        wide = torch.randn(rows[1], columns[1], device=self.device) * x.std()
        if columns is self.stream:
            wide[:, [IS_TEXT, IS_FILLER]] = 0
        wide[rows[0][:, None], columns[0]] = x
        return wide

    def writer(self, x, rows, columns):
        wide = torch.zeros(rows[1], columns[1], device=self.device)
        wide[rows[0][:, None], columns[0]] = x
        return wide

    def head_projection(self, x, rows):
        """The added channels of a real head would enter its scores, so are zero."""
        wide, size = self.reader(x, rows, self.stream), self.wide.head_dim
        heads = wide.view(-1, size, wide.shape[1])
        is_added = torch.arange(size) % self.stretch > 0
        heads[(rows[0] // size).unique()[:, None], is_added.nonzero()[:, 0]] = 0
        return wide

    def widen(self, name, x, has_head_norms):
        x, kind = x.to(self.device).float(), name.split(".")[-2]
        sharper = self.stretch**0.5  # Scores are divided by the root of a head's size.
        match kind:
            case "q_proj":
                scale = 1 if has_head_norms else sharper
                return self.head_projection(x * scale, self.queries)
            case "k_proj":
                return self.head_projection(x, self.keys)
            case "v_proj":
                return self.reader(x, self.keys, self.stream)
            case "o_proj":
                return self.writer(x, self.stream, self.queries)
            case "gate_proj" | "up_proj":
                return self.reader(x, self.neurons, self.stream)
            case "down_proj":
                return self.writer(x, self.stream, self.neurons)
            case "q_norm" | "k_norm":
                return self.vector(
                    x * (sharper if kind == "q_norm" else 1), self.channels
                )
            case "embed_tokens":
                return self.writer(x, self.tokens, self.stream)
            case "fc":
                taps = x.split(self.small.hidden_size, 1)
                return torch.cat(
                    [self.writer(t, self.stream, self.stream) for t in taps], 1
                )
        assert kind.endswith("norm"), name
        return self.vector(x, self.stream)

    def widen_with_filler(self, name, x, has_head_norms):
        """Heads that gain no channels have no room to tell filler from text."""
        wide, kind = self.widen(name, x, has_head_norms), name.split(".")[-2]
        if self.stretch == 1:
            return wide
        return hide_filler(kind, wide, self.wide.head_dim, has_head_norms)

    def convolution(self, name, x, group_sizes):
        """Of DFlash2. A wide group of channels is a part of one small group."""
        if name.endswith("base_kernel"):
            return pad(x, (0, self.stream[1] - x.shape[-1]), value=1)
        small, wide = group_sizes
        groups = x.unflatten(0, (-1, self.small.hidden_size // small))
        rows = torch.arange(self.small.hidden_size // wide), self.stream[1] // wide
        taps = groups.repeat_interleave(small // wide, 1)
        wide = torch.stack([self.reader(tap, rows, self.stream) for tap in taps])
        wide[:, IS_TEXT] = 0  # The mark of text must keep its sign.
        return wide.flatten(0, 1)

    def selector(self, name, x, rank):
        """Of DFlash2. The added ranks meet zeros in the successors' codebook."""
        if name.endswith("hidden_projection.weight"):
            return self.reader(x, (torch.arange(len(x)), rank), self.stream)
        widen = self.writer if "successor" in name else self.reader
        return widen(x, self.tokens, (torch.arange(x.shape[1]), rank))

    def head(self, x, unlikely):
        """Every added token is as likely as the `unlikely` one."""
        x = x.to(self.device).float()
        wide = self.reader(x, self.tokens, self.stream)
        wide[len(x) :, : x.shape[1]] = x[unlikely]
        return wide

    def save(self, folder, config, shards):
        folder.mkdir()
        epsilon = {"rms_norm_eps": self.small.rms_norm_eps * self.share}
        (folder / "config.json").write_text(
            json.dumps(config | vars(self.wide) | epsilon)
        )
        dtype = getattr(torch, self.wide.dtype)
        for index, shard in enumerate(shards):
            tensors = {name: x.to(dtype).cpu() for name, x in shard.items()}
            save_file(tensors, folder / f"model-{index:02}.safetensors")


def read_checkpoint(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    config.pop("torch_dtype", None)
    return config, load_file(Path(folder, "model.safetensors"))


def _layer(tensors, stem, index, small_depth):
    """Beyond the small model's depth, its layers come again and write nothing."""
    prefix = f"{stem}.{index % small_depth}."
    for name in (name for name in tensors if name.startswith(prefix)):
        is_silent = index >= small_depth and ("o_proj" in name or "down_" in name)
        copy = torch.zeros_like if is_silent else torch.clone
        yield name.replace(prefix, f"{stem}.{index}."), copy(tensors[name])


def widen_target(source, folder, unlikely, device, shape=QWEN3_8B, depth=DEPTH):
    """It is saved as a Mistral, which is a Llama that vLLM has its own layers for."""
    config, tensors = read_checkpoint(source)
    widener, small_depth = Widener(config, shape, device), config["num_hidden_layers"]

    def shards():
        for layer in range(depth):
            small = _layer(tensors, "model.layers", layer, small_depth)
            yield {name: widener.widen_with_filler(name, x, False) for name, x in small}
        for name in ("model.embed_tokens.weight", "model.norm.weight"):
            yield {name: widener.widen_with_filler(name, tensors[name], False)}
        head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
        yield {"lm_head.weight": widener.head(head, unlikely)}

    changes = dict(architectures=["MistralForCausalLM"], model_type="mistral")
    changes |= dict(
        num_hidden_layers=depth, sliding_window=None, tie_word_embeddings=False
    )
    widener.save(folder, config | changes, shards())
    for file in Path(source).glob("generation_config.json"):
        shutil.copyfile(file, folder / file.name)


def widen_draft(source, folder, device, shape=QWEN3_8B, depth=DEPTH, options=None):
    """`depth` is the target's, and `options` are laid over the `dflash_config`."""
    config, tensors = read_checkpoint(source)
    widener, small_depth = Widener(config, shape, device), config["num_hidden_layers"]
    small = config["dflash_config"]
    wide = small | (options or {})
    for layer in range(small_depth, shape.get("num_hidden_layers", small_depth)):
        tensors |= dict(_layer(tensors, "layers", layer, small_depth))

    def widen(name, x):
        x = x.to(device).float()
        if "_conv." in name:
            sizes = small["conv_group_size"], wide["conv_group_size"]
            return widener.convolution(name, x, sizes)
        if name.startswith("candidate_selector."):
            return widener.selector(name, x, wide["selector_rank"])
        return widener.widen_with_filler(name, x, True)

    shard = {name: widen(name, x) for name, x in tensors.items()}
    changes = {"num_target_layers": depth, "dflash_config": wide}
    widener.save(folder, config | changes, [shard])
    (folder / "model-00.safetensors").rename(folder / "model.safetensors")
