"""Writes a benchmark's rows to benchmarks/results/NAME.json."""

import json
import os
import shlex
import sys
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"


class Report:
    """The file is rewritten after each row, so an interrupted run keeps its work.

    A case that is added again is replaced. A `partial` run keeps the file's other
    cases, if they are from the same device.
    """

    def __init__(self, name, partial=False, module=None, **details):
        self.path, self.rows = RESULTS / f"{name}.json", {}
        RESULTS.mkdir(exist_ok=True)
        device = f"{len(os.sched_getaffinity(0))} CPU cores"
        if torch.cuda.is_available():
            device = torch.cuda.get_device_name()
        command = ["python", "-m", f"benchmarks.{module or name}", *sys.argv[1:]]
        self.head = {"device": device, "command": shlex.join(command)} | details
        if partial and self.path.exists():
            old = json.loads(self.path.read_text())
            if old["device"] == device:
                self.rows = {row["case"]: json.dumps(row) for row in old["rows"]}

    def add(self, case, baseline, burst, unit, more_is_better=False, **details):
        speedup = burst / baseline if more_is_better else baseline / burst
        row = dict(case=case, baseline=baseline, burst=burst, unit=unit)
        row |= dict(speedup=speedup, **details)
        rounded = {
            key: float(f"{value:.4g}") if isinstance(value, float) else value
            for key, value in row.items()
        }
        self.rows[case] = json.dumps(rounded)
        print(self.rows[case], flush=True)
        rows = ",\n".join(self.rows.values())
        self.path.write_text(f'{json.dumps(self.head)[:-1]}, "rows": [\n{rows}\n]}}\n')
