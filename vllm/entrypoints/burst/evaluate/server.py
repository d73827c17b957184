"""Answers prompts on a running server.

vLLM's benchmark client drops a reply's acceptance and a refusal's reason, so the
requests go through OpenAI's.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import aiohttp
import openai

from vllm.benchmarks.serve import fetch_spec_decode_metrics
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.evaluate.measure import Load, OnReply
from vllm.entrypoints.burst.evaluate.results import SERVER, Reply, Setup
from vllm.entrypoints.burst.evaluate.tasks import Task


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

    def ready(self, task: Task, max_tokens: int) -> AbstractContextManager[None]:
        return nullcontext()

    def answer(self, load: Load, on_reply: OnReply) -> None:
        async def user(client: openai.AsyncOpenAI, waiting: Iterator[int]) -> None:
            for index in waiting:
                try:
                    on_reply(index, await self._ask(client, load, index))
                except (openai.APIError, EOFError) as error:
                    place = load.task.prompts[index].place
                    raise ValueError(f"{place} got no reply: {error}") from error

        async def users() -> None:
            waiting = iter(range(len(load.task.prompts)))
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
        task, began = load.task, time.perf_counter()
        prompt = task.prompts[index]
        api = client.chat.completions if task.chat else client.completions
        stream = await api.create(
            **{"messages": prompt.messages} if task.chat else {"prompt": prompt.text},
            model=self.setup.model,
            stop=task.stop,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=load.sampling.of_prompt(index) | {"cache_salt": load.cache_salt},
        )
        pieces, times, last = [], [], None
        async for last in stream:
            for choice in last.choices:
                times.append(time.perf_counter() - began)
                pieces.append(choice.delta.content if task.chat else choice.text)
        if not times or last is None or last.usage is None:
            raise EOFError("the server ended its stream early.")
        metrics = (getattr(last, "metrics", None) or {}).get("speculative_decoding")
        acceptance = metrics and Acceptance(tuple(metrics["acceptance_histogram"]))
        tokens = last.usage.completion_tokens
        text = "".join(filter(None, pieces))
        return Reply(text, tokens, times[0], times[-1], acceptance)

    def acceptance_so_far(self) -> Acceptance:
        async def fetch() -> Any:
            async with aiohttp.ClientSession(trust_env=True) as session:
                return await fetch_spec_decode_metrics(self.root, session)

        if (counts := asyncio.run(fetch())) is None:
            return Acceptance()
        by_position = [count for _, count in sorted(counts.accepted_per_pos.items())]
        return Acceptance.of_counters(counts.num_drafts, by_position)
