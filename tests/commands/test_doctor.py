"""The doctor's verdicts, and the whole command."""

import json
import sys

import pytest

from tests.support import SMOLLM2, run, tiny
from tests.support.engines import ON_GPU
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.doctor import BUILT_IN, YOURS, examination, search
from vllm.entrypoints.burst.doctor.diagnosis import ENGINE, FIXED, REFERENCE, Diagnosis
from vllm.entrypoints.burst.doctor.examination import examine, speculation
from vllm.entrypoints.burst.main import main
from vllm.model_executor.drafters.backbone import Backbone
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("downloaded_smollm2")]
GOOD, NEARLY, BAD = (Acceptance(h) for h in [(30, 30, 40), (33, 30, 37), (95, 5, 0)])
SMALL = dict(
    dtype="float32",
    max_model_len=256,
    max_num_seqs=2,
    enforce_eager=True,
    gpu_memory_utilization=0.05,
    kv_cache_memory_bytes=1 << 27,
)


@pytest.mark.parametrize(
    ("verdict", "built_in", "yours"),
    [
        ("healthy", [NEARLY, GOOD], []),
        ("healthy", [GOOD], []),
        ("healthy", [BAD, BAD], [GOOD, GOOD]),
        ("engine", [BAD, GOOD], []),
        ("engine", [GOOD, GOOD], [BAD, GOOD]),
        ("config", [BAD, BAD, GOOD], []),
        ("workload", [GOOD, GOOD], [BAD, BAD]),
        ("target", [BAD, BAD], [BAD, BAD]),
        ("unknown", [BAD], []),
    ],
)
def test_the_verdict(verdict, built_in, yours):
    measured = {
        name: dict(zip([ENGINE, REFERENCE, FIXED], results, strict=False))
        for name, results in [(BUILT_IN, built_in), (YOURS, yours)]
        if results
    }
    diagnosis = Diagnosis.of(measured, [], [])
    assert diagnosis.verdict == verdict and f"Verdict: {verdict}." in str(diagnosis)


def test_files_that_do_not_fit_need_no_engine(target, tmp_path):
    other = examine(EngineArgs(target), str(SHIPPED_DRAFTS["dflash"]), {}, 8)
    assert other.verdict == "target" and "hidden_size" in other.finding
    draft = tiny.save_draft(tmp_path)
    tiny.rewrite(draft, lambda t: {k: v for k, v in t.items() if k != "fc.weight"})
    broken = examine(EngineArgs(target), draft, {}, 8)
    assert broken.verdict == "checkpoint" and "fc.weight" in broken.finding


def test_a_damaged_config_is_a_verdict(target, tmp_path):
    draft = tiny.edit(tiny.save_draft(tmp_path), {"hidden_size": "64"})
    broken = examine(EngineArgs(target), draft, {}, 8)
    assert broken.verdict == "checkpoint" and "'hidden_size'" in broken.finding


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_len": 1 << 20}, "greater than the derived max_model_len"),
        ({"speculative_config": {"speculator_options": {"tree": 1}}}, "tree=1"),
    ],
)
def test_a_bad_flag_is_no_verdict_on_the_draft(target, draft, flags, message):
    with pytest.raises(ValueError, match=message):
        examine(EngineArgs(target, **flags), draft, {}, 8)


def test_the_method_goes_by_the_architecture(target, tmp_path):
    config = {"architectures": ["MuseGlimmerAssistantModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert speculation(EngineArgs(target), str(tmp_path))["method"] == "dflash"


def test_an_engine_that_feeds_the_draft_wrongly(monkeypatch):
    def write_context(backbone, features, *rest, real=Backbone.write_context):
        real(backbone, features.flip(1), *rest)

    def decode_once(*args, real=examination.decode):
        decoded[:] = decoded or real(*args)
        return decoded

    decoded = []
    monkeypatch.setattr(examination, "decode", decode_once)
    monkeypatch.setattr(Backbone, "write_context", write_context)
    monkeypatch.setattr(search, "MOST_FAULTS", 0)
    prompts = {
        BUILT_IN: [ChatRequest.from_text("", "Write a function that adds numbers.")]
    }
    draft = str(SHIPPED_DRAFTS["dflash"])
    case = EngineArgs(SMOLLM2, **SMALL), draft, prompts, 24
    assert examine(*case).verdict == "engine"
    assert examine(*case, with_reference=False).verdict == "unknown"


def test_a_healthy_pair_exits_with_0():
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in SMALL.items() if v is not True]
    pair, size = (SMOLLM2, SHIPPED_DRAFTS["dspark"]), ("--limit=2", "--max-tokens=40")
    result = run("vllm-burst", "doctor", *pair, *size, *flags, "--json")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    found = json.loads(result.stdout)
    assert (found["verdict"], found["fixes"], found["notes"]) == ("healthy", [], [])
    engine, reference = found["acceptance"][BUILT_IN].values()
    # On a GPU the engine's draft is quantized, and the reference's is not.
    assert (ON_GPU or engine == reference) and engine["tokens_a_step"] > 2


def test_any_other_verdict_exits_with_1(target, monkeypatch, capfd):
    # Without --verbose, the command would silence this process's log for good.
    words = ["doctor", target, str(SHIPPED_DRAFTS["dflash"]), "--verbose"]
    monkeypatch.setattr(sys, "argv", ["vllm-burst", *words])
    with pytest.raises(SystemExit, match=r"^1$"):
        main()
    assert "Verdict: target." in capfd.readouterr().out
