"""Decodes prompts greedily, one at a time, noting what each engine step gave."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

from tokenizers.decoders import DecodeStream
from tqdm import tqdm
from transformers import AutoTokenizer

from vllm import LLM, SamplingParams
from vllm.config.burst.options import is_enabled
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET, fetch_target
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.worker.gpu.spec_decode.burst.drafting.speculator import BurstSpeculator

CONTEXT = 8192
WARM_UP_TOKENS = 12


Step = list[int]  # the tokens that one engine step gave


@dataclass(frozen=True)
class Run:
    replies: list[list[Step]]
    seconds: float
    tokens_a_step: float
    served_by: str

    @property
    def tokens(self) -> list[list[int]]:
        return [[*chain(*reply)] for reply in self.replies]

    @property
    def tokens_per_second(self) -> float:
        return sum(map(len, self.tokens)) / self.seconds


class Job:
    def __init__(self, target: str, prompts: Sequence[str], max_tokens: int):
        self.target, self.max_tokens = target, max_tokens
        try:
            if target == SHIPPED_TARGET:
                fetch_target()
            tokenizer = cast(Any, AutoTokenizer.from_pretrained(target))
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot load --target {target!r}: {error}") from error
        self.decoder = tokenizer.backend_tokenizer
        self.prompts: list[list[int]] = [
            tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True
            )["input_ids"]
            for prompt in prompts
        ]
        if (longest := max(map(len, self.prompts))) + max_tokens > CONTEXT:
            raise ValueError(
                f"A prompt of {longest} tokens and a reply of {max_tokens} do not fit "
                f"the model's context of {CONTEXT}."
            )

    def run(self, spec: dict[str, Any] | None) -> Run:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        arguments = EngineArgs(
            self.target,
            speculative_config=spec,
            # In 16 bits, near-ties between tokens flip with the size of the batch.
            dtype="float32",
            max_model_len=CONTEXT,
            max_num_seqs=1,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=1 << 29,
            disable_log_stats=False,
            use_tqdm_on_load=False,
        )
        title = "with the draft" if spec else "without the draft"
        print(f"Starting an engine {title}...", file=sys.stderr)
        with engines.running(arguments) as llm:
            served_by = self._check_live(llm) if spec else "plain decoding"
            list(self._steps(llm, self.prompts[0][:WARM_UP_TOKENS], WARM_UP_TOKENS))
            before, began = read_acceptance(llm), time.perf_counter()
            replies = self._replies(llm, f"Decoding {title}")
            seconds = time.perf_counter() - began
            acceptance = read_acceptance(llm) - before
        return Run(replies, seconds, acceptance.tokens_a_step, served_by)

    def pieces(self, steps: Sequence[Step]) -> Iterator[tuple[str, bool]]:
        """A reply's text, piece by piece, and whether the draft wrote it."""
        stream = DecodeStream(skip_special_tokens=True)
        for step in steps:
            texts = [stream.step(self.decoder, token) or "" for token in step]
            # The last is the target's own, unless the reply ended before it.
            yield "".join(texts[:-1]), True
            yield "".join(texts[-1:]), False

    @staticmethod
    def _check_live(llm: LLM) -> str:
        [speculator] = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
        if isinstance(speculator, BurstSpeculator):
            return f"vllm-burst on {speculator.device.type}"
        if is_enabled():
            raise ValueError("vLLM did not load the plugin. Is VLLM_PLUGINS set?")
        return "stock vLLM"

    def _replies(self, llm: LLM, title: str) -> list[list[Step]]:
        replies: list[list[Step]] = []
        total = len(self.prompts) * self.max_tokens
        with tqdm(desc=title, total=total, unit="token", mininterval=1) as bar:
            for prompt in self.prompts:
                reply: list[Step] = []
                for step in self._steps(llm, prompt, self.max_tokens):
                    reply.append(step)
                    bar.update(len(step))
                replies.append(reply)
                bar.total -= self.max_tokens - sum(map(len, reply))
        return replies

    @staticmethod
    def _steps(llm: LLM, prompt: list[int], max_tokens: int) -> Iterator[Step]:
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA
        )
        engine = llm.llm_engine
        engine.add_request("demo", {"prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            for output in engine.step():
                assert isinstance(output, RequestOutput)
                yield list(output.outputs[0].token_ids)
