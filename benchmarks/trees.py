"""Tokens a step of context lookup and token trees, and of stock with that draft."""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.acceptance import count_tokens, read_prompts, start
from benchmarks.engine_process import runner_of
from benchmarks.report import Report
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET, shipped_config

PARTS = "context_lookup", "token_trees"
SETUPS = {
    "lookup": DRAFT_CHAINS | {"context_lookup": True},
    "lookup, budget 32": {"token_trees": False, "verify_budget": 32},
    "trees, budget 32": {"context_lookup": False, "verify_budget": 32},
    "trees and lookup, budget 32": {"verify_budget": 32},
}
EDITS = [
    "Correct any mistakes in this text, and repeat all of it:\n\n{}",
    "Rewrite this text in the present tense:\n\n{}",
    "Copy this text, with every number written in words:\n\n{}",
]


def editing_prompts(articles):
    """Over the openings of Spec-Bench's articles, less its own instruction."""
    texts = (
        text.removeprefix("Summarize: ")[:600].rpartition(" ")[0] for text in articles
    )
    return [edit.format(text) for text, edit in product(texts, EDITS)]


def live_parts(llm):
    planner = runner_of(llm).speculator.planner
    return planner.has_lookup, planner.trees is not None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument("--max-tokens", type=positive, default=256)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--at-a-time", type=positive, default=64)
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument(
        "--every", type=positive, default=1, help="take each Nth prompt of a task"
    )
    args = parser.parse_args()
    prompts = {
        task: texts[:: args.every]
        for task, texts in read_prompts(args.gsm8k, args.spec_bench).items()
    }
    prompts["Editing", ""] = editing_prompts(prompts["Spec-Bench", "summarization"])

    def engine_of(options):
        spec = shipped_config("dflash") | {"speculator_options": options}
        sizes = dict(max_num_seqs=args.at_a_time, kv_cache_memory_bytes=2 << 30)
        return start(options is not None, args.target, spec, dtype=args.dtype, **sizes)

    stock, engines = (
        engine_of(None),
        {name: engine_of(SETUPS[name]) for name in args.only},
    )
    for name, engine in engines.items():
        assert engine.call(live_parts) == tuple(
            SETUPS[name].get(key, True) for key in PARTS
        )
    for engine in (stock, *engines.values()):
        engine.submit(count_tokens, prompts, args.temperature, args.max_tokens)
    baseline, report = stock.result(), Report("trees", partial=True)
    for name, engine in engines.items():
        ours = engine.result()
        for case in ("GSM8K", "Spec-Bench", "Editing"):
            report.add(
                f"{case}, {name}, temperature {args.temperature:g}",
                baseline[case].tokens_a_step,
                ours[case].tokens_a_step,
                "tokens a step",
                more_is_better=True,
                steps=ours[case].steps,
            )


if __name__ == "__main__":
    main()
