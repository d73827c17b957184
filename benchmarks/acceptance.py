"""Tokens a step of the shipped draft, in stock and in ours, on prompts it never saw."""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.engine_process import EngineProcess
from benchmarks.report import Report
from vllm import SamplingParams
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import (
    SHIPPED_DRAFTS,
    SHIPPED_TARGET,
    shipped_config,
)

# Temperature, `draft_sample_method` and `rejection_sample_method`.
SETUPS = {
    "greedy": (0.0, "greedy", "standard"),
    "temperature 1, sampled drafts": (1.0, "probabilistic", "standard"),
    "temperature 1, sampled drafts, block": (1.0, "probabilistic", "block"),
}
SPEC_BENCH_TASKS = {"translation", "summarization", "qa", "math_reasoning", "rag"}


def read_rows(path, *keys):
    """The values of `keys` in each JSON line."""
    rows = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            rows += [[json.loads(line)[key] for key in keys]] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{path}:{number} is not a JSON object with {' and '.join(keys)}.")
    return rows or sys.exit(f"{path} has no rows.")


def read_prompts(gsm8k, spec_bench):
    """By benchmark and task. Of a conversation, only the first turn is used."""
    prompts = defaultdict(list)
    prompts["GSM8K", ""] = [question for [question] in read_rows(gsm8k, "question")]
    for task, turns in read_rows(spec_bench, "category", "turns"):
        prompts["Spec-Bench", task if task in SPEC_BENCH_TASKS else "chat"].append(
            turns[0]
        )
    return prompts


def count_tokens(llm, prompts, temperature, max_tokens, samples=1):
    """The acceptance of each row. Spec-Bench is small, so it can be sampled often."""
    totals = defaultdict(Acceptance)
    for (benchmark, task), texts in prompts.items():
        texts = texts * (samples if task and temperature else 1)
        before = read_acceptance(llm)
        params = [
            SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
            for seed in range(len(texts))
        ]
        chats = [[{"role": "user", "content": text}] for text in texts]
        llm.chat(chats, params, use_tqdm=False)
        acceptance = read_acceptance(llm) - before
        totals[benchmark] += acceptance
        if task and not temperature:
            totals[f"{benchmark} {task}"] = acceptance
    return totals


def start(ours, target, spec, drafter="dflash", **options):
    return EngineProcess(
        ours,
        target,
        drafter,
        speculative_config=spec,
        max_model_len=4096,
        disable_log_stats=False,
        kernel_config=dict(enable_jit_warmup=False),
        compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"),
        **{"max_num_seqs": 128, "kv_cache_memory_bytes": 3 << 30} | options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument("--draft", default=str(SHIPPED_DRAFTS["dflash"]))
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument(
        "--samples",
        type=positive,
        default=1,
        help="of each Spec-Bench prompt, when sampling",
    )
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    prompts, engines = read_prompts(args.gsm8k, args.spec_bench), {}
    for name in args.setups:
        _, drafts, method = SETUPS[name]
        spec = shipped_config("dflash") | dict(
            model=args.draft,
            draft_sample_method=drafts,
            rejection_sample_method=method,
            speculator_options=DRAFT_CHAINS,
        )
        engines[name] = [
            start(ours, args.target, spec, dtype=args.dtype) for ours in (False, True)
        ]
    for name, pair in engines.items():
        for engine in pair:
            engine.submit(
                count_tokens, prompts, SETUPS[name][0], args.max_tokens, args.samples
            )
    report = Report("acceptance")
    for name, pair in engines.items():
        stock, ours = (engine.result() for engine in pair)
        for case in ours:
            report.add(
                f"{case}, {name}",
                stock[case].tokens_a_step,
                ours[case].tokens_a_step,
                "tokens a step",
                more_is_better=True,
                steps=ours[case].steps,
            )


if __name__ == "__main__":
    main()
