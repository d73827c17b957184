"""Public targets and their drafts, as folders with a config and no weights."""

import argparse
import json
import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

# FlashInfer's prefill for the gated delta net compiles for minutes.
HYBRID = {
    "language_model_only": True,
    "additional_config": {"gdn_prefill_backend": "triton"},
}
# MiMo's config class comes with its weights. vLLM only reads its attributes.
MIMO_CLASS = """from transformers import PreTrainedConfig
class Config(PreTrainedConfig):
    model_type = "mimo_v2"
"""


class Pairing(NamedTuple):
    target: str
    draft: str | None
    drafter: str
    drafts: int
    options: dict


PAIRINGS = {
    "dspark": Pairing("Qwen3-8B", "dspark_qwen3_8b_block7", "dspark", 7, {}),
    "dflash2": Pairing("Qwen3.8-27B", "Qwen3.8-27B-DFlash2", "dflash2", 7, HYBRID),
    "fp8-cache": Pairing(
        "Qwen3.6-35B-A3B",
        "Qwen3.6-35B-A3B-DFlash",
        "dflash",
        7,
        HYBRID | {"kv_cache_dtype": "fp8"},
    ),
    "mtp": Pairing("Qwen3.6-35B-A3B", None, "mtp", 3, HYBRID),
    "mimo": Pairing(
        "MiMo-V2.5-Pro",
        "MiMo-V2.5-Pro-FP4-DFlash",
        "dflash",
        7,
        {"trust_remote_code": True},
    ),
    "deepseek-v4": Pairing(
        "DeepSeek-V4-Flash-0731-with-DSpark",
        None,
        "embedded dspark",
        5,
        {"kv_cache_dtype": "fp8"},
    ),
}
METHODS = {"dflash2": "dflash", "embedded dspark": "dspark"}


def in_fp8_blocks(config):
    """The gates, and the projections too narrow for a block, stay in bf16."""
    quantize = [f"linear_attn.in_proj_{part}" for part in ("a", "b", "ba")]
    kept = [*quantize, "linear_attn.conv1d", "mlp.gate", "mlp.shared_expert_gate"]
    depth = config["text_config"]["num_hidden_layers"]
    layers = [f"model.language_model.layers.{index}" for index in range(depth)]
    names = [".".join(name) for name in product([*layers, "mtp.layers.0"], kept)]
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "mtp.fc", *names],
    }


def one_rank_of_eight(config):
    for key in config:
        if key.endswith(("attention_heads", "key_value_heads", "intermediate_size")):
            config[key] //= 8


def small_mimo(config):
    one_rank_of_eight(config)
    config["num_hidden_layers"], config["hybrid_layer_pattern"] = 4, [0, 1, 1, 0]
    config["moe_layer_freq"] = config["moe_layer_freq"][:4]
    config["quantization_config"] |= {"store_dtype": "mxfp4"}
    config["auto_map"] = {"AutoConfig": "mimo.Config"}


def small_mimo_draft(config):
    one_rank_of_eight(config)
    config["num_target_layers"] = 4
    config["dflash_config"] |= {"target_layer_ids": list(range(4))}


def small_deepseek(config):
    """The first four layers have every kind of attention. The draft's come last."""
    ratios, depth = config["compress_ratios"], config["num_hidden_layers"]
    config["num_hidden_layers"] = 4
    config["compress_ratios"] = ratios[:4] + ratios[depth:]
    config["dspark_target_layer_ids"] = [1, 2, 3]


def keep_layers(config, kinds):
    text = config.get("text_config", config)
    text["num_hidden_layers"], text["layer_types"] = len(kinds), kinds


def spread_taps(config, depth):
    """Of a draft, over a target that has lost layers."""
    options = config.get("dflash_config", config)
    count = len(options["target_layer_ids"])
    options["target_layer_ids"] = [i * (depth - 1) // count for i in range(count)]
    config["num_target_layers"] = depth


CHANGES = {
    "MiMo-V2.5-Pro": small_mimo,
    "MiMo-V2.5-Pro-FP4-DFlash": small_mimo_draft,
    "DeepSeek-V4-Flash-0731-with-DSpark": small_deepseek,
}


def save_model(file, home, changes):
    """A folder with no weights, of a model that fits on one GPU."""
    try:
        config = json.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {file}: {error}")
    config.pop("auto_map", None)
    if change := changes.get(file.stem):
        change(config)
    folder = Path(home, file.stem)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if "auto_map" in config:
        (folder / "mimo.py").write_text(MIMO_CLASS)
    return str(folder)


def arguments_of(pairing, configs, home, changes):
    """The target, drafter and speculative config."""
    target, draft = (
        name and save_model(configs / f"{name}.json", home, changes)
        for name in (pairing.target, pairing.draft)
    )
    method = METHODS.get(pairing.drafter, pairing.drafter)
    spec = dict(method=method, model=draft, num_speculative_tokens=pairing.drafts)
    return target, pairing.drafter, spec


def parser_for(description, cases):
    """Of a benchmark whose cases are public models."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "configs", type=Path, help="a folder with each model's config.json as NAME.json"
    )
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    return parser
