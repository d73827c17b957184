"""Parses the command line, and keeps standard output for the result."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import TextIO

from vllm.entrypoints.burst import demo
from vllm.plugins.burst import BASE_VERSION, base_matches


@contextmanager
def result_stream() -> Iterator[TextIO]:
    """Standard output. What vLLM and native libraries print goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(
        os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace"
    ) as out:
        os.dup2(2, 1)
        yield out


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="vllm-burst", description="Faster speculative decoding for vLLM."
    )
    parser.add_argument("--version", action="version", version=version("vllm-burst"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("demo", help=demo.__doc__, description=demo.__doc__)
    command.add_argument("--verbose", action="store_true", help="show vLLM's log")
    demo.add_arguments(command)
    command.set_defaults(run=demo.run)

    args = parser.parse_args()
    if not base_matches():
        parser.exit(
            1, f"vllm-burst: needs vLLM {BASE_VERSION}, not {version('vllm')}\n"
        )
    if not args.verbose:
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
    with result_stream() as out:
        try:
            args.run(args, out)
        except (ValueError, OSError) as error:
            if args.verbose:
                raise
            parser.exit(1, f"vllm-burst: {error}\n")
