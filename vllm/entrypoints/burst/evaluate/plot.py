"""Draws each setup's speed, and its acceptance by position."""

import textwrap
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vllm.entrypoints.burst.chat_request import Json
from vllm.entrypoints.burst.evaluate.results import STOCK
from vllm.entrypoints.burst.evaluate.tables import conditions, heading

CHARS_AN_INCH = 15  # of the small print


def draw(saved: Json, file: Path) -> None:
    runs, by_setup = saved["runs"], defaultdict(list)
    for run in runs:
        by_setup[run["setup"]].append(run)
    loads = sorted({run["concurrency"] for run in runs})
    drafted = any(run["acceptance"] for run in runs)
    inches = 6.5 + 5 * drafted
    small_print = [
        part
        for line in (heading(saved), *conditions(saved))
        for part in textwrap.wrap(line, int(inches * CHARS_AN_INCH), max_lines=3)
    ]
    figure = Figure((inches, 4.5 + len(small_print) / 7), layout="constrained")
    # A $ in a file's name or a flag is not mathematics.
    figure.supxlabel(
        "\n".join(small_print), x=0.01, ha="left", size=7.5, parse_math=False
    )
    panels = figure.subplots(1, 1 + drafted, squeeze=False)[0]
    width = 0.8 / len(by_setup)
    for number, (label, own) in enumerate(by_setup.items()):
        colour, shift = f"C{number}", (number + 0.5) * width - 0.4
        panels[0].bar(
            [loads.index(run["concurrency"]) + shift for run in own],
            [run["tokens_a_second"] for run in own],
            width,
            color=colour,
            label=label,
            yerr=[*zip(*map(_whiskers, own), strict=True)],
        )
        if acceptance := own[0]["acceptance"]:
            shares = acceptance["by_position"]
            # Stock's line usually lies under ours.
            style = "s--" if own[0]["engine"] == STOCK else ".-"
            panels[1].plot(range(1, len(shares) + 1), shares, style, color=colour)
    panels[0].set_xticks(range(len(loads)), map(str, loads))
    panels[0].set(xlabel="Requests at a time", ylabel="Tokens a second")
    if drafted:
        panels[1].set(
            xlabel="Draft position", ylabel="Steps that accept it", ylim=(0, 1)
        )
        panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper")
    figure.savefig(file, dpi=120)


def _whiskers(run: Json) -> tuple[float, float]:
    """How far the slowest pass is below the median, and the fastest above it."""
    speed, spread = run["tokens_a_second"], run.get("spread")
    return (speed - spread["min"], spread["max"] - speed) if spread else (0, 0)
