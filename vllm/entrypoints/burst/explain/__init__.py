"""Say what an engine would get, and why not more, without starting it."""

import argparse
import json
from typing import TextIO

from vllm.entrypoints.burst.explain.cards import CARDS
from vllm.entrypoints.burst.option_types import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument(
        "--card",
        help=f"one of {', '.join(CARDS)} (default: this machine's, or else an H100)",
    )
    parser.add_argument(
        "--concurrency",
        type=positive,
        default=1,
        help="requests at a time, to choose the nearest measurement (default: 1)",
    )
    parser.add_argument("--json", action="store_true", help="print only the result")


def run(args: argparse.Namespace, out: TextIO) -> int:
    # The engine takes seconds to import, which --help should not wait for.
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.burst.explain.explanation import explain

    args.model = args.target
    explanation = explain(EngineArgs.from_cli_args(args), args.card, args.concurrency)
    print(json.dumps(explanation.to_json()) if args.json else explanation, file=out)
    return int(explanation.why_stock is not None)
