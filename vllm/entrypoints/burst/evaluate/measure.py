"""Takes one engine or server through a task, at each concurrency."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

from vllm import SamplingParams
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.evaluate.results import Reply, Results, Run, Setup
from vllm.entrypoints.burst.evaluate.tasks import Task

WARM_UP_TOKENS = 16

OnReply = Callable[[int, Reply], None]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int

    def __post_init__(self) -> None:
        SamplingParams(**self.of_prompt(0))  # Refuses a bad value.

    def of_prompt(self, index: int) -> dict[str, Any]:
        return vars(self) | {"seed": self.seed + index if self.temperature else None}


@dataclass(frozen=True)
class Load:
    task: Task
    sampling: Sampling
    concurrency: int
    # With a new salt, no pass finds another's prompts in the prefix cache.
    cache_salt: str = field(default_factory=lambda: uuid.uuid4().hex)


class Backend(Protocol):
    setup: Setup

    def ready(self, task: Task, max_tokens: int) -> AbstractContextManager[Any]:
        """The other methods work inside it."""

    def answer(self, load: Load, on_reply: OnReply) -> None:
        """Keep `load.concurrency` requests open until each prompt has its reply."""

    def acceptance_so_far(self) -> Acceptance: ...


def measure(
    backend: Backend,
    task: Task,
    sampling: Sampling,
    concurrencies: Sequence[int],
    results: Results,
) -> None:
    def keep(run: Run, bar: tqdm, index: int, reply: Reply) -> None:
        results.add(run, index, reply)
        bar.update()

    short = replace(sampling, max_tokens=min(sampling.max_tokens, WARM_UP_TOKENS))
    results.folder.mkdir(parents=True, exist_ok=True)
    with backend.ready(task, sampling.max_tokens):
        for concurrency in concurrencies:
            first = replace(task, prompts=task.prompts[:concurrency])
            backend.answer(Load(first, short, concurrency), lambda *_: None)
            before = backend.acceptance_so_far()
            title = f"{backend.setup.label}, {concurrency} at a time"
            with tqdm(desc=title, total=len(task.prompts), unit="reply") as bar:
                run = Run(backend.setup, concurrency)
                on_reply = partial(keep, run, bar)
                backend.answer(Load(task, sampling, concurrency), on_reply)
            run.counted = backend.acceptance_so_far() - before
            results.save()
