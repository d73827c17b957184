"""Output tokens a second of a widened pair, on real prompts, against best stock.

serving_sides.py has the pairs, the sides and the cases. An engine needs up to 75 GiB,
and as many as `--at-once` take turns on one GPU.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from itertools import chain, islice
from pathlib import Path
from statistics import mean

import cpuinfo
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.acceptance import read_prompts
from benchmarks.engine_process import EngineProcess, runner_of
from benchmarks.plain_steps import STEP_BATCHES, plain_steps_ms
from benchmarks.report import Report
from benchmarks.serving_load import serve_without_stalls, warm_up
from benchmarks.serving_schemas import INSTRUCTION
from benchmarks.serving_sides import LOADS, MAX_MODEL_LEN, PAIRS, REPLAY, Case, Side
from benchmarks.trees import editing_prompts
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import fetch_target

MAX_SHORT_PROMPT = 1024
# A draft's context is bounded from about half this length on, by a kernel of its own.
WARM_UP_TOKENS = 8000
# At one request plain decoding is slow, and as fast on any text, so it does less.
PLAIN_REQUESTS = 2
# A side is run again, or on long prompts, only if it comes this near to best stock.
CONTENDER = 0.95
# The public shape needs only these graphs, and so starts fast.
PUBLIC_SIDE = Side(
    None,
    {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [*STEP_BATCHES]},
    options=dict(
        REPLAY, max_num_seqs=max(STEP_BATCHES), kv_cache_memory_bytes=12 << 30
    ),
)


def check_defaults(llm, has_trees):
    speculator = runner_of(llm).speculator
    budget = llm.llm_engine.engine_core.engine_core.scheduler.budget_controller.budget
    assert budget.sizes.has_trees == has_trees
    if hasattr(speculator, "model"):
        assert speculator.planner.has_lookup and speculator.head.shortlist
        assert speculator.weight_format == "fp8"


def register_widened_hybrids():
    """Only an engine that runs these classes spends the time to import them."""
    from benchmarks.widened_hybrid_model import register

    register()


def start(pair, side, target, spec, is_public=False):
    """The public shapes run in vLLM's own class, with random weights."""
    uses_the_draft = side.spec is not None and "method" not in side.spec
    spec = spec | side.spec if uses_the_draft else side.spec
    options = dict(
        speculative_config=spec,
        compilation_config=side.compilation or {},
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=128,
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=pair.cache_gib << 30,
        kernel_config=dict(enable_jit_warmup=False, enable_cutedsl_warmup=False),
    )
    if any(case.prompts == "schema" for case in pair.cases):
        tokenizer = str(target.with_name("tokenizer"))
        options |= dict(tokenizer=tokenizer, skip_tokenizer_init=False)
    if is_public:
        target, options["load_format"] = target.with_name("public"), "dummy"
    return EngineProcess(
        side.is_ours,
        str(target),
        pair.drafter if uses_the_draft else spec and spec["method"],
        register_widened_hybrids if pair.is_hybrid and not is_public else None,
        **options | (pair.options or {}) | (side.options or {}),
    )


def choose_prompts(gsm8k, spec_bench, tokenizer):
    def encoded(texts):
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        short = [ids for ids in prompts["input_ids"] if len(ids) <= MAX_SHORT_PROMPT]
        return random.Random(0).sample(short, len(short))

    tasks = read_prompts(gsm8k, spec_bench)
    sums, others = tasks.pop(("GSM8K", "")), [*chain(*tasks.values())]

    def alternating(*kinds):
        return [*chain(*zip(*kinds, strict=False))]

    bare = encoded(sums), encoded(others)
    asked = (encoded([text + INSTRUCTION for text in kind]) for kind in (sums, others))
    mixed = alternating(*bare)
    return {
        "mixed": mixed,
        "long": mixed,  # Each follows its filler.
        "schema": alternating(*asked),
        "warm-up": bare[0][len(mixed) // 2 :],
        "editing": encoded(editing_prompts(tasks["Spec-Bench", "summarization"])),
    }


def agreement(source, prompts, replies):
    """Give the part of the replies' tokens that the small model chooses in fp32."""
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_kernels=False
    )
    same = []
    for index, reply in replies.items():
        with torch.no_grad():
            logits = model(torch.tensor([prompts[index] + reply])).logits[0]
        same += (logits[-len(reply) - 1 : -1].argmax(1) == torch.tensor(reply)).tolist()
    return mean(same)


class Comparison:
    def __init__(self, pair, prompts, stop):
        self.pair, self.prompts, self.stop = pair, prompts, stop
        self.runs = defaultdict(lambda: defaultdict(list))  # By case, and then by side.
        self.plain_steps = {}  # By batch size.

    def warm_up(self, engines):
        kinds = dict.fromkeys(case.sampling for case in self.pair.cases)
        cases = [
            Case(n, kind, 1 + n // 4, "warm-up") for kind in kinds for n in (1, 24)
        ]
        # Each row opens with a prefill of its own size, for which DeepGEMM compiles.
        loads = dict.fromkeys(case.concurrency for case in self.pair.cases)
        cases += [Case(n, "sampled", 1 + n // 8) for n in loads if n > 1]
        if any(case.prompts == "long" for case in self.pair.cases):
            cases.append(Case(1, "greedy", 1, "long", WARM_UP_TOKENS))
        for engine in engines.values():
            engine.submit(warm_up, self.prompts, cases, self.stop)
        for name, engine in engines.items():
            engine.result()
            if self.pair.sides[name].is_ours:
                engine.call(check_defaults, self.pair.has_trees)

    def speeds(self, case):
        runs = self.runs[case].items()
        return {name: mean(run.tokens_a_second for run in each) for name, each in runs}

    def best_stock(self, case):
        speeds = self.speeds(case)
        stocks = [name for name in speeds if not self.pair.sides[name].is_ours]
        return max(stocks, key=speeds.get, default=None)

    def is_due(self, case, name, repeat):
        side = self.pair.sides[name]
        if case.prompts not in side.prompts:
            return False
        if side.loads and case.concurrency not in side.loads:
            return False
        if side.is_ours:
            return True
        if case.prompts == "long":  # The short row with its load goes before it.
            case = next(short for short in self.pair.cases if short[:2] == case[:2])
        elif repeat == 0:
            return True
        speeds = self.speeds(case)
        return speeds[name] >= CONTENDER * speeds[self.best_stock(case)]

    def measure(self, case, engines, repeats):
        for repeat in range(repeats):
            for name in [name for name in engines if self.is_due(case, name, repeat)]:
                asked = case
                if self.pair.sides[name].spec is None and case.concurrency == 1:
                    asked = case._replace(num_requests=PLAIN_REQUESTS)
                prompts = self.prompts[case.prompts]
                run = engines[name].call(
                    serve_without_stalls, prompts, asked, self.stop
                )
                self.runs[case][name].append(run)

    def time_plain_steps(self, engine):
        return engine.call(plain_steps_ms, self.prompts["mixed"])

    def report_plain_steps(self, report, public):
        """Show how near a widened hybrid's cost is to the public model's."""
        for size, widened in self.plain_steps.items():
            case = f"plain step of the public shape and the widened one, batch {size}"
            report.add(case, public[size], widened, "ms a step")

    def report_agreement(self, report, source):
        """Give the least share. Filler must not change a reply."""
        long_cases = [case for case in self.pair.cases if case.prompts == "long"]
        shares = []
        for case in self.pair.cases[:1] + long_cases:
            replies = self.runs[case]["ours"][0].replies
            shares.append(agreement(source, self.prompts[case.prompts], replies))
            name = f"tokens as the small target's, {case}"
            report.add(name, 1, shares[-1], "share", True)
        return min(shares)

    def report(self, report, case):
        if (best := self.best_stock(case)) is None:
            print(f"{case}: {self.speeds(case)}", flush=True)
            return
        speeds, runs = self.speeds(case), self.runs[case]

        def both(figure):
            return [round(mean(map(figure, runs[side])), 2) for side in (best, "ours")]

        report.add(
            str(case),
            speeds[best],
            speeds["ours"],
            "tokens/s",
            more_is_better=True,
            best_stock=best,
            runs={
                name: [round(r.tokens_a_second) for r in runs[name]] for name in runs
            },
            acceptance_length=both(lambda run: run.acceptance_length),
            first_token_ms=both(lambda run: run.first_token_ms),
        )


def parse_arguments():
    """Give them with the pair, of which they may choose a part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--pair", choices=list(PAIRS), default="dense")
    parser.add_argument("--source", type=Path, help="a local copy of SmolLM2")
    parser.add_argument(
        "--keep", type=Path, help="a folder to keep the pair in, of up to 19 GB"
    )
    parser.add_argument(
        "--at-once", type=positive, default=1, help="engines on the GPU"
    )
    parser.add_argument("--cache-gib", type=positive, help="of each engine's KV cache")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--sides", nargs="+", help="run only these against ours")
    parser.add_argument(
        "--loads", nargs="+", type=int, choices=list(LOADS), help="requests at a time"
    )
    args = parser.parse_args()
    pair = PAIRS[args.pair]
    if unknown := set(args.sides or ()) - set(pair.sides):
        parser.error(f"{sorted(unknown)} are not among the sides {list(pair.sides)}")
    if args.sides:
        names = "ours", *args.sides
        pair = pair._replace(sides={name: pair.sides[name] for name in names})
    return args, pair._replace(
        cases=[c for c in pair.cases if c.concurrency in (args.loads or LOADS)],
        cache_gib=args.cache_gib or pair.cache_gib,
    )


def main():
    args, pair = parse_arguments()
    source, share = args.source or fetch_target(), None
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompts = choose_prompts(args.gsm8k, args.spec_bench, tokenizer)
    comparison = Comparison(pair, prompts, tokenizer.eos_token_id)
    host = cpuinfo.get_cpu_info()["brand_raw"]
    is_partial = args.loads is not None
    report = Report(f"serving-{args.pair}", is_partial, module="serving", host=host)
    with tempfile.TemporaryDirectory() as scratch:
        target, spec = pair.make(source, args.keep or Path(scratch))
        for first in range(0, len(pair.sides), args.at_once):
            sides = islice(pair.sides.items(), first, first + args.at_once)
            engines = {name: start(pair, side, target, spec) for name, side in sides}
            comparison.warm_up(engines)
            if plain := engines.get("plain, replay"):
                comparison.plain_steps = comparison.time_plain_steps(plain)
            for case in pair.cases:
                comparison.measure(case, engines, args.repeats)
                comparison.report(report, case)
            for engine in engines.values():
                engine.close()
            if "ours" in engines:
                share = comparison.report_agreement(report, source)
        if comparison.plain_steps:
            public = start(pair, PUBLIC_SIDE, target, None, is_public=True)
            comparison.report_plain_steps(report, comparison.time_plain_steps(public))
            public.close()
    assert share is None or share > pair.min_agreement, (
        "Rounding flips near-ties, but not this often."
    )


if __name__ == "__main__":
    main()
