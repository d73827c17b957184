"""Answer a few prompts with and without a shipped draft, and compare."""

import argparse
import json
import sys
from typing import TextIO

from vllm.entrypoints.burst.option_types import positive
from vllm.entrypoints.burst.threads import restart_with_short_spin
from vllm.model_executor.drafters.shipped import (
    SHIPPED_DRAFTS,
    SHIPPED_TARGET,
    shipped_config,
)

PROMPTS = (
    "A baker makes 12 trays of 8 muffins and sells 70 of them. How many are left?",
    "Write a Python function that checks whether a number is prime.",
    "Explain in a few sentences why the sky is blue.",
)


def prompt_text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the prompt is empty")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", action="append", type=prompt_text, help="may be given several times"
    )
    parser.add_argument(
        "--method", type=str.lower, choices=list(SHIPPED_DRAFTS), default="dflash"
    )
    parser.add_argument(
        "--max-tokens", type=positive, default=96, help="of each reply (default: 96)"
    )
    parser.add_argument(
        "--target", default=SHIPPED_TARGET, help=f"a folder that holds {SHIPPED_TARGET}"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def mark(piece: str, drafted: bool, in_colour: bool) -> str:
    piece = "".join(c for c in piece if c.isprintable() or c in "\n\t")
    if not drafted or not piece:
        return piece
    return f"\033[32m{piece}\033[0m" if in_colour else f"[{piece}]"


def run(args: argparse.Namespace, out: TextIO) -> None:
    restart_with_short_spin(out)
    print("Loading vLLM and the model...", file=sys.stderr)
    # The engine takes seconds to import, which --help should not wait for.
    from vllm.entrypoints.burst.timed_run import Job

    prompts, spec = args.prompt or PROMPTS, shipped_config(args.method)
    job = Job(args.target, prompts, args.max_tokens)
    fast, plain = job.run(spec), job.run(None)
    speedup = fast.tokens_per_second / plain.tokens_per_second
    identical = fast.tokens == plain.tokens
    if args.json:
        result = {
            "target": args.target,
            "draft": spec["model"],
            "acceptance_length": round(fast.tokens_a_step, 3),
            "speedup": round(speedup, 3),
            "identical": identical,
        }
        print(json.dumps(result), file=out)
        return

    in_colour = out.isatty()
    print(f"\nText {mark('like this', True, in_colour)} came from the draft.", file=out)
    for prompt, steps in zip(prompts, fast.replies, strict=True):
        reply = "".join(mark(*piece, in_colour) for piece in job.pieces(steps))
        print(f"\n> {mark(prompt, False, in_colour)}\n{reply}", file=out)
    print(
        f"\nTokens a step:  {fast.tokens_a_step:.2f}"
        f"\nSpeed-up:       {speedup:.2f}x ({fast.tokens_per_second:.1f} tokens/s, "
        f"against {plain.tokens_per_second:.1f} for plain decoding)"
        f"\nIdentical text: {'yes' if identical else 'no'}"
        f"\nServed by:      {fast.served_by}",
        file=out,
    )
