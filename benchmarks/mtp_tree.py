"""Times a step of Qwen3.8-27B with MTP: stock's chain, and our tree of 32 rows.

The target keeps all its layers, with random weights in FP8. Both engines take 70 GiB.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.engine_process import runner_of
from benchmarks.pairings import HYBRID, Pairing, arguments_of, in_fp8_blocks
from benchmarks.report import Report
from benchmarks.step_timer import compare_steps, prepare_all, start

PAIRING = Pairing("Qwen3.8-27B", None, "mtp", 3, HYBRID)
ROWS, CASES = 32, ("greedy", "top-k and top-p")


def has_trees(llm):
    return runner_of(llm).trees is not None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help=f"has {PAIRING.target}.json")
    parser.add_argument("--compile", action="store_true", help="which takes minutes")
    args = parser.parse_args()
    os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")  # Few sizes will run.
    options = dict(HYBRID, synthetic=False, kv_cache_memory_bytes=2 << 30)
    if not args.compile:
        options["compilation_config"] = dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")
    with tempfile.TemporaryDirectory() as home:
        changes = {PAIRING.target: in_fp8_blocks}
        target, drafter, chain = arguments_of(PAIRING, args.configs, home, changes)
        tree = chain | {"speculator_options": {"verify_budget": ROWS - 1}}
        pair = [
            start(spec is tree, target, drafter, spec, [1], **options)
            for spec in (chain, tree)
        ]
        prepare_all(pair, [1], CASES)
        assert pair[1].call(has_trees)
        report = Report("mtp_tree")
        for case in CASES:
            compare_steps(report, f"B=1, {case}", pair, 1, case, rounds=1)
        for engine in pair:
            engine.close()


if __name__ == "__main__":
    main()
