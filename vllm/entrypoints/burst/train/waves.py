"""Keeps an engine nearly full, while most of its steps only decode."""

from collections.abc import Iterator
from itertools import islice

from vllm import LLM
from vllm.outputs import RequestOutput

# New requests start together, as a wave, once this share of `max_num_seqs` is free.
WAVE_SHARE = 1 / 8


def concurrency_of(llm: LLM) -> int:
    return llm.llm_engine.vllm_config.scheduler_config.max_num_seqs


def run_in_waves(llm: LLM, started: Iterator[object]) -> Iterator[RequestOutput]:
    """Yield finished requests. Each item of `started` adds a request to the engine.

    A step with a prefill has no full CUDA graph. If each request were replaced as soon
    as it ended, nearly every step would have one.
    """
    concurrency, num_running = concurrency_of(llm), 0
    while True:
        if (room := concurrency - num_running) >= WAVE_SHARE * concurrency:
            num_running += len([*islice(started, room)])
        if num_running == 0:
            return
        for output in llm.llm_engine.step():
            assert isinstance(output, RequestOutput)
            if output.finished:
                num_running -= 1
                yield output
