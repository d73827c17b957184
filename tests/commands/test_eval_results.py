"""How `vllm-burst eval` times its sides and words its findings, with no engine."""

import json
import shlex
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.evaluate.measure import Schedule, measure
from vllm.entrypoints.burst.evaluate.plot import draw
from vllm.entrypoints.burst.evaluate.results import (
    Pass,
    Reply,
    Results,
    Run,
    Setup,
    load_results,
)
from vllm.entrypoints.burst.evaluate.sampling import Sampling
from vllm.entrypoints.burst.evaluate.tables import summary
from vllm.entrypoints.burst.evaluate.tasks import Task

# Version 0.1.0's code wrote this file, from made-up replies.
RELEASED = Path(__file__).with_name("released_results.json")
SPEC = dict(method="dflash", model="it's", num_speculative_tokens=2)
ASK = ChatRequest.from_text("", "?")
PROMPTS = [
    replace(ASK, category="sums", answer="4"),
    replace(ASK, category="a\x1b[2J", answer="5"),
]


def compared(folder, seconds_by_engine, concurrency=2, name="rows"):
    """Each pass has 10 tokens. The second reply is cut off, and ours differs there."""
    results = Results(folder, Task(name, PROMPTS), Sampling())
    for engine, times in seconds_by_engine.items():
        spec = None if engine == "plain" else SPEC
        run = Run(Setup(engine, "m", spec), concurrency)
        texts = "4", "no" if engine == "vllm-burst" else "6"
        for seconds in times:
            run.passes.append(Pass())
            for index, histogram in enumerate([(1, 0, 1), (1, 1, 0)]):
                acceptance = spec and Acceptance(histogram)
                reply = Reply(texts[index], 5, 0.1, 0.5, acceptance, index == 1)
                results.add(run, index, reply)
            run.passes[-1].seconds = seconds
    results.complete = True
    return results.save()


def test_the_figures_and_the_advice(tmp_path):
    saved = compared(tmp_path, {"plain": [4, 4, 4], "vllm-burst": [2.5, 1, 2]})
    ours = saved["runs"][1]
    keys = "accuracy", "invalid", "cut_off", "identical", "tokens_a_second", "speedup"
    assert [ours[key] for key in keys] == [0.5, 0.5, 1, 0.5, 5, 2]
    assert ours["spread"] == {"min": 4, "max": 10}
    assert ours["latency_ms"]["later_token"]["p50"] == 100
    assert ours["acceptance"] == dict(
        steps=4, tokens_a_step=1.75, by_position=[0.5, 0.25]
    )
    assert ours["acceptance_by_category"]["sums"]["tokens_a_step"] == 2
    *_, advice = (text := summary(saved)).split("\n")
    assert json.loads(shlex.split(advice)[1]) == SPEC and "\x1b" not in text
    assert len((tmp_path / "replies.jsonl").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("plain", "stock", "ours", "concurrency", "ending"),
    [
        ([1, 1], [2, 2], [2, 2], 2, "Fastest with 2 at a time: plain decoding"),
        ([4, 4], [1, 1], [2, 2], 2, "2 at a time: stock vLLM (VLLM_BURST=0), at 4.00x"),
        ([4, 4], [2, 2], [1, 3], 2, 'tell apart. Each is faster than "plain".'),
        ([4, 4], [2.02, 2.02], [2, 2], 2, "too close to tell apart"),
        ([4, 4], [2, 2], [1, 1], 16, "No winner with 16 at a time: 2 prompts cannot"),
        ([4], [2], [1], 2, "one pass shows no spread"),
    ],
)
def test_a_winner_is_named_only_if_it_is_clear(
    tmp_path, plain, stock, ours, concurrency, ending
):
    times = {"plain": plain, "stock": stock, "vllm-burst": ours}
    saved = compared(tmp_path, times, concurrency)
    assert ending in (text := summary(saved))
    assert ("Fastest with" in text) == bool(saved["best"]) != bool(saved["undecided"])


def test_stocks_memory_of_earlier_passes_is_pointed_out(tmp_path):
    saved = compared(tmp_path, {"plain": [4, 4], "stock": [1, 1]})
    assert "flatters" not in summary(saved)
    saved["runs"][1]["speculative_config"] = SPEC | {"method": "suffix"}
    assert "flatters" in summary(saved)


def keys_of(value, path=()):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if not isinstance(value, dict) or path[-1:] == ("acceptance_by_category",):
        return set()
    inner = (keys_of(item, (*path, key)) for key, item in value.items())
    return {(*path, key) for key in value}.union(*inner)


def test_the_released_versions_results_open_whole_and_keep_their_keys(tmp_path):
    old = load_results(RELEASED)
    assert old == json.loads(RELEASED.read_text())
    lines = [" ".join(line.split()) for line in summary(old).splitlines()]
    assert "vllm-burst, K=2 2 2 50.0% 0.0% 100.0% 5.0 2.00 100 100.0 1.75" in lines
    assert {"vllm-burst, K=2 2 50% 25%", "sums 2.00", "words 1.50"} <= {*lines}
    assert "Fastest with 2 at a time, at 2.00x plain decoding:" in lines
    draw(old, tmp_path / "old.png")
    new = compared(tmp_path, {"plain": [4, 4], "vllm-burst": [2, 2]})
    assert new["format"] == 1 and keys_of(old) < keys_of(new)


def test_a_users_text_is_not_mathematics_in_the_plot(tmp_path):
    saved = compared(tmp_path, {"plain": [4, 5]}, name=r"$\nonsense{$.csv")
    draw(saved, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


class Recorder:
    """A backend whose replies are as long as they may be."""

    setup = Setup("plain", "m")
    ready, acceptance_so_far = nullcontext, Acceptance

    def __init__(self):
        self.loads = []

    def answer(self, load, on_reply):
        self.loads.append(load)
        for index, request in enumerate(load.requests):
            on_reply(index, Reply("", request.sampling["max_tokens"], 0.1, 0.5, None))


@pytest.mark.parametrize(("max_tokens", "num_warm_ups"), [(256, 1), (128, 2), (8, 4)])
def test_every_kind_of_request_is_warm_before_it_is_timed(
    tmp_path, max_tokens, num_warm_ups
):
    prompts = [ASK] * 99 + [replace(ASK, sampling={"temperature": 1, "top_p": 0.5})]
    sampling = Sampling({"max_tokens": max_tokens}, seed=7)
    results = Results(tmp_path, Task("rows", prompts), sampling)
    measure(backend := Recorder(), Schedule([2], 4, 3), results)
    sizes = [len(load.requests) for load in backend.loads]
    assert sizes == [9] * num_warm_ups + [100] * 3
    assert backend.loads[0].requests[-1].sampling["top_p"] == 0.5
    assert len({load.cache_salt for load in backend.loads}) == len(sizes)
    seeds = [load.requests[-1].sampling["seed"] for load in backend.loads[-3:]]
    assert seeds == [106, 206, 306]
    assert len(load_results(tmp_path)["runs"][0]["tokens_a_second_by_pass"]) == 3
