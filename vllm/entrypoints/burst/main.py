"""Parses the command line, and keeps standard output for the result."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from types import ModuleType
from typing import TextIO

from vllm.entrypoints.burst import demo, doctor, evaluate, explain, train
from vllm.entrypoints.burst.chat_request import cause_of
from vllm.entrypoints.burst.threads import restart_with_short_spin
from vllm.exceptions import VLLMClientError
from vllm.plugins.burst import why_wrong_vllm

COMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "eval": evaluate,
    "explain": explain,
    "train": train,
}
FLAG = re.compile(r"^--[\w-]+")
ENGINE_FLAGS = "It also takes the engine's flags: see `vllm serve --help`."


@contextmanager
def result_stream() -> Iterator[TextIO]:
    """Standard output. What vLLM and native libraries print goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(
        os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace"
    ) as out:
        os.dup2(2, 1)
        yield out


def add_arguments(parser: argparse.ArgumentParser, command: ModuleType) -> None:
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log")
    command.add_arguments(parser)
    parser.set_defaults(command=command)


def parse_with_engine_flags(command: ModuleType) -> argparse.Namespace:
    """A second pass, so that --help need not import the engine or list its flags."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(
        prog=f"vllm-burst {sys.argv[1]}", usage="see %(prog)s --help"
    )
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None)
    add_arguments(parser, command)
    return parser.parse_args(sys.argv[2:])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="vllm-burst", description="Faster speculative decoding for vLLM."
    )
    parser.add_argument("--version", action="version", version=version("vllm-burst"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        options = commands.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=None if command is demo else ENGINE_FLAGS,
            allow_abbrev=command is demo,
        )
        add_arguments(options, command)

    # As in vLLM, a flag may have underscores for its dashes.
    words = [FLAG.sub(lambda flag: flag[0].replace("_", "-"), w) for w in sys.argv[1:]]
    args, unknown = parser.parse_known_args(words)
    if reason := why_wrong_vllm():
        parser.exit(1, f"vllm-burst: {reason}\n")
    if args.command in (demo, doctor):
        restart_with_short_spin()
    if not args.verbose:
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
    with result_stream() as out:
        try:
            if args.command is demo:
                args = parser.parse_args(words)
            else:
                args = parse_with_engine_flags(args.command)
                args.engine_flags = [word for word in unknown if word.startswith("-")]
            status = args.command.run(args, out)
        except (ValueError, OSError, VLLMClientError) as error:
            if args.verbose:
                raise
            parser.exit(1, f"vllm-burst: {cause_of(error)}\n")
        except KeyboardInterrupt:
            parser.exit(130, "vllm-burst: interrupted\n")
    sys.exit(status)
