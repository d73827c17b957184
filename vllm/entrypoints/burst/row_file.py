"""Streams the rows of a JSON, CSV, Parquet or text file, each with its place."""

import codecs
import csv
import gzip
import json
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import ijson

# The place names the file and the line or row, for messages.
Row = tuple[str, Any]

PARQUET_BATCH_ROWS = 32
MAX_CSV_CELL_CHARS = 1 << 28  # Python's default is too short for a long context.


def iter_rows(path: Path) -> Iterator[Row]:
    """A line that is not JSON gives a ValueError as its row, so reading can go on."""
    readers = {".txt": _lines, ".csv": _table, ".tsv": _table, ".parquet": _parquet}
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        yield from readers.get(suffix, _json)(path)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as JSON or CSV in UTF-8, or as Parquet "
            "with a name that ends in .parquet."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    with _open(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line := line.strip():
                yield f"{path}, line {number}", line


def _lines(path: Path) -> Iterator[Row]:
    return ((place, {"prompt": line}) for place, line in _numbered_lines(path))


def _json(path: Path) -> Iterator[Row]:
    with _open(path, "rt", encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
    return _json_array(path) if is_array else _json_lines(path)


def _json_lines(path: Path) -> Iterator[Row]:
    for place, line in _numbered_lines(path):
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            row = ValueError(
                f"it is not one JSON object ({error.msg}, column {error.colno}). "
                "Put an object on each line or all in one array, or plain prompts in "
                "a file whose name ends in .txt"
            )
        yield place, row


def _json_array(path: Path) -> Iterator[Row]:
    number = 0
    with _open(path, "rb") as file:
        file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        try:
            for number, row in enumerate(ijson.items(file, "item", use_float=True), 1):
                yield f"{path}, row {number}", row
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{path}, row {number + 1}: {cause}") from error


def _table(path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_CSV_CELL_CHARS)
    with _open(path, "rt", encoding="utf-8-sig", newline="") as file:
        top = file.readline()
        delimiter = "\t" if ".tsv" in path.name.lower() else max(",;\t", key=top.count)
        reader = csv.reader(
            chain([top], file), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        names: list[str] = []
        place = f"{path}, line 1"
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if names:
                        yield place, _named_cells(names, cells)
                    else:
                        names = cells
                place = f"{path}, line {reader.line_num + 1}"
        except csv.Error as error:
            raise ValueError(f"{place}: its quotes are not CSV's ({error}).") from error


def _named_cells(names: list[str], cells: list[str]) -> dict[str, str] | ValueError:
    if any(map(str.strip, cells[len(names) :])):
        return ValueError(
            f"it has {len(cells)} cells, and the header has {len(names)}. The header "
            "must come first, and a cell that holds the separator needs quotes"
        )
    filled = [(n, c) for n, c in zip(names, cells, strict=False) if n and c.strip()]
    if len(row := dict(filled)) < len(filled):
        return ValueError("two of its columns have the same name")
    return row


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False
        ) as file:
            batches = file.iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            schema = file.schema_arrow
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _as_written(row, schema)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error


def _as_written(value: Any, kind: Any) -> Any:
    """Undo the two ways in which Parquet stores objects of different shapes.

    Either each gets the keys of all the others as nulls, or each becomes JSON text.
    """
    if value and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        given = ((k, v) for k, v in value.items() if v is not None)
        return {k: _as_written(v, kind.field(k).type) for k, v in given}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    return value
