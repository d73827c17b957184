"""Tells the user what training gave: a summary, and the learning curve."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PLOT = "learning_curve.png"


def summary(record: Mapping[str, Any], out: Path) -> str:
    before, after = record["before"], record["after"]
    length = after["tokens_a_step"]
    result = f"{length:.2f}"
    if before:
        earlier = before["tokens_a_step"]
        result = f"{earlier:.2f} before, {length:.2f} after ({length / earlier:.2f}x)"
    outcome = f"The draft is in {out}."
    if record["weights"] == "original":
        outcome = f"Tuning did not help, so {out} has the original weights."
    spec = shlex.quote(json.dumps(record["speculative_config"]))
    return (
        f"Acceptance length on {record['num_held_out']} held-out prompts: {result}\n"
        f"{outcome} Its learning curve is {PLOT}. Serve it with:\n"
        f"  --speculative-config {spec}"
    )


def draw_curve(curve: Sequence[Mapping[str, float]], file: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("On the validation replies")
    labels = {"loss": "Loss", "acceptance_length": "Acceptance length, from any token"}
    for panel, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        panel.plot([p["num_anchors"] for p in curve], [p[key] for p in curve], ".-")
        panel.set(xlabel="Tokens trained on", ylabel=label)
    figure.savefig(file, dpi=120)
