"""Measure accuracy, speed and acceptance, offline or on a running server."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path
from typing import TextIO

from vllm.entrypoints.burst.evaluate.results import Results, load_results
from vllm.entrypoints.burst.evaluate.sampling import Sampling, add_sampling_arguments
from vllm.entrypoints.burst.evaluate.tables import summary
from vllm.entrypoints.burst.evaluate.tasks import load_task
from vllm.entrypoints.burst.option_types import positive, positives, whole
from vllm.entrypoints.burst.prompt_file import BadRows

# Engine flags that also mean something to a server's client.
CLIENT_FLAGS = ("--model", "--seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "task",
        help="gsm8k, speed-bench, or a file of requests: JSON, CSV, Parquet or .txt",
    )
    add("--data", type=Path, help="a local copy of gsm8k's or speed-bench's file")
    add("--shots", type=whole, default=5, help="gsm8k's worked examples (default: 5)")
    add("--shot-data", type=Path, help="a local copy of gsm8k's training split")
    add("--limit", type=positive, help="use this many prompts, evenly spaced")
    add("--skip-bad-rows", action="store_true", help="count them, and go on")
    add("--url", help="a running server, in place of --model and the engine's flags")
    add("--compare", action="store_true", help="run plain decoding, stock and ours")
    add("--k", type=positives, help="num_speculative_tokens to try, such as 3,5,7")
    add(
        "--concurrency",
        type=positives,
        default=[16],
        help="requests at a time, such as 1,8,64 (default: 16)",
    )
    add(
        "--repeats",
        type=positive,
        default=3,
        help="timed passes, whose range is a speed's spread (default: 3)",
    )
    add(
        "--warm-ups",
        type=whole,
        default=4,
        help="the most untimed passes before them (default: 4)",
    )
    add("--out", type=Path, help="the results' folder (default: eval-DATE-TIME)")
    add("--json", action="store_true", help="print results.json, and no table")
    add("--show", action="store_true", help="print the results in the folder TASK")
    add_sampling_arguments(parser)


def run(args: argparse.Namespace, out: TextIO) -> None:
    if args.show:
        saved = load_results(Path(args.task))
        print(json.dumps(saved) if args.json else summary(saved), file=out)
        return
    if args.url:
        _refuse_engine_flags(args)
    bad_rows = BadRows(args.skip_bad_rows)
    task = load_task(
        args.task, args.data, args.shots, args.shot_data, args.limit, bad_rows
    )
    # These take seconds to import, which --help should not wait for.
    from vllm.entrypoints.burst.evaluate.measure import Schedule, keep_servable, measure
    from vllm.entrypoints.burst.evaluate.offline import engine_arguments, plan_engines
    from vllm.entrypoints.burst.evaluate.plot import draw
    from vllm.entrypoints.burst.evaluate.server import Server

    sampling = Sampling.of_arguments(args)
    schedule = Schedule(args.concurrency, args.warm_ups, args.repeats)
    folder = args.out or Path(time.strftime("eval-%Y%m%d-%H%M%S"))
    results = Results(folder, task, sampling)
    backends = (
        [Server(args.url, args.model)]
        if args.url
        else plan_engines(engine_arguments(args), args.k, args.compare)
    )
    keep_servable(backends[0], results, bad_rows)
    results.environment = backends[0].environment
    results.default_sampling = backends[0].default_sampling
    if (count := len(results.task.prompts)) < (most := max(args.concurrency)):
        print(
            f"{count} prompts cannot keep {most} requests open, so that "
            "concurrency will not be reached.",
            file=sys.stderr,
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for backend in backends:
            measure(backend, schedule, results)
        results.complete = True
    finally:
        if results.runs:
            saved = results.save()
            draw(saved, folder / "plot.png")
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
