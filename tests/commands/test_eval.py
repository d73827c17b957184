"""`vllm-burst eval` with engines of its own, on a tiny pair."""

import json
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import run, tiny, user_environment
from tests.support.engines import DTYPE, dflash
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.evaluate.offline import plan_engines
from vllm.entrypoints.burst.evaluate.results import Reply, Results, Run, Setup
from vllm.entrypoints.burst.evaluate.tables import summary
from vllm.entrypoints.burst.evaluate.tasks import Task

SMALL = (
    *(f"--dtype={DTYPE}", "--max-model-len=256", "--max-num-seqs=4", "--enforce-eager"),
    *("--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={1 << 26}"),
)


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    """Each token is its own number."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("eval") / "model")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(tiny.VOCAB)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def command(model, folder, prompts):
    (file := folder / "prompts.txt").write_text(
        "\n".join(f"{n} 2 3" for n in range(prompts))
    )
    flags = f"--model={model}", "--max-tokens=6", f"--out={folder}", *SMALL
    return ["vllm-burst", "eval", str(file), *flags]


def test_plain_stock_and_ours_give_the_same_replies(model, draft, tmp_path):
    spec = "--speculative-config", json.dumps(dflash(draft, 3))
    flags = "--compare", "--concurrency=2,1", "--verbose"
    result = run(*command(model, tmp_path, 3), *spec, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count(" is active: DFlash") == 1
    saved = json.loads((tmp_path / "results.json").read_text())
    assert result.stdout == summary(saved) + "\n"
    assert [(each["setup"], each["concurrency"]) for each in saved["runs"]] == [
        (setup, load)
        for setup in ("plain", "stock, K=3", "vllm-burst, K=3")
        for load in (1, 2)
    ]
    for each in saved["runs"]:
        assert (each["identical"], each["tokens"]) == (1, 18)
        assert (each["acceptance"] is None) == (each["setup"] == "plain")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_keeps_what_it_had(model, tmp_path):
    replies = tmp_path / "replies.jsonl"
    with subprocess.Popen(
        [*command(model, tmp_path, 5000), "--concurrency=1"],
        env=user_environment(),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        while process.poll() is None and not replies.exists():
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        assert "The run stopped before its end." in process.communicate(timeout=120)[0]
    saved = json.loads((tmp_path / "results.json").read_text())
    assert process.returncode == 130 and not saved["complete"]
    assert 0 < saved["runs"][0]["replies"] < 5000
    with pytest.raises(ValueError, match="already holds results"):
        Results(tmp_path, Task("again", []), {})


def test_a_sweep_runs_a_lowered_k_once(model, draft):
    arguments = EngineArgs(model, speculative_config=dflash(draft))
    labels = [each.setup.label for each in plan_engines(arguments, [3, 7, 9], False)]
    assert labels == ["plain", "vllm-burst, K=3", "vllm-burst, K=7"]


def test_the_figures_and_the_advice(tmp_path):
    ask = [{"role": "user", "content": "?"}]
    prompts = [
        ChatRequest("", ask, category="sums", answer="4"),
        ChatRequest("", ask, category="a\x1b[2J", answer="5"),
    ]
    results = Results(tmp_path, Task("rows", prompts), {"temperature": 0})
    spec = dflash("it's", 2)
    for setup, load, seconds, texts in [
        (Setup("plain", "m"), 1, 4, ["4", "6"]),
        (Setup("stock", "m", spec), 1, 1, ["4", "6"]),
        (Setup("vllm-burst", "m", spec), 1, 2, ["4", "no"]),
        (Setup("plain", "m"), 8, 1, ["4", "6"]),
        (Setup("vllm-burst", "m", spec), 8, 2, ["4", "6"]),
    ]:
        each = Run(setup, load)
        for index, histogram in enumerate([(1, 0, 1), (1, 1, 0)]):
            acceptance = setup.speculative_config and Acceptance(histogram)
            results.add(each, index, Reply(texts[index], 5, 0.1, 0.5, acceptance))
        each.seconds = seconds
    results.complete = True
    saved = results.save()
    ours = saved["runs"][2]
    keys = "accuracy", "invalid", "identical", "tokens_a_second", "speedup"
    assert [ours[key] for key in keys] == [0.5, 0.5, 0.5, 5, 2]
    assert ours["latency_ms"]["later_token"]["p50"] == 100
    assert ours["acceptance"] == dict(
        steps=4, tokens_a_step=1.75, by_position=[0.5, 0.25]
    )
    assert ours["acceptance_by_category"]["sums"]["tokens_a_step"] == 2
    *_, advice, _, last = (text := summary(saved)).split("\n")
    assert json.loads(shlex.split(advice)[1]) == spec and "\x1b" not in text
    assert last.startswith("Fastest with 8 at a time: plain decoding")
