"""The output folder, and the part of it that lets an interrupted run resume."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

RECORD = "training.json"
UNFINISHED, LOCK = "unfinished", "lock"


class Workspace:
    """`folder` holds the user's text, so it is private, and is removed at the end."""

    def __init__(self, out: Path, draft: str | None):
        self.out, self.folder = out, out / UNFINISHED
        self.settings = self.folder / "settings.json"
        self.own_prompts = self.folder / "prompts.jsonl"
        self.replies = self.folder / "replies.jsonl"
        self.validation_replies = self.folder / "validation.jsonl"
        self.latest_weights = self.folder / "latest.safetensors"
        self.best_weights = self.folder / "best.safetensors"
        self.candidate = self.folder / "draft"
        if draft and out.resolve().is_relative_to(Path(draft).resolve()):
            raise ValueError(
                f"--out {out} would write into --draft {draft}. Choose another folder."
            )
        if out.exists() and not out.is_dir():
            raise ValueError(f"--out {out} is a file. Name a folder.")
        self._refuse_finished()
        has_files = any(path.is_file() for path in out.rglob("*") if path.name != LOCK)
        if has_files and not self.settings.exists():
            raise ValueError(f"--out {out} is not empty. Choose another folder.")

    @contextmanager
    def claimed(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Hold the folder for one run. Work in it must be from the same `settings`."""
        self._refuse_finished()  # Another run may have ended while this one read data.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / LOCK).acquire(blocking=False)
        except Timeout:
            raise ValueError(f"Another run is training into {self.out}.") from None
        with lock:
            self._adopt(settings)
            try:
                yield
            except BaseException:
                if self._has_work:
                    print(
                        f"The work so far is in {self.folder}. The same command "
                        "resumes it.",
                        file=sys.stderr,
                    )
                raise
        shutil.rmtree(self.folder)

    def finish(self, record: Mapping[str, Any]) -> None:
        """Publish the candidate. The record goes last, since it marks the end."""
        for file in self.candidate.iterdir():
            file.replace(self.out / file.name)
        with replacing(self.out / RECORD) as file:
            file.write_text(json.dumps(record, indent=2) + "\n")

    def _refuse_finished(self) -> None:
        if (self.out / RECORD).exists():
            raise ValueError(
                f"{self.out} holds a finished draft. To train it further, give it as "
                "--draft with another --out."
            )

    @property
    def _has_work(self) -> bool:
        return any(file.stat().st_size for file in self.folder.glob("*.jsonl"))

    def _adopt(self, settings: Mapping[str, Any]) -> None:
        if not self._has_work:
            self.settings.write_text(json.dumps(settings))
            return
        earlier = json.loads(self.settings.read_text())
        if changed := [
            name for name in settings if earlier.get(name) != settings[name]
        ]:
            raise ValueError(
                f"{self.out} holds an unfinished run with another {changed[0]}. Repeat "
                "that run's command to resume it, or choose another --out."
            )
        print(f"Resuming the run in {self.out}.", file=sys.stderr)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Give a path to write, which takes the place of `file` once it is whole."""
    partial = file.with_name(f"{file.name}.partial")
    yield partial
    partial.replace(file)
