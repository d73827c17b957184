"""Tokens a step of DFlash2, DSpark and an FP8 KV cache, against the DFlash draft."""

import argparse
from pathlib import Path

from benchmarks.acceptance import count_tokens, read_prompts, start
from benchmarks.report import Report
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET, shipped_config

# The shipped draft and the KV cache's dtype. The first is the baseline.
SETUPS = {
    "DFlash": ("dflash", "auto"),
    "DFlash2": ("dflash2", "auto"),
    "DSpark": ("dspark", "auto"),
    "DFlash with an FP8 KV cache": ("dflash", "fp8"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument("--dtype", default="auto")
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
    for setup, (name, cache) in SETUPS.items():
        options = dict(dtype=args.dtype, kv_cache_dtype=cache)
        engines[setup] = start(True, args.target, shipped_config(name), name, **options)
    for engine in engines.values():
        engine.submit(count_tokens, prompts, 0.0, args.max_tokens)
    baseline, report = engines.pop("DFlash").result(), Report("shipped")
    for setup, engine in engines.items():
        for case, acceptance in engine.result().items():
            report.add(
                f"{case}, {setup}",
                baseline[case].tokens_a_step,
                acceptance.tokens_a_step,
                "tokens a step",
                more_is_better=True,
                steps=acceptance.steps,
            )


if __name__ == "__main__":
    main()
