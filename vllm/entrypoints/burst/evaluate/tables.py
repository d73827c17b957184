"""Words results.json for a terminal."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from vllm.config.burst.options import SWITCH
from vllm.entrypoints.burst.chat_request import Json
from vllm.entrypoints.burst.evaluate.results import SERVER, STOCK

# The heading, the keys that lead to a run's value, and its format.
COLUMNS = (
    ("Setup", "setup", ""),
    ("At a time", "concurrency", ""),
    ("Replies", "replies", ""),
    ("Accuracy", "accuracy", ".1%"),
    ("Invalid", "invalid", ".1%"),
    ("Cut off", "cut_off", ""),
    ("Same as plain", "identical", ".1%"),
    ("Tokens/s", "tokens_a_second", ".1f"),
    ("Slowest", "spread min", ".1f"),
    ("Fastest", "spread max", ".1f"),
    ("Speed-up", "speedup", ".2f"),
    ("First token ms", "latency_ms first_token p50", ".0f"),
    ("Later token ms", "latency_ms later_token p50", ".1f"),
    ("Acceptance length", "acceptance tokens_a_step", ".2f"),
)
MOST_POSITIONS = 16  # Under a budget, results.json has up to 62.
STOCK_REMEMBERS = (
    "Stock's suffix method drafts from the replies of earlier passes, which flatters "
    "it. For first-time traffic, use --warm-ups 0 --repeats 1 and one concurrency."
)
NO_CATEGORIES = (
    "For acceptance by category, start the server with "
    "--per-request-spec-decode-metrics summary."
)


def summary(saved: Json) -> str:
    runs = saved["runs"]
    drafted = [run for run in runs if run["acceptance"]]
    parts = [
        "\n".join([heading(saved), *conditions(saved)]),
        _main_table(runs),
    ]
    if drafted:
        parts += [_positions(drafted), _categories(drafted, saved["categories"])]
    parts += _caveats(saved)
    endings = sorted(
        [*saved["best"], *saved.get("undecided", ())], key=lambda e: e["concurrency"]
    )
    return "\n\n".join(filter(None, [*parts, *map(_advice, endings)]))


def heading(saved: Json) -> str:
    return (
        f"{_printable(saved['task'])}: {saved['prompts']} prompts. Speeds and times "
        "are medians."
        + ("" if saved["complete"] else " The run stopped before its end.")
    )


def conditions(saved: Json) -> list[str]:
    """Say what was measured on what, in as many lines as the results know of."""
    host = saved.get("environment", {})
    lines = {
        "Model": saved["runs"][0]["model"],
        "Device": host.get("device")
        and f"{host['num_devices']} x {host['device']}, "
        f"on a host with {host['num_cpus']} x {host['cpu']}",
        "Versions": ", ".join(map(" ".join, host.get("versions", {}).items())),
        "Engine flags": _flags(host.get("engine_flags", {})),
        "Default sampling": _flags(saved["sampling"]),
    }
    return [_printable(f"{name}: {text}") for name, text in lines.items() if text]


def _flags(values: Json) -> str:
    return ", ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in values.items()
        if value not in (None, "")
    )


def _caveats(saved: Json) -> list[str]:
    notes, runs = [], saved["runs"]
    if count := saved.get("skipped_rows"):
        notes.append(f"Bad rows that were skipped: {count}.")
    if count := saved.get("unsent_turns"):
        notes.append(
            f"Later turns not sent, as the file has no replies for them: {count}."
        )
    if any(run.get("cut_off") and run["accuracy"] is not None for run in runs):
        notes.append(
            "Replies that were cut off lower the accuracy. Raise --max-tokens."
        )
    specs = [run["speculative_config"] for run in runs if run["engine"] == STOCK]
    if any(spec.get("method") == "suffix" for spec in specs):
        notes.append(STOCK_REMEMBERS)
    return notes


def _main_table(runs: Sequence[Json]) -> str:
    columns = [
        [title, *(_cell(run, path, form) for run in runs)]
        for title, path, form in COLUMNS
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
    rows = [["Acceptance length by category", *(run["setup"] for run in runs)]]
    for name in names:
        found = (run["acceptance_by_category"].get(name) for run in runs)
        cells = (_cell(each, "tokens_a_step", ".2f") for each in found)
        rows.append([_printable(name), *cells])
    return _table(rows)


def _advice(ending: Json) -> str:
    load = f"with {ending['concurrency']} at a time"
    if "reason" in ending:
        return f"No winner {load}: {ending['reason']}."
    spec = ending["speculative_config"]
    if spec is None:
        return f"Fastest {load}: plain decoding, with no --speculative-config."
    who = f": stock vLLM ({SWITCH}=0)" if ending.get("engine") == STOCK else ""
    return (
        f"Fastest {load}{who}, at {ending['speedup']:.2f}x plain decoding:\n"
        f"  --speculative-config {shlex.quote(json.dumps(spec))}"
    )


def _cell(value: Any, path: str, form: str) -> str:
    for key in path.split():
        value = value and value.get(key)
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
