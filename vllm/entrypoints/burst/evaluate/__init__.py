"""Measure accuracy, speed and acceptance, offline or on a running server."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path
from typing import TextIO

from vllm.entrypoints.burst.evaluate.results import Results
from vllm.entrypoints.burst.evaluate.tables import summary
from vllm.entrypoints.burst.evaluate.tasks import load_task
from vllm.entrypoints.burst.option_types import positive, positives, whole

# Engine flags that also mean something to a server's client.
CLIENT_FLAGS = ("--model", "--seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", help="gsm8k, speed-bench, or a file of JSON lines or .txt prompts")
    add("--data", type=Path, help="a local copy of gsm8k's or speed-bench's file")
    add("--shots", type=whole, default=5, help="gsm8k's worked examples (default: 5)")
    add("--shot-data", type=Path, help="a local copy of gsm8k's training split")
    add("--limit", type=positive, help="use this many prompts, evenly spaced")
    add("--url", help="a running server, in place of --model and the engine's flags")
    add("--compare", action="store_true", help="run plain decoding, stock and ours")
    add("--k", type=positives, help="num_speculative_tokens to try, such as 3,5,7")
    add(
        "--concurrency",
        type=positives,
        default=[16],
        help="requests at a time, such as 1,8,64 (default: 16)",
    )
    add("--max-tokens", type=positive, default=256, help="of a reply (default: 256)")
    add("--temperature", type=float, default=0.0, help="(default: 0)")
    add("--top-p", type=float, default=1.0, help="(default: 1)")
    add("--top-k", type=whole, default=0, help="(default: 0, for all tokens)")
    add("--out", type=Path, help="the results' folder (default: eval-DATE-TIME)")
    add("--json", action="store_true", help="print results.json, and no table")


def run(args: argparse.Namespace, out: TextIO) -> None:
    if args.url:
        _refuse_engine_flags(args)
    task = load_task(args.task, args.data, args.shots, args.shot_data, args.limit)
    # These take seconds to import, which --help should not wait for.
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.burst.evaluate.measure import Sampling, measure
    from vllm.entrypoints.burst.evaluate.offline import plan_engines
    from vllm.entrypoints.burst.evaluate.plot import draw
    from vllm.entrypoints.burst.evaluate.server import Server

    sampling = Sampling(
        args.max_tokens, args.temperature, args.top_p, args.top_k, args.seed or 0
    )
    folder = args.out or Path(time.strftime("eval-%Y%m%d-%H%M%S"))
    results = Results(folder, task, vars(sampling))
    backends = (
        [Server(args.url, args.model)]
        if args.url
        else plan_engines(EngineArgs.from_cli_args(args), args.k, args.compare)
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for backend in backends:
            measure(backend, task, sampling, args.concurrency, results)
        results.complete = True
    finally:
        if results.runs:
            saved = results.save()
            draw(saved["runs"], folder / "plot.png")
            print(json.dumps(saved) if args.json else summary(saved), file=out)
            print(f"The results are in {folder}", file=sys.stderr)


def _refuse_engine_flags(args: argparse.Namespace) -> None:
    flags = [flag.partition("=")[0] for flag in args.engine_flags]
    flags += ["--compare"] * args.compare + ["--k"] * bool(args.k)
    if unusable := [flag for flag in flags if flag not in CLIENT_FLAGS]:
        raise ValueError(
            f"{unusable[0]} needs an engine of its own, and --url names one that is "
            "already running. Leave one of them out."
        )
