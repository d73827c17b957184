"""The target's kernels are chosen by themselves just where the results show a win."""

import json
from itertools import groupby, takewhile
from unittest.mock import Mock

import pytest

from benchmarks.report import RESULTS
from vllm.model_executor.layers.burst import measured

# A speed-up differs by this much between runs, which should not change a default.
NOISE = 0.01


def most_rows(rows, side, margin):
    wins = takewhile(
        lambda row: row[side] and row["baseline"] / row[side] >= margin, rows
    )
    return max((row["rows"] for row in wins), default=0)


@pytest.mark.parametrize(
    ("name", "table"), [("linear", measured.LINEAR), ("moe", measured.EXPERTS)]
)
def test_the_tables_are_those_of_the_results(name, table):
    results = json.loads((RESULTS / f"{name}.json").read_text())
    by_shape = groupby(results["rows"], lambda row: tuple(row["shape"]))
    found = {shape: list(rows) for shape, rows in by_shape}
    assert (results["device"], found.keys()) == (measured.CARD, table.keys())
    margins = measured.MARGIN * (1 + NOISE), measured.MARGIN * (1 - NOISE)
    for shape, rows in found.items():
        for side, chosen in zip(("burst", "triton"), table[shape], strict=True):
            least, most = (most_rows(rows, side, margin) for margin in margins)
            assert least <= chosen <= most, (shape, side)


@pytest.mark.parametrize(
    ("card", "is_built", "expected"),
    [
        ("NVIDIA H200", True, {"a": 8, "b": 16}),
        ("NVIDIA H200", False, {"b": 4}),
        ("NVIDIA H200 NVL", True, {}),
        ("NVIDIA B200", True, {}),
    ],
)
def test_what_holds_on_a_machine(monkeypatch, card, is_built, expected):
    monkeypatch.setattr(
        measured, "current_platform", Mock(get_device_name=lambda: card)
    )
    monkeypatch.setattr(measured.native, "FILE", Mock(exists=lambda: is_built))
    assert measured.winning_shapes({"a": (8, 0), "b": (16, 4)}) == expected
