"""Samples a file of requests, and holds some of them out of training."""

import hashlib
import heapq
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from vllm.entrypoints.burst.chat_request import ChatRequest

# A larger file is sampled evenly down to these limits.
MAX_PROMPTS, MAX_PROMPT_BYTES = 200_000, 256 << 20
MIN_TRAINING_PROMPTS, MIN_HELD_OUT, MAX_HELD_OUT = 16, 4, 200


@dataclass(frozen=True)
class Prompts:
    """No conversation is in two of the three sets, or twice in one."""

    # The engine measures the finished draft on these.
    held_out: list[ChatRequest]
    # These draw the learning curve, and choose the best weights along it.
    validation: list[ChatRequest]
    training: list[ChatRequest]
    digest: str

    @classmethod
    def split(cls, requests: Iterable[ChatRequest], num_held_out: int | None) -> Self:
        sample, digest = _sample(requests)
        first = num_held_out or min(max(len(sample) // 8, MIN_HELD_OUT), MAX_HELD_OUT)
        second = first + num_validation(first)
        if len(sample) < second + MIN_TRAINING_PROMPTS:
            raise ValueError(
                f"There are {len(sample)} different prompts, and training needs at "
                f"least {second + MIN_TRAINING_PROMPTS}, since {second} are held out. "
                "A few thousand work much better."
            )
        return cls(sample[:first], sample[first:second], sample[second:], digest)


def num_validation(num_held_out: int) -> int:
    return min(num_held_out, 64)


def key_of(request: ChatRequest) -> tuple[int, int]:
    """Give a hash of the conversation, and its size in bytes."""
    text = json.dumps([request.messages, request.tools], sort_keys=True).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8]), len(text)


def _sample(requests: Iterable[ChatRequest]) -> tuple[list[ChatRequest], str]:
    """Keep the requests with the smallest hashes, in that order, in a single pass.

    That shuffles a sorted file, drops repeats, and gives the same sample in each run.
    """
    kept: dict[int, ChatRequest] = {}
    largest_first: list[tuple[int, int]] = []
    num_bytes, cutoff = 0, 1 << 64
    for request in requests:
        key, size = key_of(request)
        if key in kept or key >= cutoff:
            continue
        kept[key], num_bytes = request, num_bytes + size
        heapq.heappush(largest_first, (-key, size))
        while len(kept) > MAX_PROMPTS or num_bytes > MAX_PROMPT_BYTES:
            negated, size = heapq.heappop(largest_first)
            cutoff, num_bytes = -negated, num_bytes - size
            del kept[cutoff]
    keys, digest = sorted(kept), hashlib.sha256()
    for key in keys:
        digest.update(json.dumps([key, kept[key].body], sort_keys=True).encode())
    return [kept[key] for key in keys], digest.hexdigest()
