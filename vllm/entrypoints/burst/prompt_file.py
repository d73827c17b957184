"""Reads a file of requests as a stream, so that its size does not matter."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from vllm.entrypoints.burst.chat_request import ChatRequest, naming
from vllm.entrypoints.burst.row_file import iter_rows
from vllm.entrypoints.burst.row_formats import parse_row

T = TypeVar("T")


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
