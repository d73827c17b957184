"""A draft that is hardly ever accepted earns one warning."""

from types import SimpleNamespace

import pytest

from tests.support import tiny
from tests.support.engines import dflash, engine, generate, greedy
from vllm.v1.core.sched.burst import collapse
from vllm.v1.core.sched.burst.collapse import WINDOW, CollapseWatch


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == collapse.__name__]


def test_in_an_engine_that_keeps_no_statistics(target, draft, caplog, monkeypatch):
    monkeypatch.setattr(collapse, "WINDOW", 16)
    options = dict(skip_tokenizer_init=True, disable_log_stats=True)
    with engine(target, dflash(draft), **options) as llm:
        generate(llm, tiny.prompts(5, 6, 7, 8), greedy(12))
    [warning] = warnings(caplog)
    assert warning.endswith(f"vllm-burst doctor {target} {draft}")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(7, 0)] * 3 * WINDOW, 1),
        ([(7, 3)] * 5 * WINDOW + [(7, 0)] * WINDOW, 1),
        (([(3, 0)] * 4 + [(3, 1)]) * WINDOW, 0),
        ([(0, 0)] * WINDOW, 0),
    ],
    ids=["always", "late", "weak", "none verified"],
)
def test_when_it_warns(caplog, steps, expected):
    source = SimpleNamespace(model="a model")
    watch = CollapseWatch(
        SimpleNamespace(target_model_config=source, draft_model_config=source)
    )
    for verified, accepted in steps:
        watch.observe(verified, accepted)
    assert len(warnings(caplog)) == expected
