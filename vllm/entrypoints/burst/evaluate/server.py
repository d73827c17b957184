"""Answers prompts on a running server.

vLLM's benchmark client drops a reply's acceptance and a refusal's reason, so the
requests go through OpenAI's.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import aiohttp
import openai

from vllm.benchmarks.serve import fetch_spec_decode_metrics
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest, Json
from vllm.entrypoints.burst.evaluate.measure import Load, OnReply
from vllm.entrypoints.burst.evaluate.results import SERVER, Reply, Setup


class Server:
    def __init__(self, url: str, model: str | None):
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"--url {url!r} must start with http:// or https://.")
        self.root = url.rstrip("/").removesuffix("/v1")
        self.options: dict[str, Any] = dict(
            base_url=f"{self.root}/v1",
            api_key=os.environ.get("OPENAI_API_KEY") or "none",
            max_retries=0,  # A second try would hide a failure, and spoil the timing.
        )
        try:
            with openai.OpenAI(**self.options, timeout=30) as client:
                served = [each.id for each in client.models.list()]
        except openai.APIError as error:
            raise ValueError(f"Cannot list the models at {url}: {error}") from error
        if model is not None and model not in served:
            raise ValueError(f"{url} serves {', '.join(served)}, and not {model!r}.")
        self.setup = Setup(SERVER, model or served[0])
        self.default_sampling: Json = {}  # The server applies its own.

    @property
    def environment(self) -> Json:
        """A server tells its version, and neither its device nor its flags."""
        with (
            suppress(openai.APIError, ValueError, KeyError, TypeError),
            openai.OpenAI(**self.options, timeout=30) as client,
        ):
            told: Any = client.get(f"{self.root}/version", cast_to=object)
            return {"versions": {"vllm": str(told["version"])}}
        return {}

    def checker(self) -> AbstractContextManager[Callable[[ChatRequest], object]]:
        return nullcontext(lambda request: request.sampling_params({}))

    def ready(self) -> AbstractContextManager[None]:
        return nullcontext()

    def answer(self, load: Load, on_reply: OnReply) -> None:
        async def user(client: openai.AsyncOpenAI, waiting: Iterator[int]) -> None:
            for index in waiting:
                try:
                    on_reply(index, await self._ask(client, load, index))
                except (openai.APIError, EOFError) as error:
                    place = load.requests[index].place
                    raise ValueError(f"{place} got no reply: {error}") from error

        async def users() -> None:
            waiting = iter(range(len(load.requests)))
            async with (
                openai.AsyncOpenAI(**self.options) as client,
                asyncio.TaskGroup() as group,
            ):
                for _ in range(load.concurrency):
                    group.create_task(user(client, waiting))

        try:
            asyncio.run(users())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _ask(self, client: Any, load: Load, index: int) -> Reply:
        request, began = load.requests[index], time.perf_counter()
        api = client.chat.completions if request.chat else client.completions
        # The client would check a long conversation against its types, while timed.
        prompt: Json = {"messages": request.messages} if request.chat else {}
        required: Json = {"messages": []} if request.chat else {"prompt": request.text}
        stream = await api.create(
            **required,
            model=self.setup.model,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=request.body | prompt | {"cache_salt": load.cache_salt},
        )
        pieces: list[str | None] = []
        times, last, cut_off = [], None, False
        async for last in stream:
            for choice in last.choices:
                times.append(time.perf_counter() - began)
                pieces += _pieces(choice.delta) if request.chat else [choice.text]
                cut_off |= choice.finish_reason == "length"
        if not times or last is None or last.usage is None:
            raise EOFError("the server ended its stream early.")
        metrics = (getattr(last, "metrics", None) or {}).get("speculative_decoding")
        acceptance = metrics and Acceptance(tuple(metrics["acceptance_histogram"]))
        tokens = last.usage.completion_tokens
        text = "".join(filter(None, pieces))
        return Reply(text, tokens, times[0], times[-1], acceptance, cut_off)

    def acceptance_so_far(self) -> Acceptance:
        async def fetch() -> Any:
            async with aiohttp.ClientSession(trust_env=True) as session:
                return await fetch_spec_decode_metrics(self.root, session)

        if (counts := asyncio.run(fetch())) is None:
            return Acceptance()
        by_position = [count for _, count in sorted(counts.accepted_per_pos.items())]
        return Acceptance.of_counters(counts.num_drafts, by_position)


def _pieces(delta: Any) -> list[str | None]:
    """A server's parsers split a reply into reasoning, content and tool calls."""
    pieces = [getattr(delta, "reasoning", None), delta.content]
    for call in delta.tool_calls or ():
        pieces += [call.function.name, call.function.arguments] if call.function else []
    return pieces
