"""`vllm-burst eval` with engines of its own, on a tiny pair."""

import json
import shutil
import signal
import subprocess
import time
from argparse import Namespace
from importlib.metadata import version
from types import SimpleNamespace

import huggingface_hub
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import run, tiny, user_environment
from tests.support.engines import DTYPE, dflash
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.evaluate.measure import Load, keep_servable
from vllm.entrypoints.burst.evaluate.offline import engine_arguments, plan_engines
from vllm.entrypoints.burst.evaluate.results import Results
from vllm.entrypoints.burst.evaluate.sampling import Sampling
from vllm.entrypoints.burst.evaluate.tables import summary
from vllm.entrypoints.burst.evaluate.tasks import Task
from vllm.entrypoints.burst.prompt_file import BadRows
from vllm.entrypoints.burst.row_formats import parse_row
from vllm.model_executor.drafters.shipped import shipped_config
from vllm.renderers import renderer_from_config

SMALL = (
    *(f"--dtype={DTYPE}", "--max-model-len=256", "--max-num-seqs=4", "--enforce-eager"),
    *("--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={1 << 26}"),
)
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.content }} {% endfor %}"
)
MODEL_DEFAULTS = dict(temperature=0.9, top_k=5, repetition_penalty=1.5)


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    """Each token is its own number."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("eval") / "model")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(tiny.VOCAB)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=TEMPLATE
    ).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(MODEL_DEFAULTS))
    return str(folder)


def command(model, folder, prompts):
    (file := folder / "prompts.txt").write_text(
        "\n".join(f"{n} 2 3" for n in range(prompts))
    )
    flags = f"--model={model}", "--max-tokens=6", f"--out={folder}", *SMALL
    return ["vllm-burst", "eval", str(file), *flags]


@pytest.mark.slow
def test_plain_stock_and_ours_give_the_same_replies(model, draft, tmp_path):
    # A GPU's own budget would soon stop using this random draft.
    config = dflash(draft, 3, speculator_options={"verify_budget": 3})
    spec = "--speculative-config", json.dumps(config)
    flags = "--compare", "--concurrency=2,1", "--verbose", "--repeats=2", "--warm-ups=0"
    flags += ("--hf-token=secret",)
    result = run(*command(model, tmp_path, 2), *spec, *flags)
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
        assert (each["identical"], each["tokens"], each["cut_off"]) == (1, 12, 2)
        assert len(each["tokens_a_second_by_pass"]) == 2
        assert (each["acceptance"] is None) == (each["setup"] == "plain")
    host, sampling = saved["environment"], saved["sampling"]
    assert host["engine_flags"]["max_num_seqs"] == 4 and "secret" not in str(host)
    assert host["device"] and host["versions"]["vllm"] == version("vllm")
    assert (sampling["temperature"], sampling["repetition_penalty"]) == (0, 1.5)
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
        Results(tmp_path, Task("again", []), Sampling())


def test_a_sweep_runs_a_lowered_k_once(model, draft):
    arguments = EngineArgs(model, speculative_config=dflash(draft))
    labels = [each.setup.label for each in plan_engines(arguments, [3, 7, 9], False)]
    assert labels == ["plain", "vllm-burst, K=3", "vllm-burst, K=7"]


def test_both_sides_default_to_the_drafts_trained_block(model, draft):
    spec = {"method": "dflash", "model": str(draft)}
    planned = plan_engines(EngineArgs(model, speculative_config=spec), None, True)
    assert [each.setup.label for each in planned[1:]] == [
        "stock, K=7",
        "vllm-burst, K=7",
    ]


@pytest.mark.parametrize("method", [None, "dspark"])
def test_no_model_means_the_shipped_pair_even_offline(
    downloaded_smollm2, monkeypatch, method
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    arguments = engine_arguments(Namespace(model=None, spec_method=method))
    [engine] = plan_engines(arguments, None, False)
    assert "SmolLM2-135M-Instruct" in engine.setup.model
    assert engine.setup.speculative_config == shipped_config(method or "dflash")


def test_an_engine_gets_the_whole_request_over_the_models_defaults(model):
    [engine] = plan_engines(EngineArgs(model, max_model_len=32), None, False)
    engine.llm = SimpleNamespace(renderer=renderer_from_config(engine.config))
    row = dict(
        tools=[{"name": "7"}],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "1 2"}]},
            {"role": "assistant", "content": "3"},
            {"role": "user", "content": "4"},
        ],
        top_p=0.5,
        temperature=0.7,
        max_tokens=8,
    )
    request = Sampling({"presence_penalty": 0.25}).apply(parse_row("line 3", row))
    [(prompt, params)] = engine._prepare(load := Load([request], 1))
    assert prompt["prompt_token_ids"] == [7, 1, 2, 3, 4]
    assert prompt["cache_salt"] == load.cache_salt
    assert (params.temperature, params.top_p, params.max_tokens) == (0.7, 0.5, 8)
    assert (params.top_k, params.repetition_penalty) == (5, 1.5)
    assert (params.presence_penalty, params.seed) == (0.25, None)


def test_requests_that_cannot_be_served_are_bad_rows(model, tmp_path):
    [engine] = plan_engines(EngineArgs(model, max_model_len=32), None, False)
    schema = {"name": "a", "schema": {"type": "nonsense"}}
    rows = [
        dict(prompt="1 " * 30),
        dict(prompt="1", top_p=2),
        dict(prompt="1", logit_bias={str(tiny.VOCAB): 1}),
        dict(prompt="1", response_format=dict(type="json_schema", json_schema=schema)),
        dict(prompt="2"),
    ]
    prompts = [parse_row(f"line {n}", row) for n, row in enumerate(rows)]
    results = Results(tmp_path, Task("log", prompts), Sampling({"max_tokens": 8}))
    with pytest.raises(ValueError, match=r"line 0: a prompt of 30 .* --skip-bad-rows"):
        keep_servable(engine, results, BadRows())
    keep_servable(engine, results, BadRows(True))
    assert results.task == Task("log", prompts[-1:], 4)
