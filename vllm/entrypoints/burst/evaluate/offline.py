"""Answers prompts in engines of our own, one after another."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from vllm.config.burst.options import SWITCH, is_enabled
from vllm.config.burst.plan import why_stock
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest, Json, naming
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.entrypoints.burst.evaluate.environment import describe_host
from vllm.entrypoints.burst.evaluate.measure import Backend, Load, OnReply
from vllm.entrypoints.burst.evaluate.results import OURS, PLAIN, STOCK, Reply, Setup
from vllm.model_executor.drafters.shipped import (
    SHIPPED_DRAFTS,
    SHIPPED_TARGET,
    fetch_target,
    shipped_config,
)
from vllm.outputs import RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils.system_utils import set_env_var


def engine_arguments(args: Namespace) -> EngineArgs:
    """Read the engine flags. With no --model, the shipped pair is the default."""
    if args.model is not None:
        return EngineArgs.from_cli_args(args)
    print(f"With no --model, this measures {SHIPPED_TARGET}.", file=sys.stderr)
    fetch_target()
    args.model = SHIPPED_TARGET
    arguments = EngineArgs.from_cli_args(args)
    spec = engines.speculation_of(arguments)
    method = spec.get("method", "dflash")
    if "model" in spec or method not in SHIPPED_DRAFTS:
        return arguments
    shipped = shipped_config(method)
    spec = shipped | spec | {"method": shipped["method"]}
    # --spec-method may name a shipped draft, such as dflash2, that is not a method.
    return replace(arguments, speculative_config=spec, spec_method=None)


def plan_engines(
    arguments: EngineArgs, depths: Sequence[int] | None, compare: bool
) -> list[Backend]:
    """Every config is checked here, so that a long sweep does not fail at its end."""
    spec = engines.speculation_of(arguments)
    if not spec and (compare or depths):
        raise ValueError("--compare and --k need a --speculative-config.")
    specs = [spec | {"num_speculative_tokens": k} for k in depths or ()] or [spec]
    planned = [Engine(arguments, None, True)] if compare or depths or not spec else []
    for each in filter(None, specs):
        for switch in (False, True) if compare else (is_enabled(),):
            planned.append(engine := Engine(arguments, each, switch))
            if compare and switch and engine.why_stock:
                raise ValueError(f"Stock would run on both sides: {engine.why_stock}.")
    # A K above the draft's trained block is lowered, and may then repeat another.
    return [*{engine.setup.label: engine for engine in planned}.values()]


class Engine:
    def __init__(self, arguments: EngineArgs, spec: dict[str, Any] | None, on: bool):
        self.arguments, self.served_media = arguments, False
        self.switch, self.why_stock, name = str(int(on)), None, PLAIN
        with set_env_var(SWITCH, self.switch):
            config = engines.with_speculation(arguments, spec).create_engine_config()
            if spec:
                self.why_stock = why_stock(config.speculative_config)
                name = STOCK if self.why_stock else OURS
                spec = spec | {"num_speculative_tokens": engines.draft_depth(config)}
        self.setup, self.config = Setup(name, arguments.model, spec), config
        self.default_sampling = config.model_config.get_diff_sampling_param()

    @cached_property
    def environment(self) -> Json:
        return describe_host(self.arguments, self.config)

    @contextmanager
    def checker(self) -> Iterator[Callable[[ChatRequest], None]]:
        config, renderer = self.config, renderer_from_config(self.config)

        def check(request: ChatRequest) -> None:
            engines.render(renderer, request, request.sampling["max_tokens"])
            params = request.sampling_params(self.default_sampling)
            with naming(request.place):
                params.verify(
                    config.model_config,
                    config.speculative_config,
                    config.structured_outputs_config,
                    renderer.tokenizer,
                )

        try:
            yield check
        finally:
            renderer.shutdown()

    @contextmanager
    def ready(self) -> Iterator[None]:
        print(f"Starting {self.setup.label}...", file=sys.stderr)
        fresh = engines.with_speculation(self.arguments, self.setup.speculative_config)
        fresh.disable_log_stats = False
        with set_env_var(SWITCH, self.switch), engines.running(fresh) as self.llm:
            yield

    def _prepare(self, load: Load) -> list[tuple[Any, SamplingParams]]:
        """Tokenize before the clock starts, since a server's engine does not."""
        if self.served_media:  # Or a later pass would skip the encoder.
            self.llm.reset_mm_cache()
            self.llm.reset_encoder_cache()
        prepared = []
        for request in load.requests:
            params = request.sampling_params(self.default_sampling)
            # The first output must come with the first token, to be timed.
            params.output_kind = RequestOutputKind.CUMULATIVE
            prompt = engines.render(self.llm.renderer, request, params.max_tokens or 0)
            self.served_media |= prompt["type"] != "token"
            prepared.append(({**prompt, "cache_salt": load.cache_salt}, params))
        return prepared

    def answer(self, load: Load, on_reply: OnReply) -> None:
        engine, waiting = self.llm.llm_engine, enumerate(self._prepare(load))
        began: dict[int, float] = {}
        first: dict[int, float] = {}
        while True:
            for index, inputs in islice(waiting, load.concurrency - len(began)):
                began[index] = time.perf_counter()
                with naming(load.requests[index].place):
                    engine.add_request(str(index), *inputs)
            if not began:
                return
            for output in engine.step():
                assert isinstance(output, RequestOutput)
                index = int(output.request_id)
                seconds = time.perf_counter() - began[index]
                first.setdefault(index, seconds)
                if output.finished:
                    del began[index]
                    on_reply(index, _reply(output, first[index], seconds))

    def acceptance_so_far(self) -> Acceptance:
        return read_acceptance(self.llm)


def _reply(output: RequestOutput, seconds_to_first: float, seconds: float) -> Reply:
    [reply] = output.outputs
    metrics = reply.spec_decode_metrics
    acceptance = Acceptance(tuple(metrics.histogram)) if metrics else None
    return Reply(
        reply.text,
        len(reply.token_ids),
        seconds_to_first,
        seconds,
        acceptance,
        reply.finish_reason == "length",
    )
