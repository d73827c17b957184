"""Draws results/serving.json as results/serving.png."""

import json

from matplotlib.figure import Figure

from benchmarks.report import RESULTS

LOADS = 1, 4, 16, 64, 128
LINES = {
    "burst": "vllm-burst",
    "stock": "Stock",
    "tuned": "Stock, tuned",
    "plain": "Plain decoding",
}


def main():
    saved = json.loads((RESULTS / "serving.json").read_text())
    rows = {row["case"]: row for row in saved["rows"]}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, kind in zip(panels, ("greedy", "sampled"), strict=True):
        own = [rows[f"concurrency {load}, {kind}"] for load in LOADS]
        for key, label in LINES.items():
            ratios = [row[key] / row["baseline"] for row in own]
            panel.plot(list(map(str, LOADS)), ratios, ".-", label=label)
        panel.set_title(f"{kind.capitalize()}, {saved['device']}")
        panel.set_xlabel("Requests at a time")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Tokens a second, against the\nbetter of stock and plain")
    panels[0].set_ylim(bottom=0)
    panels[1].legend()
    figure.savefig(RESULTS / "serving.png", dpi=100)


if __name__ == "__main__":
    main()
