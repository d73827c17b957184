import sys

import pytest

from tests.support import run

pytestmark = pytest.mark.usefixtures("downloaded_smollm2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", " "], "the prompt is empty"),
        (["--max-tokens", "0"], "'0' is not a whole number above 0"),
        (["--method", "eagle"], "invalid choice: 'eagle'"),
        (["--prompt", "word " * 9000], "do not fit the model's context of 8192"),
        (["--target", "./absent"], "--target './absent'"),
    ],
    ids=["empty prompt", "no tokens", "method", "long prompt", "target"],
)
def test_bad_arguments_are_named(arguments, message):
    result = run("vllm-burst", "demo", "--json", *arguments)
    assert result.returncode != 0 and result.stdout == ""
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "absent"], "'absent' is not gsm8k, speed-bench or a file"),
        (["eval", "gsm8k", "--url=x", "--dtype=half"], "--dtype needs an engine of"),
        (["eval", "gsm8k", "--k=3,x"], "'x' is not a whole number"),
        (["doctor", "a", "b", "--data=absent.txt"], "absent.txt"),
    ],
    ids=["task", "flag with a URL", "list", "data"],
)
def test_the_other_commands_name_them_too(arguments, message):
    result = run("vllm-burst", *arguments)
    assert result.returncode != 0 and result.stdout == ""
    assert message in result.stderr and "Traceback" not in result.stderr


def test_the_offline_example():
    result = run(sys.executable, "examples/offline.py")
    assert "is active: DFlash drafter" in result.stdout, result.stderr[-4000:]
    assert "Paris" in result.stdout
