"""Saves a small Llama and its draft as a pair that costs what a Qwen hybrid does.

The target keeps the public model's delta nets, MLPs and experts. The small model has
more attention layers than the public one, so each of the public one's becomes two or
three narrow ones. The target's folder holds only the small model's weights, which
widened_hybrid_model.py widens as they are loaded.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks import widened
from benchmarks.pairings import in_fp8_blocks

LINEAR, FULL = "linear_attention", "full_attention"
PERIOD = [LINEAR, LINEAR, LINEAR, FULL]


class Shapes(NamedTuple):
    public: dict  # The public target's text config.
    heads: dict  # Of the narrow attention layers that stand for its own.
    draft: dict  # This is laid over the widened target's sizes.
    draft_options: dict  # This is laid over the small draft's `dflash_config`.


QWEN3_5 = dict(
    vocab_size=248_320,
    head_dim=256,
    linear_conv_kernel_dim=4,
    linear_num_key_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    mamba_ssm_dtype="float32",
    max_position_embeddings=131_072,
    tie_word_embeddings=False,
    dtype="bfloat16",
)
# A public draft's layer has as many KV bytes as its target's, so that vLLM gives both
# one block size. To keep that, each draft here has its target's narrow KV heads.
QWEN3_8_27B = Shapes(
    QWEN3_5
    | dict(
        architectures=["Qwen3_5ForCausalLM"],
        model_type="qwen3_5_text",
        num_hidden_layers=64,
        hidden_size=5120,
        intermediate_size=17_408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
    ),
    heads=dict(num_attention_heads=24, num_key_value_heads=4, head_dim=128),
    draft=dict(
        intermediate_size=17_408,
        num_attention_heads=32,
        layer_types=["sliding_attention"] * 5,
        use_sliding_window=True,
        sliding_window=2048,
        is_causal=False,
    ),
    draft_options=dict(conv_group_size=16, selector_rank=256),
)
QWEN3_6_35B_A3B = Shapes(
    QWEN3_5
    | dict(
        architectures=["Qwen3_5MoeForCausalLM"],
        model_type="qwen3_5_moe_text",
        num_hidden_layers=40,
        hidden_size=2048,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
    ),
    # SmolLM2's three KV heads would not fill whole FP8 blocks.
    heads=dict(num_attention_heads=20, num_key_value_heads=4, head_dim=64),
    draft=dict(
        intermediate_size=6144,
        num_attention_heads=64,
        num_hidden_layers=8,
        layer_types=[FULL] * 8,
    ),
    draft_options={},
)


class Layout(NamedTuple):
    """Where the small model's layers are among the widened target's."""

    layer_types: list[str]
    inserted: list[int]  # The attention layers that are added, which have no MLP.
    attentions: list[int]  # By small layer: the layer that has its attention,
    mlps: list[int]  # and the one that has its MLP.

    @classmethod
    def of(cls, public_depth, small_depth):
        """Attention is inserted before some delta nets, to use the MLP after them."""
        periods = public_depth // len(PERIOD)
        added = -(-small_depth // periods) - 1  # In each period.
        assert added < PERIOD.count(LINEAR), "The first layer must be a delta net."
        kinds, inserted = [], []
        for place, kind in [*enumerate(PERIOD)] * periods:
            if 0 < place <= added:
                inserted.append(len(kinds))
                kinds.append(FULL)
            kinds.append(kind)
        attentions = [i for i, kind in enumerate(kinds) if kind == FULL][:small_depth]
        mlps = [index + (index in inserted) for index in attentions]
        return cls(kinds, inserted, attentions, mlps)


def public_config(shapes):
    periods = shapes.public["num_hidden_layers"] // len(PERIOD)
    return shapes.public | {"layer_types": PERIOD * periods}


def widened_config(shapes, small, unlikely):
    """`small` is the small model's config, and it never writes the `unlikely` token."""
    public = shapes.public
    layout = Layout.of(public["num_hidden_layers"], small["num_hidden_layers"])
    rope = small.get("rope_parameters") or small
    changes = dict(
        num_hidden_layers=len(layout.layer_types),
        layer_types=layout.layer_types,
        rope_parameters=dict(rope_type="default", rope_theta=rope["rope_theta"]),
        partial_rotary_factor=1.0,
        rms_norm_eps=small["rms_norm_eps"]
        * (small["hidden_size"] / public["hidden_size"]),
        widening=dict(small=small, layout=layout._asdict(), unlikely=unlikely),
    )
    return public | shapes.heads | changes


def draft_shape(shapes):
    shared = "vocab_size", "hidden_size", "max_position_embeddings", "dtype"
    return {key: shapes.public[key] for key in shared} | shapes.heads | shapes.draft


def save_config(folder, config, in_fp8):
    if in_fp8:
        in_fp8_blocks(whole := {"text_config": config})
        config = config | {"quantization_config": whole["quantization_config"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def channel_sizes(source):
    """Give each channel's root mean square in the stream that each norm normalizes.

    A few channels are large for every token, and would have a random router choose the
    same few experts. The text is made of random common tokens, and no measured prompt.
    """
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_kernels=False
    )
    sizes = []

    def record(_, inputs):
        stream = inputs[0][:, 1:]  # A text's first token is unlike all others.
        normed = torch.rms_norm(stream, stream.shape[-1:])
        sizes.append(normed.square().mean((0, 1)).sqrt())

    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.register_forward_pre_hook(record)
    common, noise = min(model.config.vocab_size, 4096), torch.Generator().manual_seed(0)
    model.model(torch.randint(common, (4, 64), generator=noise))
    return torch.stack(sizes)


def save_pair(source, draft_source, home, shapes, device, in_fp8=True):
    """Write the folders "target", "draft" and "public", which has only a config."""
    small, tensors = widened.read_checkpoint(source)
    draft = json.loads(Path(draft_source, "config.json").read_text())["dflash_config"]
    config = widened_config(shapes, small, draft["mask_token_id"])
    save_config(home / "public", public_config(shapes), in_fp8)
    save_config(home / "target", config, in_fp8)
    if "num_experts" in config:
        tensors["channel_sizes"] = channel_sizes(source)
    save_file(tensors, home / "target/model.safetensors")
    for file in Path(source).glob("generation_config.json"):
        shutil.copyfile(file, home / "target" / file.name)
    mlps = config["widening"]["layout"]["mlps"]
    taps = {"target_layer_ids": [mlps[layer] for layer in draft["target_layer_ids"]]}
    widened.widen_draft(
        draft_source,
        home / "draft",
        device,
        draft_shape(shapes),
        config["num_hidden_layers"],
        shapes.draft_options | taps,
    )
