"""Keeps an engine under one case's load, and times it."""

import time
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch

from benchmarks.engine_process import runner_of
from benchmarks.filler import padded
from benchmarks.serving_sides import SAMPLING
from vllm import SamplingParams

MAX_TOKENS, MAX_LONG_TOKENS = 192, 1024
# No step takes this many seconds, unless a kernel compiles during it.
STALL, MAX_STALLS = 1.5, 5


class Run(NamedTuple):
    tokens_a_second: float
    first_token_ms: float
    acceptance_length: float
    replies: dict[int, list[int]]


def drop_requests(engine, indices):
    engine.abort_request([str(index) for index in indices])
    while engine.has_unfinished_requests():
        engine.step()
    torch.accelerator.synchronize()


def serve(llm, prompts, case, stop, stall=float("inf")):
    """Keep requests open until enough have finished, and drop the rest.

    A step of more than `stall` seconds ends the run, which then has no result.
    """
    if case.prompts == "long":
        return serve_long(llm, prompts, case, stop, stall)
    if forget := getattr(runner_of(llm).speculator, "reset_state", None):
        forget()  # `suffix` would draft an earlier run's replies to the same prompts.
    engine, waiting, steps = llm.llm_engine, enumerate(prompts), 0
    opened, waits, texts, finished = {}, {}, {}, {}
    began, has_stalled = time.perf_counter(), False
    while len(finished) < case.num_requests and not has_stalled:
        for index, prompt in islice(waiting, case.concurrency - len(opened)):
            params = SamplingParams(
                max_tokens=MAX_TOKENS,
                seed=index,
                detokenize=False,
                stop_token_ids=[stop],
                **SAMPLING[case.sampling],
            )
            opened[index] = time.perf_counter()
            engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
        assert opened, "There are too few prompts."
        launched = time.perf_counter()
        outputs = engine.step()
        has_stalled = time.perf_counter() - launched > stall
        for output in outputs:
            index, steps = int(output.request_id), steps + 1
            waits.setdefault(index, time.perf_counter() - opened[index])
            texts[index] = output.outputs[0].token_ids
            if output.finished:
                finished[index] = list(texts[index])
                del opened[index]
    seconds = time.perf_counter() - began
    drop_requests(engine, opened)
    if has_stalled:
        return None
    tokens = sum(map(len, texts.values()))
    # The first requests all arrive at once, and wait for each other.
    later = [wait for index, wait in waits.items() if index >= case.concurrency]
    return Run(
        tokens / seconds,
        1e3 * median(later or waits.values()),
        (tokens - len(texts)) / (steps - len(texts)),
        finished,
    )


@dataclass
class LongReply:
    """What a request wrote up to its end, and what that took once all were decoding."""

    first_token_seconds: float
    tokens: list[int] = field(default_factory=list)
    num_timed: int = 0
    steps: int = 0
    seconds: float = 0
    has_ended: bool = False


def decode_together(llm, prompts, case, stop, stall):
    """A request goes on after its reply's end, untimed, to keep up the load."""
    engine, replies = llm.llm_engine, {}
    vocab_size = engine.model_config.get_vocab_size()
    params = SamplingParams(
        max_tokens=MAX_LONG_TOKENS,
        ignore_eos=True,
        detokenize=False,
        **SAMPLING[case.sampling],
    )
    for index, prompt in prompts.items():
        tokens = padded(prompt, case.prompt_tokens, vocab_size)
        engine.add_request(str(index), {"prompt_token_ids": tokens}, params)
    began, has_stalled = time.perf_counter(), False
    latest = began
    while not has_stalled and sum(r.has_ended for r in replies.values()) < len(prompts):
        is_timed = len(replies) == len(prompts)
        outputs, before, latest = engine.step(), latest, time.perf_counter()
        has_stalled = is_timed and latest - before > stall
        for output in outputs:
            index = int(output.request_id)
            reply = replies.setdefault(index, LongReply(latest - began))
            if reply.has_ended:
                continue
            text = list(output.outputs[0].token_ids[:MAX_TOKENS])
            text = text[: text.index(stop) + 1] if stop in text else text
            if is_timed:
                reply.num_timed += len(text) - len(reply.tokens)
                reply.steps += 1
                reply.seconds += latest - before
            reply.tokens = text
            reply.has_ended = stop in text or len(text) == MAX_TOKENS
    drop_requests(engine, prompts)
    return None if has_stalled else replies


def serve_long(llm, prompts, case, stop, stall):
    """Time only the decoding, since the prefill is the same work on every side."""
    limits, replies = llm.llm_engine.vllm_config.scheduler_config, {}
    # With equal shares of each step, the prefills end together.
    share = limits.max_num_batched_tokens // (case.concurrency + 1)
    for first in range(0, case.num_requests, case.concurrency):
        batch = dict(islice(enumerate(prompts), first, first + case.concurrency))
        with patch.object(limits, "long_prefill_token_threshold", share):
            if not (written := decode_together(llm, batch, case, stop, stall)):
                return None
        replies |= written
    each = replies.values()
    tokens = sum(reply.num_timed for reply in each)
    return Run(
        case.concurrency * tokens / sum(reply.seconds for reply in each),
        1e3 * median(reply.first_token_seconds for reply in each),
        tokens / sum(reply.steps for reply in each),
        {index: reply.tokens for index, reply in replies.items()},
    )


def serve_without_stalls(llm, prompts, case, stop):
    for _ in range(MAX_STALLS):
        if run := serve(llm, prompts, case, stop, STALL):
            return run
        print(f"A step stalled, so this run starts again: {case}")
    raise RuntimeError("The engine keeps stalling. Is the GPU shared?")


def warm_up(llm, prompts, cases, stop):
    """A kernel that compiled during a row would halve it."""
    for case in cases:
        serve(llm, prompts[case.prompts], case, stop)
