"""Has an engine answer requests, with the sampling that they would get in service."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm import LLM, SamplingParams
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.chat_request import ChatRequest, naming
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.waves import concurrency_of, run_in_waves
from vllm.inputs import tokens_input
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind


class Answer(NamedTuple):
    number: int
    prompt: list[int]
    params: SamplingParams
    output: CompletionOutput


class Answerer:
    """A request that the engine cannot serve, such as a long one, is left out."""

    def __init__(self, llm: LLM, job: Job):
        self.llm, self.job = llm, job
        self.defaults = {**llm.model_config.get_diff_sampling_param()}
        if job.temperature is not None:
            self.defaults["temperature"] = job.temperature
        self.concurrency = concurrency_of(llm)
        self.left_out: set[str] = set()

    def is_sampled(self, request: ChatRequest) -> bool:
        return (self.defaults | request.sampling).get("temperature", 1) > 0

    def answer(self, requests: Iterable[tuple[int, ChatRequest]]) -> Iterator[Answer]:
        """Take a request only when there is room for it. Its number is its seed."""
        running: dict[str, SamplingParams] = {}
        for output in run_in_waves(self.llm, self._start_each(requests, running)):
            name, prompt = output.request_id, output.prompt_token_ids or []
            yield Answer(int(name), prompt, running.pop(name), *output.outputs)

    def _start_each(
        self,
        requests: Iterable[tuple[int, ChatRequest]],
        running: dict[str, SamplingParams],
    ) -> Iterator[None]:
        for number, request in requests:
            try:
                running[str(number)] = self._start(number, request)
            except ValueError as error:
                if not self.left_out:
                    print(f"\nLeaving out requests such as {error}", file=sys.stderr)
                self.left_out.add(request.place)
            else:
                yield

    def _start(self, number: int, request: ChatRequest) -> SamplingParams:
        limit = min(
            request.sampling.get("max_tokens") or sys.maxsize, self.job.max_tokens
        )
        # The engine shortens a reply that would pass the end of the context.
        prompt = engines.encode(self.llm, request, min(limit, 16))
        seed = self.llm.model_config.seed << 32 | number
        least = min(request.sampling.get("min_tokens", 0), limit)
        params = request.sampling_params(
            self.defaults, max_tokens=limit, min_tokens=least, seed=seed, n=1
        )
        params.detokenize = bool(params.stop)
        params.output_kind = RequestOutputKind.FINAL_ONLY
        with naming(request.place):
            self.llm.llm_engine.add_request(str(number), tokens_input(prompt), params)
        return params
