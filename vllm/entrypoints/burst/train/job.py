"""What the user asked for, apart from the engine's flags."""

import argparse
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Job:
    """The fields are the command's options, which its --help describes."""

    out: Path
    minutes: float
    max_tokens: int
    data: Path | None = None
    draft: str | None = None
    method: str | None = None
    temperature: float | None = None
    held_out: int | None = None
    learning_rate: float | None = None
    draft_gpus: int | None = None
    skip_bad_rows: bool = False

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})
