"""Reads a file of requests as a stream, so that its size does not matter."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from vllm.entrypoints.burst.chat_request import ChatRequest, naming
from vllm.entrypoints.burst.row_file import iter_rows
from vllm.entrypoints.burst.row_formats import parse_row

T = TypeVar("T")

MAX_NAMED_ROWS = 10


class BadRows:
    """Stops at the first bad row, or if they may be skipped, counts them."""

    def __init__(self, may_skip: bool = False):
        self.may_skip = may_skip
        self._seen: set[int] = set()  # A limit reads the file twice.

    @property
    def count(self) -> int:
        return len(self._seen)

    def add(self, error: ValueError) -> None:
        if not self.may_skip:
            raise ValueError(f"{error} --skip-bad-rows leaves such rows out.")
        if (key := hash(str(error))) not in self._seen and self.count < MAX_NAMED_ROWS:
            print(f"Skipping {error}", file=sys.stderr)
        self._seen.add(key)

    def without(
        self, requests: Iterable[ChatRequest], check: Callable[[ChatRequest], object]
    ) -> Iterator[ChatRequest]:
        """Yield the requests for which `check` raises no ValueError."""
        for request in requests:
            try:
                check(request)
            except ValueError as error:
                self.add(error)
            else:
                yield request


def iter_requests(
    path: Path, on_bad_row: Callable[[ValueError], None] | None = None
) -> Iterator[ChatRequest]:
    """A bad row raises a ValueError that names it, unless `on_bad_row` takes that."""
    found = False
    for place, row in iter_rows(Path(path)):
        try:
            with naming(place):
                if isinstance(row, ValueError):
                    raise row
                request = parse_row(place, row)
        except ValueError as error:
            if on_bad_row is None:
                raise
            on_bad_row(error)
        else:
            found = True
            yield request
    if not found:
        raise ValueError(f"{path} has no prompts.")


def spread(read: Callable[[], Iterable[T]], limit: int | None) -> list[T]:
    """Take evenly spaced items, since files are often sorted by category.

    A limit costs a second pass, and in return only the chosen items are held.
    """
    if limit is None:
        return [*read()]
    total = sum(1 for _ in read())
    count = min(limit, total)
    chosen = {index * total // count for index in range(count)}
    return [item for index, item in enumerate(read()) if index in chosen]


def read_requests(path: Path, limit: int | None = None) -> list[ChatRequest]:
    return spread(lambda: iter_requests(path), limit)
