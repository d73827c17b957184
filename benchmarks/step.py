"""Time whole engine steps, stock's and ours, on Qwen3-8B's shapes with random weights.

Each kind of draft takes two engines, of about 28 GiB each.
"""

import argparse
import tempfile
from collections import defaultdict
from itertools import pairwise, product
from statistics import median

import torch
from transformers import Qwen3Config

from benchmarks.engine_process import EngineProcess, runner_of
from benchmarks.report import Report
from benchmarks.verify import SAMPLINGS
from vllm import SamplingParams

DRAFTS, PROMPT_TOKENS, NEW_TOKENS, CACHE_BYTES = 15, 512, 200, 8 << 30
BATCHES, CASES = (1, 8, 64), ("greedy", "temperature", "top-k and top-p")
QWEN3_8B = dict(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    dtype="bfloat16",
)


def save_configs(folder):
    Qwen3Config(
        **QWEN3_8B, architectures=["Qwen3ForCausalLM"], num_hidden_layers=36
    ).save_pretrained(f"{folder}/target")
    Qwen3Config(
        **QWEN3_8B,
        architectures=["DFlashDraftModel"],
        num_hidden_layers=5,
        num_target_layers=36,
        block_size=DRAFTS + 1,
        dflash_config={
            "mask_token_id": 151_669,
            "target_layer_ids": [1, 9, 17, 25, 33],
        },
    ).save_pretrained(f"{folder}/draft")


def prepare(llm):
    # Random weights give flat logits. This spreads them about as a model's are.
    runner = runner_of(llm)
    for model in (runner.model, runner.speculator.model):
        model.model.norm.weight.data.fill_(100)
    for count, name in product(BATCHES, CASES):
        params = SamplingParams(max_tokens=12, ignore_eos=True, **SAMPLINGS[name])
        llm.generate([{"prompt_token_ids": [1, 2]}] * count, params, use_tqdm=False)
    torch.cuda.reset_peak_memory_stats()


def time_steps(llm, count, sampling):
    """Milliseconds of each step, draft and verification while all requests decode."""
    runner, events, full = runner_of(llm), defaultdict(list), []
    verifier, propose = runner.rejection_sampler, runner.speculator.propose

    def timed(name, call, *args, **named):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = call(*args, **named)
        end.record()
        events[name].append((start, end))
        return result

    class TimedVerifier:
        def __call__(self, logits, *args):
            full.append(len(logits) == count * (DRAFTS + 1))
            return timed("verify", verifier, logits, *args)

        def __getattr__(self, name):
            return getattr(verifier, name)

    def timed_propose(batch, *args, **named):
        if not batch.num_draft_tokens:
            return propose(batch, *args, **named)
        return timed("draft", propose, batch, *args, **named)

    runner.rejection_sampler, runner.speculator.propose = TimedVerifier(), timed_propose
    prompts = torch.randint(100_000, (count, PROMPT_TOKENS)).tolist()
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **sampling)
    llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    torch.cuda.synchronize()
    runner.rejection_sampler, runner.speculator.propose = verifier, propose

    events["step"] = list(pairwise(start for start, _ in events["verify"]))
    steady = [a and b for a, b in pairwise(full)]
    return {
        name: [
            a.elapsed_time(b) for (a, b), ok in zip(spans, steady, strict=False) if ok
        ]
        for name, spans in events.items()
    }


def memory(llm):
    """MiB beside the KV cache: the peak in use, and what stays reserved when idle."""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    return [(n - CACHE_BYTES) / 2**20 for n in (peak, torch.cuda.memory_reserved())]


def start(folder, ours, drafts):
    return EngineProcess(
        ours,
        f"{folder}/target",
        speculative_config=dict(
            method="dflash",
            model=f"{folder}/draft",
            num_speculative_tokens=DRAFTS,
            draft_sample_method=drafts,
            rejection_sample_method="synthetic",
            synthetic_acceptance_length=5.0,
        ),
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=1024,
        max_num_seqs=BATCHES[-1],
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=CACHE_BYTES,
        kernel_config=dict(enable_jit_warmup=False, enable_cutedsl_warmup=False),
        compilation_config=dict(
            cudagraph_capture_sizes=[count * (DRAFTS + 1) for count in BATCHES]
        ),
    )


def compare(report, drafts, pair, rounds):
    for count, name in product(BATCHES, CASES):
        if (drafts, name) == ("probabilistic", "greedy"):
            continue
        samples = [defaultdict(list), defaultdict(list)]
        for _, side in product(range(rounds * (1 if count > 8 else 3)), (0, 1)):
            for part, times in (
                pair[side].call(time_steps, count, SAMPLINGS[name]).items()
            ):
                samples[side][part] += times
        report.add(
            f"K={DRAFTS}, B={count}, {name}, {drafts} drafts",
            *(median(side["step"]) for side in samples),
            "ms a step",
            **{
                f"{part}_ms": [round(median(side[part]), 3) for side in samples]
                for part in ("draft", "verify")
            },
        )
    sizes = zip(*(engine.call(memory) for engine in pair), strict=True)
    for name, both in zip(("peak memory", "idle memory"), sizes, strict=True):
        report.add(f"{name} beside the KV cache, {drafts} drafts", *both, "MiB")


def main():
    kinds = ["greedy", "probabilistic"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--draft-sample-method", nargs="+", choices=kinds, default=kinds
    )
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_configs(folder)
        pairs = {
            drafts: [start(folder, ours, drafts) for ours in (False, True)]
            for drafts in args.draft_sample_method
        }
        engines = [engine for pair in pairs.values() for engine in pair]
        for engine in engines:
            engine.submit(prepare)
        for engine in engines:
            engine.result()
    report = Report("step")
    for drafts, pair in pairs.items():
        compare(report, drafts, pair, args.rounds)


if __name__ == "__main__":
    main()
