"""Time whole engine steps, stock's and ours, on Qwen3-8B's shapes with random weights.

Each kind of draft takes two engines, of about 28 GiB each.
"""

import argparse
import tempfile
from itertools import product

import torch
from transformers import Qwen3Config

from benchmarks.report import Report
from benchmarks.step_timer import compare_steps, prepare_all, start

DRAFTS, CACHE_BYTES = 15, 8 << 30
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


def memory(llm):
    """MiB beside the KV cache: the peak in use, and what stays reserved when idle."""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    return [(n - CACHE_BYTES) / 2**20 for n in (peak, torch.cuda.memory_reserved())]


def start_pair(folder, drafts):
    spec = dict(
        method="dflash",
        model=f"{folder}/draft",
        num_speculative_tokens=DRAFTS,
        draft_sample_method=drafts,
    )
    options = dict(batches=BATCHES, kv_cache_memory_bytes=CACHE_BYTES)
    return [
        start(ours, f"{folder}/target", "dflash", spec, **options)
        for ours in (False, True)
    ]


def compare(report, drafts, pair, rounds):
    for count, name in product(BATCHES, CASES):
        if (drafts, name) != ("probabilistic", "greedy"):
            case = f"K={DRAFTS}, B={count}, {name}, {drafts} drafts"
            compare_steps(report, case, pair, count, name, rounds)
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
        pairs = {kind: start_pair(folder, kind) for kind in args.draft_sample_method}
        engines = [engine for pair in pairs.values() for engine in pair]
        prepare_all(engines, BATCHES, CASES)
    report = Report("step", partial=len(pairs) < len(kinds))
    for drafts, pair in pairs.items():
        compare(report, drafts, pair, args.rounds)


if __name__ == "__main__":
    main()
