"""Words results.json for a terminal."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.burst.evaluate.results import SERVER, Json

# The heading, the keys that lead to a run's value, and its format.
COLUMNS = (
    ("Setup", "setup", ""),
    ("At a time", "concurrency", ""),
    ("Replies", "replies", ""),
    ("Accuracy", "accuracy", ".1%"),
    ("Invalid", "invalid", ".1%"),
    ("Same as plain", "identical", ".1%"),
    ("Tokens/s", "tokens_a_second", ".1f"),
    ("Speed-up", "speedup", ".2f"),
    ("First token ms", "latency_ms first_token p50", ".0f"),
    ("Later token ms", "latency_ms later_token p50", ".1f"),
    ("Tokens a step", "acceptance tokens_a_step", ".2f"),
)
MOST_POSITIONS = 16  # Under a budget, results.json has up to 62.
NO_CATEGORIES = (
    "For acceptance by category, start the server with "
    "--per-request-spec-decode-metrics summary."
)


def summary(saved: Json) -> str:
    runs = saved["runs"]
    drafted = [run for run in runs if run["acceptance"]]
    parts = [
        f"{_printable(saved['task'])}: {saved['prompts']} prompts. Times are medians."
        + ("" if saved["complete"] else " The run stopped before its end."),
        _main_table(runs),
    ]
    if drafted:
        parts += [_positions(drafted), _categories(drafted, saved["categories"])]
    parts += map(_advice, saved["best"])
    return "\n\n".join(filter(None, parts))


def _main_table(runs: Sequence[Json]) -> str:
    columns = [
        [heading, *(_cell(run, path, form) for run in runs)]
        for heading, path, form in COLUMNS
    ]
    return _table([*zip(*(c for c in columns if any(c[1:])), strict=True)])


def _positions(runs: Sequence[Json]) -> str:
    shares = [run["acceptance"]["by_position"] for run in runs]
    places = range(min(max(map(len, shares)), MOST_POSITIONS))
    rows = [["Accepted by position", "At a time", *(str(n + 1) for n in places)]]
    for run, own in zip(runs, shares, strict=True):
        cells = (f"{own[n]:.0%}" if n < len(own) else "" for n in places)
        rows.append([run["setup"], str(run["concurrency"]), *cells])
    return _table(rows)


def _categories(runs: Sequence[Json], names: Sequence[str]) -> str:
    """At the first concurrency alone, where the budget is the largest."""
    if len(names) < 2:
        return ""
    if runs[0]["engine"] == SERVER and not runs[0]["acceptance_by_category"]:
        return NO_CATEGORIES
    runs = [run for run in runs if run["concurrency"] == runs[0]["concurrency"]]
    rows = [["Tokens a step by category", *(run["setup"] for run in runs)]]
    for name in names:
        found = (run["acceptance_by_category"].get(name) for run in runs)
        cells = (_cell(each, "tokens_a_step", ".2f") for each in found)
        rows.append([_printable(name), *cells])
    return _table(rows)


def _advice(best: Json) -> str:
    opening = f"Fastest with {best['concurrency']} at a time"
    spec = best["speculative_config"]
    if spec is None:
        return f"{opening}: plain decoding, with no --speculative-config."
    return (
        f"{opening}, at {best['speedup']:.2f}x plain decoding:\n"
        f"  --speculative-config {shlex.quote(json.dumps(spec))}"
    )


def _cell(value: Any, path: str, form: str) -> str:
    for key in path.split():
        value = value and value[key]
    return "" if value is None else format(value, form)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
