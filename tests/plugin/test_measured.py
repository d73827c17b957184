"""The target's kernels are chosen by themselves just where the results show a win."""

import json
from itertools import groupby, takewhile
from unittest.mock import Mock

import pytest

from benchmarks.report import RESULTS
from vllm.model_executor.layers.burst import measured


def most_rows(rows, side):
    wins = takewhile(
        lambda row: row[side] and row["baseline"] / row[side] >= measured.MARGIN, rows
    )
    return max((row["rows"] for row in wins), default=0)


@pytest.mark.parametrize(
    ("name", "table"), [("linear", measured.LINEAR), ("moe", measured.EXPERTS)]
)
def test_the_tables_are_those_of_the_results(name, table):
    results, found = json.loads((RESULTS / f"{name}.json").read_text()), {}
    for shape, rows in groupby(results["rows"], lambda row: tuple(row["shape"])):
        rows = list(rows)
        found[shape] = most_rows(rows, "burst"), most_rows(rows, "triton")
    assert (results["device"], found) == (measured.CARD, table)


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
