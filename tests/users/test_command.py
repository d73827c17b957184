import json
import logging
import os
import sys

import pytest

from tests.support import run
from vllm.entrypoints.burst.main import main
from vllm.entrypoints.burst.timed_run import Job, Run
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS, SHIPPED_TARGET

pytestmark = pytest.mark.usefixtures("downloaded_smollm2")


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs vllm-burst in this process. Returns its status, output and errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["vllm-burst", *arguments])
        stdout = os.dup(1)
        try:
            with pytest.raises(SystemExit) as stop:
                main()
        finally:  # The command redirects standard output, and silences the log.
            os.dup2(stdout, 1)
            os.close(stdout)
            logging.disable(logging.NOTSET)
        return stop.value.code, *capfd.readouterr()

    return call


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--target", "./absent"], "--target './absent'"),
        (["demo", "--max-tokens", "0"], "'0' is not a whole number above 0"),
        (["demo", "--method", "eagle"], "invalid choice: 'eagle'"),
        (["demo", "--prompt", "word " * 9000], "not fit the model's context of 8192"),
        (["eval", "absent"], "'absent' is not gsm8k, speed-bench or a file"),
        (["eval", "gsm8k", "--url=x", "--dtype=half"], "--dtype needs an engine of"),
        (["eval", "absent", "--url=x", "--max_tokens=5"], "'absent' is not gsm8k"),
        (["explain", SHIPPED_TARGET, "-tp", "2"], "vllm-burst: Total number of att"),
        (["eval", "gsm8k", "--k=3,x"], "'x' is not a whole number"),
        (["doctor", "a", "b", "--data=absent.txt"], "absent.txt"),
    ],
    ids=[
        *("target", "no tokens", "method", "long", "task", "URL"),
        *("underscores", "config", "list", "data"),
    ],
)
def test_bad_arguments_are_named(command, arguments, message):
    status, output, errors = command(*arguments, "--json")
    assert status and output == ""
    assert message in errors and "Traceback" not in errors


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_refusal_ends_the_process_with_no_output():
    result = run("vllm-burst", "demo", "--json", "--prompt", " ")
    assert result.returncode != 0 and result.stdout == ""
    assert "the prompt is empty" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.cpu_only
@pytest.mark.parametrize("last", [7, 8], ids=["same text", "other text"])
def test_the_demo_reports_what_its_two_engines_did(command, monkeypatch, last):
    fast = Run([[[5, 6, 7]]], 0.4, 3.0, "vllm-burst on cpu")
    plain = Run([[[token] for token in (5, 6, last)]], 1.0, 1.0, "plain")
    monkeypatch.setattr(Job, "run", lambda job, spec: fast if spec else plain)
    status, output, _ = command("demo", "--method=dflash", "--prompt=Hi", "--json")
    assert not status and list(json.loads(output).items()) == [
        ("target", SHIPPED_TARGET),
        ("draft", str(SHIPPED_DRAFTS["dflash"])),
        ("acceptance_length", 3),
        ("speedup", 2.5),
        ("identical", last == 7),
    ]


@pytest.mark.slow
def test_the_offline_example():
    result = run(sys.executable, "examples/offline.py")
    assert "is active: DFlash drafter" in result.stdout, result.stderr[-4000:]
    assert "Paris" in result.stdout
