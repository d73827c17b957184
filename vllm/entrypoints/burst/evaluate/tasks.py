"""The prompts of each task, and how a reply is scored."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from vllm import envs
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.prompt_file import (
    BadRows,
    iter_requests,
    read_requests,
    spread,
)

GSM8K_SOURCE = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master/"
    "grade_school_math/data"
)
SPEED_BENCH_HELP = (
    "Many of SPEED-Bench's prompts are not in its public files. Prepare it as "
    "https://huggingface.co/datasets/nvidia/SPEED-Bench says, and give the folder or "
    "one of its .jsonl files with --data."
)
SPEED_BENCH_GAP = "FULL BENCHMARK DATA SHOULD BE FETCHED"
# A minus after a digit is a subtraction.
NUMBER = re.compile(r"(?:(?<!\d)-)?\$?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
RESULT_MARK = "####"


@dataclass(frozen=True)
class Task:
    name: str
    prompts: list[ChatRequest]
    num_skipped_rows: int = 0

    @property
    def answers(self) -> list[Decimal | None] | None:
        """None unless each prompt has a number for its answer."""
        answers = [expected_answer(prompt) for prompt in self.prompts]
        return None if None in answers else answers


def expected_answer(prompt: ChatRequest) -> Decimal | None:
    result = (prompt.answer or "").rpartition(RESULT_MARK)[2].strip()
    return given_answer(result) if NUMBER.fullmatch(result) else None


def given_answer(reply: str) -> Decimal | None:
    """The number after GSM8K's mark, or else the last one. None is an invalid reply."""
    marked = NUMBER.findall(reply.partition(RESULT_MARK)[2])[:1]
    numbers = marked or NUMBER.findall(reply)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def load_task(
    name: str,
    data: Path | None,
    shots: int,
    shot_data: Path | None,
    limit: int | None,
    bad_rows: BadRows | None = None,
) -> Task:
    kind = name.lower().replace("_", "-")
    if kind == "gsm8k":
        problems = _gsm8k(data, shots, shot_data)
        return Task(kind, spread(lambda: problems, limit))
    if kind == "speed-bench":
        file, name = _speed_bench_file(data), kind
    elif not (file := Path(name)).is_file():
        raise ValueError(f"{name!r} is not gsm8k, speed-bench or a file.")
    elif data is not None:
        raise ValueError(f"Both {name} and --data {data} give prompts. Name only one.")
    skip = (bad_rows := bad_rows or BadRows()).add

    def read() -> Iterator[ChatRequest]:
        for request in iter_requests(file, skip):
            if request.text.startswith(SPEED_BENCH_GAP):
                skip(
                    ValueError(f"{request.place} is a placeholder. {SPEED_BENCH_HELP}")
                )
            else:
                yield _first_turn(request) if kind == "speed-bench" else request

    if not (prompts := spread(read, limit)):
        raise ValueError(f"{file} has only placeholders. {SPEED_BENCH_HELP}")
    return Task(Path(name).name, prompts, bad_rows.count)


def _speed_bench_file(data: Path | None) -> Path:
    if data is None:
        raise ValueError(SPEED_BENCH_HELP)
    if not data.is_dir():
        return data
    # NVIDIA's script names the file by the subset alone, or as NeMo Gym does.
    for name in ("qualitative.jsonl", "speed_bench_qualitative_benchmark.jsonl"):
        if (data / name).exists():
            return data / name
    raise ValueError(f"{data} has no qualitative.jsonl. {SPEED_BENCH_HELP}")


def _first_turn(request: ChatRequest) -> ChatRequest:
    """SPEED-Bench lists a user's turns as messages, with no replies between them."""
    if any(message["role"] != "user" for message in request.messages):
        return request
    first, *later = request.messages
    unsent = request.num_unsent_turns + len(later)
    return replace(request, messages=[first], num_unsent_turns=unsent)


def _gsm8k(data: Path | None, shots: int, shot_data: Path | None) -> list[ChatRequest]:
    questions = _read_problems(data or _download("test.jsonl", "--data"))
    examples = []
    if shots:
        file = shot_data or _training_split(data)
        if len(examples := _read_problems(file)[:shots]) < shots:
            raise ValueError(f"--shots is {shots}, but {file} has {len(examples)}.")
    opening = "".join(f"Question: {e.text}\nAnswer: {e.answer}\n\n" for e in examples)
    prompts = []
    for question in questions:
        text = f"{opening}Question: {question.text}\nAnswer:"
        messages, stop = [{"role": "user", "content": text}], {"stop": ["Question:"]}
        prompts.append(replace(question, messages=messages, chat=False, sampling=stop))
    return prompts


def _read_problems(file: Path) -> list[ChatRequest]:
    problems = read_requests(file)
    for problem in problems:
        if expected_answer(problem) is None:
            raise ValueError(
                f"{problem.place}: 'answer' must be a number, or end in "
                f"'{RESULT_MARK} NUMBER'."
            )
    return problems


def _training_split(test: Path | None) -> Path:
    if test is not None and "test" in test.name:
        beside = test.with_name(test.name.replace("test", "train"))
        if beside.exists():
            return beside
    return _download("train.jsonl", "--shot-data")


def _download(name: str, flag: str) -> Path:
    from vllm.connections import global_http_connection

    file = Path(envs.VLLM_CACHE_ROOT, "burst", "gsm8k", name)
    if file.exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    url = f"{GSM8K_SOURCE}/{name}"
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        try:
            whole = global_http_connection.download_file(
                url, Path(scratch, name), timeout=30
            )
        except OSError as error:
            raise ValueError(
                f"Cannot download {url} ({type(error).__name__}). Give a copy of it "
                f"with {flag}."
            ) from error
        return whole.replace(file)
