"""Draws each setup's speed, and its acceptance by position."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vllm.entrypoints.burst.evaluate.results import STOCK, Json


def draw(runs: Sequence[Json], file: Path) -> None:
    by_setup = defaultdict(list)
    for run in runs:
        by_setup[run["setup"]].append(run)
    loads = sorted({run["concurrency"] for run in runs})
    drafted = any(run["acceptance"] for run in runs)
    figure = Figure(figsize=(6.5 + 5 * drafted, 4.5), layout="constrained")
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
