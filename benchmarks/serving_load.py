"""Keeps an engine under one case's load, and times it."""

import time
from itertools import islice
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.engine_process import runner_of
from benchmarks.serving_sides import SAMPLING
from vllm import SamplingParams

MAX_TOKENS = 192
# No step takes this many seconds, unless a kernel compiles during it.
STALL, MAX_STALLS = 1.5, 5


class Run(NamedTuple):
    tokens_a_second: float
    first_token_ms: float
    acceptance_length: float
    replies: dict[int, list[int]]


def serve(llm, prompts, case, stop, stall=float("inf")):
    """Keep requests open until enough have finished, and drop the rest.

    A step of more than `stall` seconds ends the run, which then has no result.
    """
    if forget := getattr(runner_of(llm).speculator, "reset_state", None):
        forget()  # `suffix` would draft an earlier run's replies to the same prompts.
    engine, waiting, steps = llm.llm_engine, enumerate(prompts), 0
    opened, waits, texts, finished = {}, {}, {}, {}
    # After a long prompt the small model ends its reply at random.
    ending = (
        {"ignore_eos": True} if case.prompts == "long" else {"stop_token_ids": [stop]}
    )
    began, has_stalled = time.perf_counter(), False
    while len(finished) < case.num_requests and not has_stalled:
        for index, prompt in islice(waiting, case.concurrency - len(opened)):
            params = SamplingParams(
                max_tokens=MAX_TOKENS,
                seed=index,
                detokenize=False,
                **ending,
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
    engine.abort_request([str(index) for index in opened])
    while engine.has_unfinished_requests():
        engine.step()
    torch.accelerator.synchronize()
    if has_stalled:
        return None
    if case.prompts == "long":  # The prefill is the same work on every side.
        seconds -= sum(waits.values())
    tokens = sum(map(len, texts.values()))
    # The first requests all arrive at once, and wait for each other.
    later = [wait for index, wait in waits.items() if index >= case.concurrency]
    return Run(
        tokens / seconds,
        1e3 * median(later or waits.values()),
        (tokens - len(texts)) / (steps - len(texts)),
        finished,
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
