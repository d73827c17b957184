"""Tokens a step of the shipped drafts: each head, the lean path and an FP8 KV cache."""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.acceptance import count_tokens, read_prompts, start
from benchmarks.report import Report
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET, shipped_config

BENCHMARKS = "GSM8K", "Spec-Bench"
EXACT = dict(draft_weights="original", draft_head="full")
LEAN = dict(draft_weights="fp8", draft_head="shortlist")
# The shipped draft, its options, the KV cache's dtype, and the setup to compare with.
SETUPS = {
    "DFlash, exact": ("dflash", EXACT, "auto", None),
    "DFlash2, exact": ("dflash2", EXACT, "auto", "DFlash, exact"),
    "DSpark, exact": ("dspark", EXACT, "auto", "DFlash, exact"),
    "DFlash": ("dflash", LEAN, "auto", "DFlash, exact"),
    "DFlash2": ("dflash2", LEAN, "auto", "DFlash2, exact"),
    "DSpark": ("dspark", LEAN, "auto", "DSpark, exact"),
    "DFlash, int8": (
        "dflash",
        LEAN | {"draft_weights": "int8"},
        "auto",
        "DFlash, exact",
    ),
    "DFlash, bf16 cache": ("dflash", LEAN, "bfloat16", None),
    "DFlash, FP8 cache": ("dflash", LEAN, "fp8", "DFlash, bf16 cache"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument(
        "--dtype", default="auto", help="in fp32, all drafts meet the same replies"
    )
    parser.add_argument("--max-tokens", type=positive, default=256)
    parser.add_argument(
        "--every", type=positive, default=1, help="take each Nth prompt of a task"
    )
    args = parser.parse_args()
    prompts = {
        task: texts[:: args.every]
        for task, texts in read_prompts(args.gsm8k, args.spec_bench).items()
    }
    engines = {}
    for setup, (name, options, cache, _) in SETUPS.items():
        spec = shipped_config(name) | {"speculator_options": DRAFT_CHAINS | options}
        dtype = args.dtype if cache == "auto" else "bfloat16"
        engines[setup] = start(
            True, args.target, spec, name, dtype=dtype, kv_cache_dtype=cache
        )
    for engine in engines.values():
        engine.submit(count_tokens, prompts, 0.0, args.max_tokens)
    results = {setup: engine.result() for setup, engine in engines.items()}
    report = Report("shipped")
    for (setup, (*_, baseline)), case in product(SETUPS.items(), BENCHMARKS):
        if baseline:
            report.add(
                f"{case}, {setup} against {baseline}",
                results[baseline][case].tokens_a_step,
                results[setup][case].tokens_a_step,
                "tokens a step",
                more_is_better=True,
                steps=results[setup][case].steps,
            )


if __name__ == "__main__":
    main()
