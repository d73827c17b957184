"""Tokens a step with no draft model, and of stock's `ngram` and `suffix`."""

import argparse
import gc
import os
from collections import Counter
from importlib.resources import files

from benchmarks.engine_process import SPECULATORS, runner_of
from benchmarks.report import Report
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET

DEPTH, BUDGETS = 7, (7, 31)
# With its default of five tokens, stock's `ngram` finds fewer matches.
STOCK = [
    dict(method="ngram", prompt_lookup_min=1, prompt_lookup_max=5),
    dict(method="suffix"),
]
# Lines of the doctor's prompts, none of which tuned the planner.
CASES = {"Fresh text": (0, 3, 5, 7), "Editing and summary": (2, 4)}


def tokens_a_step(args, ours, **spec):
    """Count the steps after each prefill, whether or not they had drafts."""
    os.environ.update(VLLM_BURST=str(int(ours)), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    spec["num_speculative_tokens"] = DEPTH
    sizes = dict(max_model_len=512, max_num_seqs=8, kv_cache_memory_bytes=1 << 28)
    llm = LLM(args.target, speculative_config=spec, dtype=args.dtype, **sizes)
    live = type(runner_of(llm).speculator).__name__
    assert live == SPECULATORS[spec["method"]][ours], live
    lines = files("vllm.entrypoints.burst.doctor").joinpath("prompts.txt").read_text()
    params, core = (
        SamplingParams(temperature=0, max_tokens=args.max_tokens),
        llm.llm_engine,
    )
    for line in sum(CASES.values(), ()):
        chat = [{"role": "user", "content": lines.splitlines()[line]}]
        text = llm.get_tokenizer().apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        core.add_request(str(line), text, params)
    steps, tokens = Counter(), {}
    while core.has_unfinished_requests():
        for output in core.step():
            line = int(output.request_id)
            steps[line] += line in tokens
            tokens[line] = len(output.outputs[0].token_ids) - 1
    core.engine_core.shutdown()
    del llm, core
    gc.collect()
    cleanup_dist_env_and_memory()
    return {
        case: sum(map(tokens.get, lines)) / sum(map(steps.get, lines))
        for case, lines in CASES.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument("--max-tokens", type=positive, default=96)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    stock = {spec["method"]: tokens_a_step(args, False, **spec) for spec in STOCK}
    report = Report("no_draft")
    for budget in BUDGETS:
        options = {"verify_budget": budget}
        ours = tokens_a_step(args, True, method="ngram", speculator_options=options)
        for case in CASES:
            each = {method: counted[case] for method, counted in stock.items()}
            report.add(
                f"{case}, budget {budget}",
                max(each.values()),
                ours[case],
                "tokens a step",
                more_is_better=True,
                **each,
            )


if __name__ == "__main__":
    main()
