"""Time the whole `propose` call, stock's and ours, at public shapes.

Weights are random. A draft is whole, and its target keeps a few narrow layers.
"""

import argparse
import tempfile
from itertools import product
from statistics import median

import torch

from benchmarks import pairings
from benchmarks.engine_process import runner_of
from benchmarks.pairings import Pairing, in_fp8_blocks, keep_layers, spread_taps
from benchmarks.report import Report
from benchmarks.step_timer import (
    IDLE_CYCLES,
    PROMPT_TOKENS,
    prepare_all,
    start,
    time_steps,
)
from benchmarks.verify import SAMPLINGS, Clock
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.layers.linear import LinearBase

BATCHES, LONG_CONTEXTS = (1, 8, 64), (8192, 32_768)
CACHE_GIB = {"dflash": 3, "dspark": 3, "dflash2": 5, "mtp": 2}
LINEAR, FULL = "linear_attention", "full_attention"
CASES = {
    "dflash": Pairing(
        "Qwen3-8B", "Qwen3-8B-DFlash", "dflash", 15, {"max_model_len": 33_024}
    ),
    "dspark": pairings.PAIRINGS["dspark"],
    "dflash2": pairings.PAIRINGS["dflash2"],
    "mtp": pairings.PAIRINGS["mtp"],
}


def small_dense(config):
    keep_layers(config, [FULL] * 6)
    config |= dict(intermediate_size=1024, tie_word_embeddings=True)


def small_hybrid(config):
    """With five layers of each kind, the draft's five share a KV group, as they do."""
    keep_layers(config, [LINEAR, FULL] * 5)
    config["text_config"] |= dict(intermediate_size=1024, linear_num_value_heads=16)
    config["text_config"] |= dict(tie_word_embeddings=True, mamba_ssm_dtype="bfloat16")
    config["tie_word_embeddings"] = True


def small_moe(config):
    keep_layers(config, [LINEAR, FULL])
    in_fp8_blocks(config)


CHANGES = {
    "Qwen3-8B": small_dense,
    "Qwen3-8B-DFlash": lambda config: spread_taps(config, 6),
    "dspark_qwen3_8b_block7": lambda config: spread_taps(config, 6),
    "Qwen3.8-27B": small_hybrid,
    "Qwen3.8-27B-DFlash2": lambda config: spread_taps(config, 10),
    "Qwen3.6-35B-A3B": small_moe,
}


def start_sides(name, arguments, tuned):
    """Stock, ours, and stock with its own FP8. MTP's layer is in FP8 already."""
    target, drafter, spec = arguments
    key = "draft_lm_head_quantization" if drafter == "mtp" else "quantization"
    sides = [(False, spec), (True, spec)] + [(False, spec | {key: "fp8"})] * tuned
    options = dict(CASES[name].options, kv_cache_memory_bytes=CACHE_GIB[name] << 30)
    engines = [start(ours, target, drafter, s, BATCHES, **options) for ours, s in sides]
    prepare_all(engines, BATCHES, ["greedy"])
    return engines


def least_bytes(llm):
    """Of the weights that one call of ours must read."""
    speculator = runner_of(llm).speculator
    assert speculator.head.shortlist and speculator.weight_format == "fp8"
    model, config = speculator.model, speculator.draft_model_config.hf_text_config
    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    total = sum(layer.weight.nbytes for layer in layers)
    total += sum(s.codes.nbytes for s in speculator.head.shortlist.sketches.values())
    if speculator.method != "mtp":
        return total
    experts = sum(
        p.nbytes for name, p in model.named_parameters() if "experts." in name
    )
    total += experts * config.num_experts_per_tok // config.num_experts
    return total * speculator.num_speculative_steps


def costs(llm):
    """MiB beside the KV cache, and seconds of start-up."""
    torch.cuda.empty_cache()
    sizes = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    cache = llm.llm_engine.vllm_config.cache_config.kv_cache_memory_bytes
    return [*((size - cache) / 2**20 for size in sizes), *llm.start_up]


def compare(report, name, engines, rounds):
    def add(case, figures, unit, **details):
        stock, ours, *tuned = figures
        details |= {"stock_fp8": tuned[0]} if tuned else {}
        report.add(f"{name}, {case}", stock, ours, unit, **details)

    floor = engines[1].call(least_bytes) / Clock(15).bytes_per_microsecond() / 1e3
    shapes = [(count, PROMPT_TOKENS) for count in BATCHES]
    shapes += [(1, context) for context in LONG_CONTEXTS if name == "dflash"]
    for count, context in shapes:
        times = [[] for _ in engines]
        arguments = count, SAMPLINGS["greedy"], context, IDLE_CYCLES
        for _, (engine, samples) in product(
            range(rounds), zip(engines, times, strict=True)
        ):
            samples += engine.call(time_steps, *arguments)["draft"]
        add(f"B={count}, context {context}", map(median, times), "ms", floor=floor)
    rows = {"weights and buffers": "MiB", "reserved with graphs": "MiB"}
    rows |= {"the engine's start-up": "s", "the speculator's start-up": "s"}
    figures = zip(*(engine.call(costs) for engine in engines), strict=True)
    for (case, unit), each in zip(rows.items(), figures, strict=True):
        add(case, each, unit)


def compare_restarts(report, name, arguments):
    """A first start compiles kernels, and every later one finds them cached."""
    for _ in range(2):
        engines = start_sides(name, arguments, tuned=False)
        figures = [engine.call(costs)[2] for engine in engines]
        for engine in engines:
            engine.close()
    report.add(f"{name}, the engine's second start-up", *figures, "s")


def main():
    parser = pairings.parser_for(__doc__, CASES)
    parser.add_argument("--rounds", type=positive, default=2)
    parser.add_argument(
        "--stock-fp8",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time stock with its own draft quantization too",
    )
    parser.add_argument(
        "--restarts", action="store_true", help="time only a second start-up"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        jobs = {
            name: pairings.arguments_of(CASES[name], args.configs, home, CHANGES)
            for name in args.only
        }
        report = Report("draft", partial=args.restarts or len(jobs) < len(CASES))
        for name, arguments in jobs.items():
            if args.restarts:
                compare_restarts(report, name, arguments)
                continue
            engines = start_sides(name, arguments, args.stock_fp8)
            compare(report, name, engines, args.rounds)
            for engine in engines:
                engine.close()


if __name__ == "__main__":
    main()
