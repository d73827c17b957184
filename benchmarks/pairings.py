"""Time steps of public targets and drafts, stock's and ours, with random weights.

Every target but Qwen3-8B loses layers. The largest pair of engines takes about 70 GiB.
"""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Report
from benchmarks.step_timer import IDLE_CYCLES, compare_steps, prepare_all, start
from vllm.entrypoints.burst.option_types import positive

BATCHES, CASES = (1, 8), ("greedy", "top-k and top-p")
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


def first_layers(config, depth):
    keep_layers(config, config["text_config"]["layer_types"][:depth])
    return config


CHANGES = {
    "Qwen3.8-27B": lambda config: first_layers(config, 8),
    "Qwen3.8-27B-DFlash2": lambda config: spread_taps(config, 8),
    "Qwen3.6-35B-A3B": lambda config: in_fp8_blocks(first_layers(config, 8)),
    "Qwen3.6-35B-A3B-DFlash": lambda config: spread_taps(config, 8),
    "MiMo-V2.5-Pro": small_mimo,
    "MiMo-V2.5-Pro-FP4-DFlash": small_mimo_draft,
    "DeepSeek-V4-Flash-0731-with-DSpark": small_deepseek,
}


def save_model(file, home, changes=CHANGES):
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


def arguments_of(pairing, configs, home, changes=CHANGES):
    """The target, drafter and speculative config."""
    target, draft = (
        name and save_model(configs / f"{name}.json", home, changes)
        for name in (pairing.target, pairing.draft)
    )
    method = METHODS.get(pairing.drafter, pairing.drafter)
    spec = dict(method=method, model=draft, num_speculative_tokens=pairing.drafts)
    return target, pairing.drafter, spec


def compare(report, name, arguments, rounds, idle_ms=8):
    options = dict(PAIRINGS[name].options, kv_cache_memory_bytes=2 << 30)
    pair = [start(ours, *arguments, BATCHES, **options) for ours in (False, True)]
    prepare_all(pair, BATCHES, CASES)
    # The layers that a target has lost would have let the host get ahead.
    idle = IDLE_CYCLES * idle_ms // 3 if PAIRINGS[name].target in CHANGES else 0
    for count, case in product(BATCHES, CASES):
        row = f"{name}, B={count}, {case}"
        compare_steps(report, row, pair, count, case, rounds, idle)
    for engine in pair:
        engine.close()


def parser_for(description, cases):
    """Of a benchmark whose cases are public models."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "configs", type=Path, help="a folder with each model's config.json as NAME.json"
    )
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    return parser


def main():
    parser = parser_for(__doc__, PAIRINGS)
    parser.add_argument("--rounds", type=positive, default=1)
    parser.add_argument(
        "--idle-ms", type=positive, default=8, help="in place of a target's lost layers"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        jobs = {n: arguments_of(PAIRINGS[n], args.configs, home) for n in args.only}
        report = Report("pairings", partial=len(jobs) < len(PAIRINGS))
        for name, arguments in jobs.items():
            compare(report, name, arguments, args.rounds, args.idle_ms)


if __name__ == "__main__":
    main()
