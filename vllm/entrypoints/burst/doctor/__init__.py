"""Check that a draft works with its target, and if it does not, say why."""

import argparse
import json
from pathlib import Path
from typing import TextIO

from vllm.entrypoints.burst.option_types import positive
from vllm.entrypoints.burst.prompt_file import read_requests

BUILT_IN, YOURS = "built-in prompts", "your prompts"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument(
        "draft",
        help="the same, or such as burst:dflash. For MTP, name the target again",
    )
    parser.add_argument(
        "--data", type=Path, help="your requests, in any file that eval reads"
    )
    parser.add_argument(
        "--limit", type=positive, default=8, help="prompts of each set (default: 8)"
    )
    parser.add_argument(
        "--max-tokens", type=positive, default=96, help="of each reply (default: 96)"
    )
    parser.add_argument(
        "--reference-device",
        help="where the reference runs, such as cpu (default: a GPU, if there is one)",
    )
    parser.add_argument(
        "--no-reference",
        action="store_true",
        help="only measure the engine, for a target too large for one device",
    )
    parser.add_argument("--json", action="store_true", help="print only the result")


def run(args: argparse.Namespace, out: TextIO) -> int:
    files = {BUILT_IN: Path(__file__).with_name("prompts.txt"), YOURS: args.data}
    prompts = {
        name: read_requests(file, args.limit) for name, file in files.items() if file
    }
    # The engine takes seconds to import, which --help should not wait for.
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.burst.doctor.examination import examine
    from vllm.model_executor.drafters.shipped import find_draft

    args.model = args.target
    diagnosis = examine(
        EngineArgs.from_cli_args(args),
        find_draft(args.draft),
        prompts,
        args.max_tokens,
        args.reference_device,
        not args.no_reference,
    )
    print(json.dumps(diagnosis.to_json()) if args.json else diagnosis, file=out)
    return int(diagnosis.verdict != "healthy")
