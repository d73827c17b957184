"""Keeps each reply as it comes, and works out the figures."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.evaluate.tasks import Task, given_answer

PLAIN, STOCK, OURS, SERVER = "plain", "stock", "vllm-burst", "server"
RESULTS, REPLIES = "results.json", "replies.jsonl"
FORMAT = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    seconds_to_first: float
    seconds: float
    # vLLM has none for a reply that a stop string ended, or unless a server is told to.
    acceptance: Acceptance | None


@dataclass(frozen=True)
class Setup:
    engine: str
    model: str
    speculative_config: Json | None = None

    @property
    def label(self) -> str:
        if self.speculative_config is None:
            return self.engine
        return f"{self.engine}, K={self.speculative_config['num_speculative_tokens']}"


@dataclass
class Run:
    setup: Setup
    concurrency: int
    replies: dict[int, Reply] = field(default_factory=dict)  # by the prompt's index
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0
    # From the engine's counters, which on a server include other clients' requests.
    counted: Acceptance | None = None


class Results:
    def __init__(self, folder: Path, task: Task, sampling: Mapping[str, Any]):
        if any((folder / name).exists() for name in (RESULTS, REPLIES)):
            raise ValueError(f"{folder} already holds results. Choose another --out.")
        self.folder, self.task, self.sampling = folder, task, sampling
        self.runs: list[Run] = []
        self.complete = False

    def add(self, run: Run, index: int, reply: Reply) -> None:
        run.replies[index] = reply
        run.seconds = time.perf_counter() - run.began
        if len(run.replies) == 1:
            self.runs.append(run)
        row = {
            "setup": run.setup.label,
            "concurrency": run.concurrency,
            "prompt": self.task.prompts[index].place,
            **vars(reply),
            "acceptance": reply.acceptance and reply.acceptance.to_json(),
        }
        with (self.folder / REPLIES).open("a") as file:
            print(json.dumps(row), file=file)

    def save(self) -> Json:
        runs = [self._figures(run) for run in self.runs]
        saved = {
            "format": FORMAT,
            "task": self.task.name,
            "prompts": len(self.task.prompts),
            "categories": [*dict.fromkeys(p.category for p in self.task.prompts)],
            "sampling": self.sampling,
            "complete": self.complete,
            "runs": runs,
            "best": _best(runs) if self.complete else [],
        }
        partial = self.folder / f"{RESULTS}.part"
        partial.write_text(json.dumps(saved, indent=2) + "\n")
        partial.replace(self.folder / RESULTS)
        return saved

    def _figures(self, run: Run) -> Json:
        replies = run.replies.values()
        total = _total(replies) or run.counted
        decoding = [
            (reply.seconds - reply.seconds_to_first) / (reply.tokens - 1)
            for reply in replies
            if reply.tokens > 1
        ]
        return {
            "setup": run.setup.label,
            **vars(run.setup),
            "concurrency": run.concurrency,
            "replies": len(replies),
            "tokens": sum(reply.tokens for reply in replies),
            "seconds": round(run.seconds, 3),
            "tokens_a_second": round(_speed(run), 2),
            "latency_ms": {
                "first_token": _percentiles([r.seconds_to_first for r in replies]),
                "later_token": _percentiles(decoding),
                "reply": _percentiles([reply.seconds for reply in replies]),
            },
            "acceptance": total.to_json() if total and total.steps else None,
            "acceptance_by_category": self._by_category(run),
            **self._scores(run),
            **self._against_plain(run),
        }

    def _by_category(self, run: Run) -> Json:
        groups = defaultdict(list)
        for index, reply in sorted(run.replies.items()):
            groups[self.task.prompts[index].category].append(reply)
        totals = {category: _total(replies) for category, replies in groups.items()}
        return {c: t.to_json() for c, t in totals.items() if t and t.steps}

    def _scores(self, run: Run) -> Json:
        """An invalid reply has no number in it, and counts as wrong."""
        if (answers := self.task.answers) is None:
            return {"accuracy": None, "invalid": None}
        given = {
            index: given_answer(reply.text) for index, reply in run.replies.items()
        }
        return {
            "accuracy": _share(number == answers[i] for i, number in given.items()),
            "invalid": _share(number is None for number in given.values()),
        }

    def _against_plain(self, run: Run) -> Json:
        figures: Json = {"speedup": None, "identical": None}
        for plain in self.runs:
            if (plain.setup.engine, plain.concurrency) != (PLAIN, run.concurrency):
                continue
            if plain.replies.keys() == run.replies.keys():
                figures["speedup"] = round(_speed(run) / _speed(plain), 3)
            if self.sampling["temperature"] == 0:
                figures["identical"] = _share(
                    reply.text == plain.replies[index].text
                    for index, reply in run.replies.items()
                )
        return figures


def _best(runs: list[Json]) -> list[Json]:
    """Pick the fastest of the compared setups at each concurrency."""
    rivals = defaultdict(list)
    for run in runs:
        if run["engine"] in (PLAIN, OURS):
            rivals[run["concurrency"]].append(run)
    fastest = [
        max(group, key=lambda run: run["tokens_a_second"])
        for group in rivals.values()
        if len(group) > 1
    ]
    keys = "concurrency", "speculative_config", "speedup"
    return [{key: run[key] for key in keys} for run in fastest]


def _speed(run: Run) -> float:
    return sum(reply.tokens for reply in run.replies.values()) / run.seconds


def _total(replies: Collection[Reply]) -> Acceptance | None:
    known = [reply.acceptance for reply in replies if reply.acceptance]
    return sum(known, Acceptance()) if len(known) == len(replies) else None


def _share(outcomes: Iterable[bool]) -> float:
    return round(float(np.mean([*outcomes])), 4)


def _percentiles(seconds: list[float]) -> Json | None:
    if not seconds:
        return None
    return {
        f"p{p}": round(1000 * float(np.percentile(seconds, p)), 2) for p in (50, 99)
    }
