"""Output tokens a second of the widened pair, on real prompts, at several loads.

Four engines take turns on one GPU, and need about 125 GiB.
"""

import argparse
import json
import random
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import widened
from benchmarks.acceptance import read_prompts
from benchmarks.engine_process import EngineProcess, runner_of
from benchmarks.report import Report
from benchmarks.trees import editing_prompts
from benchmarks.verify import SAMPLINGS
from vllm import SamplingParams
from vllm.model_executor.drafters.shipped import (
    SHIPPED_TARGET,
    fetch_target,
    shipped_config,
)

# By requests at a time: those that must finish.
LOADS = {1: 16, 4: 32, 16: 64, 64: 128, 128: 192}
KINDS = {"greedy": SAMPLINGS["greedy"], "sampled": SAMPLINGS["top-k and top-p"]}
MAX_TOKENS, LONGEST_PROMPT, CACHE_BYTES = 192, 1024, 9 << 30
# Up to this load plain decoding is slow, and as fast on any text, so it does less.
FEW, PLAIN_SHARE = 16, 0.25
TUNED = dict(
    quantization="fp8",
    draft_sample_method="probabilistic",
    enable_adaptive_verification=True,
)
SIDES = {"plain": None, "stock": {}, "tuned": TUNED, "ours": {}}
COSTS = {
    "start-up": "s",
    "peak memory beside the KV cache": "MiB",
    "idle memory beside the KV cache": "MiB",
}


class Run(NamedTuple):
    tokens_a_second: float
    first_token_ms: float
    tokens_a_step: float
    replies: dict[int, list[int]]


def serve(llm, prompts, load, wanted, sampling, stop):
    """Keeps `load` requests open until `wanted` have finished, and drops the rest."""
    engine, waiting, steps = llm.llm_engine, enumerate(prompts), 0
    opened, waits, texts, finished = {}, {}, {}, {}
    began = time.perf_counter()
    while len(finished) < wanted:
        for index, prompt in islice(waiting, load - len(opened)):
            params = SamplingParams(
                max_tokens=MAX_TOKENS, stop_token_ids=[stop], seed=index, **sampling
            )
            opened[index] = time.perf_counter()
            engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
        for output in engine.step():
            index, steps = int(output.request_id), steps + 1
            waits.setdefault(index, time.perf_counter() - opened[index])
            texts[index] = output.outputs[0].token_ids
            if output.finished:
                finished[index] = list(texts[index])
                del opened[index]
    seconds = time.perf_counter() - began
    engine.abort_request([str(index) for index in opened])
    while engine.has_unfinished_requests():
        engine.step()
    torch.cuda.synchronize()
    tokens = sum(map(len, texts.values()))
    # The first requests all arrive at once, and wait for each other.
    later = [wait for index, wait in waits.items() if index >= load] or waits.values()
    return Run(
        tokens / seconds,
        1e3 * median(later),
        (tokens - len(texts)) / (steps - len(texts)),
        finished,
    )


def check_planner(llm):
    speculator = runner_of(llm).speculator
    planner = llm.llm_engine.engine_core.engine_core.scheduler.planner
    assert speculator.lookup and speculator.trees and planner.budget.menu.has_trees


def start_up_and_memory(llm):
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    sizes = peak, torch.cuda.memory_reserved()
    return [llm.start_up[0], *((size - CACHE_BYTES) / 2**20 for size in sizes)]


def randomize_draft(llm, folder):
    tensors = load_file(Path(folder, "model.safetensors"), "cuda")
    runner_of(llm).speculator.model.load_weights(
        (name, x.normal_(0, 0.02) if x.dim() == 2 else x) for name, x in tensors.items()
    )


def start(side, target, draft):
    spec = SIDES[side]
    if spec is not None:
        spec = shipped_config("dflash") | {"model": str(draft)} | spec
    return EngineProcess(
        side == "ours",
        str(target),
        spec and "dflash",
        speculative_config=spec,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=2048,
        max_num_seqs=max(LOADS),
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=CACHE_BYTES,
        kernel_config=dict(enable_jit_warmup=False, enable_cutedsl_warmup=False),
    )


def choose_prompts(gsm8k, spec_bench, tokenizer):
    """GSM8K's and Spec-Bench's in turn, and those that ask for an edit."""

    def encoded(texts):
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        short = [ids for ids in prompts["input_ids"] if len(ids) <= LONGEST_PROMPT]
        return random.Random(0).sample(short, len(short))

    tasks = read_prompts(gsm8k, spec_bench)
    maths = encoded(tasks.pop(("GSM8K", "")))
    others = encoded([text for texts in tasks.values() for text in texts])
    mixed = [prompt for pair in zip(maths, others, strict=False) for prompt in pair]
    return mixed, encoded(editing_prompts(tasks["Spec-Bench", "summarization"]))


def agreement(source, prompts, replies):
    """The share of the replies' tokens that the small model, in fp32, would choose."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).cuda()
    same = []
    for index, reply in replies.items():
        text = torch.tensor([prompts[index] + reply], device="cuda")
        with torch.no_grad():
            best = model(text).logits[0, -len(reply) - 1 : -1].argmax(1)
        same += (best == text[0, -len(reply) :]).tolist()
    return sum(same) / len(same)


def compare(report, case, engines, prompts, load, wanted, sampling, stop):
    runs = {}
    for side, engine in engines.items():
        is_slow = side == "plain" and load <= FEW and "stock" in engines
        share = PLAIN_SHARE if is_slow else 1
        runs[side] = engine.call(serve, prompts, load, wanted * share, sampling, stop)
    ours, stock = runs.pop("ours"), runs.get("stock")
    speeds = {side: run.tokens_a_second for side, run in runs.items()}
    details = dict(tokens_a_step=ours.tokens_a_step)
    if stock:
        details["stock_tokens_a_step"] = stock.tokens_a_step
    baseline = max(speeds.get(side, 0) for side in ("plain", "stock"))
    report.add(
        case, baseline, ours.tokens_a_second, "tokens/s", True, **speeds | details
    )
    if stock:
        report.add(
            f"{case}, first token", stock.first_token_ms, ours.first_token_ms, "ms"
        )
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument(
        "--pair", type=Path, help="a folder to keep the pair's 19 GB in"
    )
    args = parser.parse_args()
    source = fetch_target() if args.target == SHIPPED_TARGET else args.target
    if not Path(source).is_dir():
        source = snapshot_download(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    mixed, edits = choose_prompts(args.gsm8k, args.spec_bench, tokenizer)
    stop, report = tokenizer.eos_token_id, Report("serving")
    with tempfile.TemporaryDirectory() as scratch:
        target, draft = make_pair(source, args.pair or Path(scratch))
        engines = {side: start(side, target, draft) for side in SIDES}
        for load, sampling in product((1, 24), KINDS.values()):
            for engine in engines.values():
                engine.submit(serve, mixed[::-1], load, 2, sampling, stop)
            for engine in engines.values():
                engine.result()
        engines["ours"].call(check_planner)

        def row(case, sides, prompts, load, wanted, kind="greedy"):
            some = {side: engines[side] for side in sides}
            case = f"concurrency {load}, {case}"
            return compare(report, case, some, prompts, load, wanted, KINDS[kind], stop)

        for (load, wanted), kind in product(LOADS.items(), KINDS):
            run = row(kind, SIDES, mixed, load, wanted, kind)
            if (load, kind) == (1, "greedy"):
                share = agreement(source, mixed, run.replies)
                report.add("greedy tokens as the small pair's", 1, share, "share", True)
        costs = (engines[side].call(start_up_and_memory) for side in ("stock", "ours"))
        for (case, unit), *both in zip(COSTS.items(), *costs, strict=True):
            report.add(case, *both, unit)
        row("editing", SIDES, edits, 1, 12)
        engines["ours"].call(randomize_draft, draft)
        for load, wanted in {1: 3, 16: 32, 128: 128}.items():
            row("random draft", ["plain", "ours"], mixed, load, wanted)
    assert share > 0.9, "In bf16 near-ties flip, but not this often."


def make_pair(source, home):
    target, draft = home / "target", home / "draft"
    if not (draft / "model.safetensors").exists():
        small = Path(shipped_config("dflash")["model"])
        # The target never writes the draft's mask token.
        options = json.loads((small / "config.json").read_text())["dflash_config"]
        home.mkdir(parents=True, exist_ok=True)
        widened.widen_target(source, target, options["mask_token_id"], "cuda")
        widened.widen_draft(small, draft, "cuda")
        torch.cuda.empty_cache()
    return target, draft


if __name__ == "__main__":
    main()
