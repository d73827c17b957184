"""Draws results/serving-PAIR.json as results/serving-PAIR.png."""

import argparse
import json
from math import nan
from statistics import mean

from matplotlib.figure import Figure

from benchmarks.report import RESULTS
from benchmarks.serving_sides import LOADS, PAIRS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", choices=list(PAIRS), default="dense")
    file = RESULTS / f"serving-{parser.parse_args().pair}.json"
    saved = json.loads(file.read_text())
    rows = {row["case"]: row for row in saved["rows"]}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, kind in zip(panels, ("greedy", "sampled"), strict=True):
        loads = [load for load in LOADS if f"concurrency {load}, {kind}" in rows]
        own = [rows[f"concurrency {load}, {kind}"] for load in loads]
        for side in dict.fromkeys(side for row in own for side in row["runs"]):
            ratios = [mean(r["runs"].get(side, [nan])) / r["baseline"] for r in own]
            panel.plot(list(map(str, loads)), ratios, ".-", label=side)
        panel.set_title(f"{kind.capitalize()}, {saved['device']}")
        panel.set_xlabel("Requests at a time")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Tokens a second, against best stock")
    panels[0].set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(file.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
