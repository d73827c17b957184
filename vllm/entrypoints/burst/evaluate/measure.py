"""Takes one engine or server through a task, at each concurrency."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest, Json
from vllm.entrypoints.burst.evaluate.results import Pass, Reply, Results, Run, Setup
from vllm.entrypoints.burst.prompt_file import BadRows, spread

# A warm-up has this many prompts for each open request, so that prefills join running
# batches and the batch then drains. Those steps have kernels of their own to compile.
WARM_UP_WAVES = 4
# It is repeated until each open request has had this many tokens. At an acceptance
# length of 4 that is 256 steps, in which the verify budget times eight other sizes.
WARM_UP_TOKENS = 1024

OnReply = Callable[[int, Reply], None]


@dataclass(frozen=True)
class Load:
    requests: Sequence[ChatRequest]  # with their sampling settled
    concurrency: int
    # With a new salt, no pass finds another's prompts in the prefix cache.
    cache_salt: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Schedule:
    concurrencies: Sequence[int]
    max_warm_ups: int
    repeats: int


class Backend(Protocol):
    setup: Setup
    default_sampling: Json

    @property
    def environment(self) -> Json: ...

    def checker(self) -> AbstractContextManager[Callable[[ChatRequest], object]]:
        """Give a function that refuses an unservable request, and needs no engine."""

    def ready(self) -> AbstractContextManager[Any]:
        """The methods below work inside it."""

    def answer(self, load: Load, on_reply: OnReply) -> None:
        """Keep `load.concurrency` requests open until each has its reply."""

    def acceptance_so_far(self) -> Acceptance: ...


def keep_servable(backend: Backend, results: Results, bad_rows: BadRows) -> None:
    """Treat unservable requests as bad rows, since a server's log has those too."""
    task, settle = results.task, results.sampling.apply
    with backend.checker() as check:
        prompts = [*bad_rows.without(task.prompts, lambda each: check(settle(each)))]
    if not prompts:
        raise ValueError(f"No request of {task.name} can be served.")
    results.task = replace(task, prompts=prompts, num_skipped_rows=bad_rows.count)


def measure(backend: Backend, schedule: Schedule, results: Results) -> None:
    results.folder.mkdir(parents=True, exist_ok=True)
    with backend.ready():
        for concurrency in schedule.concurrencies:
            run = Run(backend.setup, concurrency)
            warm_up(backend, results.requests(), concurrency, schedule.max_warm_ups)
            before = backend.acceptance_so_far()
            for repeat in range(schedule.repeats):
                run.passes.append(Pass())
                load = Load(results.requests(repeat), concurrency)
                stage = f"pass {repeat + 1} of {schedule.repeats}"
                _answer(backend, load, stage, partial(results.add, run))
                if repeat == 0:
                    run.counted = backend.acceptance_so_far() - before
                results.save()


def warm_up(
    backend: Backend, requests: Sequence[ChatRequest], concurrency: int, max_passes: int
) -> None:
    """Serve the same kind of load as is timed, with whole replies.

    Kernels compile at the first step of their shape or kind of sampling, and the verify
    budget learns each load's costs from the steps that it serves.
    """
    sample = spread(lambda: requests, WARM_UP_WAVES * concurrency)
    kinds = {*map(_kind, sample)}
    sample += {_kind(r): r for r in requests if _kind(r) not in kinds}.values()
    lengths: list[int] = []
    for _ in range(max_passes):
        load = Load(sample, concurrency)
        _answer(backend, load, "warm-up", lambda _, r: lengths.append(r.tokens))
        if sum(lengths) >= WARM_UP_TOKENS * min(concurrency, len(sample)):
            return


def _kind(request: ChatRequest) -> tuple[bool, frozenset[str]]:
    """Requests of one kind run the same sampling kernels."""
    return request.sampling["temperature"] == 0, frozenset(request.body)


def _answer(backend: Backend, load: Load, stage: str, on_reply: OnReply) -> None:
    def keep(index: int, reply: Reply) -> None:
        on_reply(index, reply)
        bar.update()

    title = f"{backend.setup.label}, {load.concurrency} at a time, {stage}"
    with tqdm(desc=title, total=len(load.requests), unit="reply", leave=False) as bar:
        backend.answer(load, keep)
