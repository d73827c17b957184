"""Settles each request's sampling: the flags, then its own, then the defaults."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from vllm.entrypoints.burst.chat_request import ChatRequest, Json
from vllm.entrypoints.burst.option_types import positive, whole

# What a request gets where neither a flag nor its row says.
DEFAULTS = {"max_tokens": 256, "temperature": 0.0}
# These are left to the model's generation_config.json, as a server leaves them.
LEFT_TO_MODEL = (
    *("top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling", "A flag, --seed among them, overrides what a request sets itself."
    ).add_argument
    add("--max-tokens", type=positive, help="of a reply (default: 256)")
    add("--temperature", type=float, help="(default: 0)")
    for name in LEFT_TO_MODEL:
        add(
            f"--{name.replace('_', '-')}",
            type=whole if name == "top_k" else float,
            metavar="NUMBER",
            help="(default: the model's)",
        )


@dataclass(frozen=True)
class Sampling:
    flags: Json = field(default_factory=dict)
    # No seed is sent unasked, since one takes vLLM off FlashInfer's faster sampler.
    seed: int | None = None

    @classmethod
    def of_arguments(cls, args: argparse.Namespace) -> Self:
        given = {name: getattr(args, name) for name in (*DEFAULTS, *LEFT_TO_MODEL)}
        flags = {name: value for name, value in given.items() if value is not None}
        ChatRequest.from_text("A sampling flag", "?").sampling_params({}, **flags)
        has_seed = any(flag.partition("=")[0] == "--seed" for flag in args.engine_flags)
        return cls(flags, args.seed if has_seed else None)

    def apply(self, request: ChatRequest, number: int = 0) -> ChatRequest:
        """Requests with different numbers get different seeds."""
        sampling = DEFAULTS | request.sampling | self.flags
        if self.seed is not None and sampling["temperature"]:
            sampling["seed"] = self.seed + number
        if sampling.get("min_tokens", 0) > sampling["max_tokens"]:
            sampling["min_tokens"] = sampling["max_tokens"]
        return replace(request, sampling=sampling)

    def is_greedy(self, request: ChatRequest) -> bool:
        return self.apply(request).sampling["temperature"] == 0

    def to_json(self, model_defaults: Mapping[str, Any]) -> Json:
        """What a request gets that sets nothing. A server's defaults are unknown."""
        left = {name: model_defaults.get(name) for name in LEFT_TO_MODEL}
        return DEFAULTS | left | self.flags | {"seed": self.seed}
