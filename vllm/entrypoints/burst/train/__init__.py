"""Tune a draft on your own traffic, or train a new one for your model."""

import argparse
import json
import math
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from vllm.entrypoints.burst.option_types import positive

METHODS = "dflash", "dflash2", "dspark", "eagle3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", help="a folder, or a name on the Hugging Face hub")
    add("--out", type=Path, required=True, help="the folder for the trained draft")
    add(
        "--data",
        type=Path,
        help="requests, in a file that eval reads (default: the target writes them)",
    )
    add("--skip-bad-rows", action="store_true", help="count them, and go on")
    add("--draft", help="the draft to tune (default: a new draft)")
    add("--method", choices=METHODS, help="(default: the draft's, or dflash)")
    add(
        "--minutes",
        type=_above_zero,
        default=10.0,
        help="the most time for writing replies and training (default: 10)",
    )
    add("--max-tokens", type=positive, default=512, help="of a reply (default: 512)")
    add(
        "--temperature",
        type=_not_negative,
        help="for requests that set none (default: the model's)",
    )
    add(
        "--held-out",
        type=positive,
        help="prompts to measure on (default: an eighth of them, and at most 200)",
    )
    add(
        "--learning-rate",
        type=_above_zero,
        help="the peak rate (default: worked out from the draft)",
    )
    add(
        "--draft-gpus",
        type=positive,
        help="how many of the target's GPUs train the draft (default: all)",
    )
    add("--json", action="store_true", help="print training.json, and no summary")


def run(args: argparse.Namespace, out: TextIO) -> None:
    if find_spec("speculators") is None:
        raise ValueError(
            "train needs the speculators package. Install vllm-burst with its `train` "
            "extra, or run: pip install speculators==0.9.0"
        )
    # These take seconds to import, which --help should not wait for.
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.burst.train.job import Job
    from vllm.entrypoints.burst.train.pipeline import make_draft
    from vllm.entrypoints.burst.train.report import summary

    args.model = args.target
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    record = make_draft(Job.from_cli_args(args), EngineArgs.from_cli_args(args))
    print(json.dumps(record) if args.json else summary(record, args.out), file=out)


def _not_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return value


def _above_zero(text: str) -> float:
    if (value := _not_negative(text)) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0")
    return value
