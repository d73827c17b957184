"""Keeps each reply as it comes, and works out the figures."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest, Json
from vllm.entrypoints.burst.evaluate.ranking import rank
from vllm.entrypoints.burst.evaluate.sampling import Sampling
from vllm.entrypoints.burst.evaluate.tasks import Task, given_answer

PLAIN, STOCK, OURS, SERVER = "plain", "stock", "vllm-burst", "server"
RESULTS, REPLIES = "results.json", "replies.jsonl"
FORMAT = 1


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    seconds_to_first: float
    seconds: float
    # vLLM has none for a reply that a stop string ended, or unless a server is told to.
    acceptance: Acceptance | None
    cut_off: bool = False  # by max_tokens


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
class Pass:
    """One timed pass through the prompts, from the first request to the last reply."""

    replies: dict[int, Reply] = field(default_factory=dict)  # by the prompt's index
    began: float = math.inf
    seconds: float = 0.0

    def add(self, index: int, reply: Reply) -> None:
        now = time.perf_counter()
        self.replies[index] = reply
        self.began = min(self.began, now - reply.seconds)
        self.seconds = now - self.began

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies.values())


@dataclass
class Run:
    setup: Setup
    concurrency: int
    passes: list[Pass] = field(default_factory=list)
    # From the engine's counters, which on a server include other clients' requests.
    counted: Acceptance | None = None

    @property
    def replies(self) -> dict[int, Reply]:
        """The first pass's, which are kept and scored. The others only add times."""
        return self.passes[0].replies

    @property
    def timed(self) -> list[Pass]:
        """Leave out a later pass that was interrupted."""
        return [each for each in self.passes if len(each.replies) == len(self.replies)]

    @property
    def speeds(self) -> list[float]:
        return [each.tokens / each.seconds for each in self.timed]


def load_results(path: Path) -> Json:
    file = path / RESULTS if path.is_dir() else path
    try:
        saved = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not a {RESULTS}: {error}") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{file} is not a {RESULTS} of format {FORMAT}.")
    return saved


class Results:
    def __init__(self, folder: Path, task: Task, sampling: Sampling):
        if any((folder / name).exists() for name in (RESULTS, REPLIES)):
            raise ValueError(f"{folder} already holds results. Choose another --out.")
        self.folder, self.task, self.sampling = folder, task, sampling
        self.environment: Json = {}
        self.default_sampling: Json = {}
        self.runs: list[Run] = []
        self.complete = False

    def requests(self, repeat: int = 0) -> list[ChatRequest]:
        """Each pass has seeds of its own, so a spread includes the luck of sampling."""
        numbered = enumerate(self.task.prompts, repeat * len(self.task.prompts))
        return [self.sampling.apply(request, number) for number, request in numbered]

    def add(self, run: Run, index: int, reply: Reply) -> None:
        run.passes[-1].add(index, reply)
        if len(run.passes) > 1:
            return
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
        runs, prompts = [self._figures(run) for run in self.runs], self.task.prompts
        best, undecided = rank(runs if self.complete else [])
        saved = {
            "format": FORMAT,
            "task": self.task.name,
            "prompts": len(prompts),
            "skipped_rows": self.task.num_skipped_rows,
            "unsent_turns": sum(prompt.num_unsent_turns for prompt in prompts),
            "categories": [*dict.fromkeys(prompt.category for prompt in prompts)],
            "sampling": self.sampling.to_json(self.default_sampling),
            "environment": self.environment,
            "complete": self.complete,
            "runs": runs,
            "best": best,
            "undecided": undecided,
        }
        partial = self.folder / f"{RESULTS}.part"
        partial.write_text(json.dumps(saved, indent=2) + "\n")
        partial.replace(self.folder / RESULTS)
        return saved

    def _figures(self, run: Run) -> Json:
        first, speeds = run.passes[0], run.speeds
        total = _total(run.replies.values()) or run.counted
        timed = [reply for each in run.timed for reply in each.replies.values()]
        decoding = [
            (reply.seconds - reply.seconds_to_first) / (reply.tokens - 1)
            for reply in timed
            if reply.tokens > 1
        ]
        spread = {"min": round(min(speeds), 2), "max": round(max(speeds), 2)}
        return {
            "setup": run.setup.label,
            **vars(run.setup),
            "concurrency": run.concurrency,
            "replies": len(run.replies),
            "cut_off": sum(reply.cut_off for reply in run.replies.values()),
            "tokens": first.tokens,
            "seconds": round(first.seconds, 3),
            "tokens_a_second": round(median(speeds), 2),
            "tokens_a_second_by_pass": [round(speed, 2) for speed in speeds],
            "spread": spread if len(speeds) > 1 else None,
            "latency_ms": {
                "first_token": _percentiles([r.seconds_to_first for r in timed]),
                "later_token": _percentiles(decoding),
                "reply": _percentiles([reply.seconds for reply in timed]),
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
                speedup = median(run.speeds) / median(plain.speeds)
                figures["speedup"] = round(speedup, 3)
            if same := [
                reply.text == plain.replies[index].text
                for index, reply in run.replies.items()
                if self.sampling.is_greedy(self.task.prompts[index])
            ]:
                figures["identical"] = _share(same)
        return figures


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
