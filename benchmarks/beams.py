"""Tokens a step of a `draft_model` whose passes follow beams, and follow one chain."""

import argparse
from pathlib import Path

from benchmarks.acceptance import count_tokens, read_prompts, start
from benchmarks.engine_process import runner_of
from benchmarks.report import Report
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET
from vllm.v1.worker.gpu.spec_decode.burst.drafting.beam_search import MAX_REQUESTS

BEAMS = 4


def live_beams(llm):
    return runner_of(llm).speculator.num_beams


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default=SHIPPED_TARGET)
    parser.add_argument("--depth", type=positive, default=4)
    parser.add_argument("--budgets", type=positive, nargs="+", default=[15, 31])
    parser.add_argument("--prompts", type=positive, default=12, help="of each task")
    parser.add_argument("--max-tokens", type=positive, default=64)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    tasks = read_prompts(args.gsm8k, args.spec_bench)
    prompts = {
        task: tasks[task][:: len(tasks[task]) // args.prompts][: args.prompts]
        for task in [("GSM8K", ""), ("Spec-Bench", "chat")]
    }

    def measure(options):
        spec = dict(model=args.draft, num_speculative_tokens=args.depth)
        spec["speculator_options"] = options
        sizes = dict(max_num_seqs=MAX_REQUESTS, kv_cache_memory_bytes=1 << 30)
        engine = start(
            bool(options), args.target, spec, "draft_model", dtype=args.dtype, **sizes
        )
        assert not options or engine.call(live_beams) == options["draft_beams"]
        totals = engine.call(count_tokens, prompts, 0.0, args.max_tokens)
        engine.close()
        return totals

    stock, report = measure(None), Report("beams")
    for budget in args.budgets:
        chain, ours = (
            measure({"verify_budget": budget, "draft_beams": n}) for n in (1, BEAMS)
        )
        for case, _ in prompts:
            report.add(
                f"{case}, budget {budget}",
                chain[case].tokens_a_step,
                ours[case].tokens_a_step,
                "tokens a step",
                more_is_better=True,
                stock=stock[case].tokens_a_step,
                steps=ours[case].steps,
            )


if __name__ == "__main__":
    main()
