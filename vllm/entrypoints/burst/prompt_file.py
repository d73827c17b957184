"""Reads prompts from JSON lines, or from a text file with one on each line."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TEXT_KEYS = ("messages", "turns", "prompt", "question")
NO_CATEGORY = "other"


@dataclass(frozen=True)
class Prompt:
    place: str  # for messages: the file and line
    messages: list[dict[str, Any]]
    category: str = NO_CATEGORY
    answer: str | None = None

    @classmethod
    def from_text(cls, place: str, text: str) -> "Prompt":
        return cls(place, [{"role": "user", "content": text}])

    @property
    def text(self) -> str:
        """Join the messages, for a model that has no chat template."""
        return "\n\n".join(message["content"] for message in self.messages)


def read_prompts(file: Path) -> list[Prompt]:
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from error
    parse = Prompt.from_text if file.suffix.lower() == ".txt" else _from_json
    prompts = [
        parse(f"{file}, line {number}", line.strip())
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise ValueError(f"{file} has no prompts.")
    return prompts


def spread(prompts: list[Prompt], count: int | None) -> list[Prompt]:
    """Evenly spaced ones, since files are often sorted by category."""
    count = min(count or len(prompts), len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _from_json(place: str, line: str) -> Prompt:
    try:
        row = _fields(json.loads(line))
        key = next((key for key in TEXT_KEYS if key in row), None)
        if key is None:
            raise ValueError(f"it has none of the keys {', '.join(TEXT_KEYS)}")
        messages = _first_turn(key, row[key])
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place} is not one JSON object ({error.msg}, column {error.colno}). "
            "Plain prompts go in a file whose name ends in .txt."
        ) from error
    except ValueError as error:
        raise ValueError(f"{place}: {error}.") from error
    answer = str(row["answer"]) if "answer" in row else None
    return Prompt(place, messages, str(row.get("category", NO_CATEGORY)), answer)


def _fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(f"expected a JSON object, not {json.dumps(row)[:40]}")
    fields = {k.strip().lower(): v for k, v in row.items() if v is not None}
    if len(fields) < sum(value is not None for value in row.values()):
        raise ValueError("two of its keys differ only in case or spaces")
    return fields


def _first_turn(key: str, value: Any) -> list[dict[str, Any]]:
    """The conversation up to the user's first message."""
    messages = []
    for item in value if isinstance(value, list) else [value]:
        fields = _fields(item) if isinstance(item, dict) else {"content": item}
        role, content = str(fields.get("role", "user")).lower(), fields.get("content")
        if not isinstance(content, str) or (role == "user" and not content.strip()):
            raise ValueError(f"{key!r} must hold text")
        messages.append({"role": role, "content": content})
        if role == "user":
            return messages
    raise ValueError(f"{key!r} has no message from the user")
