"""`vllm-burst explain` says what an engine gets, from configs alone."""

import json
import re
import shutil

import pytest

from tests.support import ROOT, hybrids, run
from tests.support.engines import dflash
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.explain import measurements
from vllm.entrypoints.burst.explain.cards import find_card
from vllm.entrypoints.burst.explain.explanation import explain
from vllm.entrypoints.burst.explain.remedies import REMEDIES
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser


@pytest.fixture(scope="module")
def configs(target, draft, tmp_path_factory):
    """These folders have no weights."""
    folders = [tmp_path_factory.mktemp(name) for name in ("target", "draft")]
    for source, folder in zip((target, draft), folders, strict=True):
        shutil.copy(f"{source}/config.json", folder)
    return [str(folder) for folder in folders]


def explained(configs, card, spec=None, **flags):
    spec = dflash(configs[1], 3) | (spec or {})
    flags = EngineArgs(configs[0], speculative_config=spec, **flags)
    return explain(flags, card, 1)


@pytest.mark.parametrize(
    ("card", "flags", "weights", "cause", "remedy"),
    [
        ("H100", {}, "fp8", None, None),
        ("A100", {"tensor_parallel_size": 2}, "original", None, None),
        ("H200", {"kv_cache_dtype": "fp8"}, "fp8", None, None),
        ("B200", {}, "fp8", None, None),
        ("B200", {"attention_backend": "FLEX_ATTENTION"}, "fp8", "FLEX", "TRITON_ATTN"),
        ("B200", {"kv_cache_dtype": "nvfp4"}, "fp8", "nvfp4", "--kv-cache-dtype"),
        ("B200", {"monokernel": True}, "fp8", "monokernel", "--monokernel"),
        ("RTX 5090", {"kv_cache_dtype": "fp8"}, "fp8", None, None),
        ("A100", {"kv_cache_dtype": "fp8"}, "original", None, None),
        ("H100", {"kv_cache_dtype": "fp8_e5m2"}, "fp8", "e5m2", "--kv-cache-dtype"),
        ("H100", {"pipeline_parallel_size": 2}, "fp8", "pipeline", "--tensor-parallel"),
        (
            "H100",
            {"compilation_config": {"cudagraph_mode": "FULL"}},
            "fp8",
            "cudagraph_mode",
            "--compilation-config",
        ),
    ],
)
def test_the_plan_on_each_card(configs, card, flags, weights, cause, remedy):
    platform = type(current_platform)
    result = explained(configs, card, **flags).to_json()
    assert type(current_platform) is platform
    trees, budget = (result["states"][x] for x in ("token_trees", "verify_budget"))
    assert result["states"]["draft_weights"]["value"] == weights
    assert result["measurement"]["pair"] == ("chains" if cause else "dense")
    if cause:
        assert trees["value"] == "off" and "3 drafts" in budget["value"]
        assert cause in trees["cause"] and remedy in trees["remedy"]
    else:
        assert trees["value"] == "on" and "0 to 62" in budget["value"]


@pytest.mark.parametrize(
    ("method", "pair", "differences"),
    [
        ("dflash", "dense", []),
        ("ngram", "no-draft", []),
        ("draft_model", "eagle3", ["another kind of drafter"]),
    ],
)
def test_the_nearest_measurement_follows_the_drafter(
    configs, method, pair, differences
):
    model = {"dflash": configs[1], "draft_model": configs[0]}.get(method)
    spec = dict(method=method, model=model, num_speculative_tokens=3)
    flags = EngineArgs(configs[0], speculative_config=spec)
    found = explain(flags, "H200", 1).to_json()["measurement"]
    assert (found["pair"], found["differences"]) == (pair, differences)


def test_it_says_why_stock_would_serve(configs, monkeypatch):
    monkeypatch.setenv("VLLM_BURST", "0")
    text = str(explained(configs, "H100"))
    assert "stock vLLM serves, since VLLM_BURST is off" in text and "unset" in text


def test_it_says_how_the_measured_engine_differs(predictable_pair, tmp_path):
    configs = hybrids.save(hybrids.qwen3_5_moe, tmp_path), predictable_pair[1]
    text = str(explained(configs, "H100", use_replayssm=True))
    assert "leave out --use-replayssm" in text
    assert "at Qwen3.6-35B-A3B's cost" in text
    assert "may not hold with chains, another card." in text


@pytest.mark.parametrize(("card", "differs"), [("H200", False), ("GH200", True)])
def test_only_the_measured_card_is_the_same(configs, card, differs):
    assert ("another card" in str(explained(configs, card))) == differs


@pytest.mark.slow
def test_the_command(configs):
    target, spec = configs[0], json.dumps({"method": "dflash", "model": configs[1]})
    options = "--card", "nvidia l40s", "--concurrency", "50", "--spec-tokens", "3"
    result = run("vllm-burst", "explain", target, "-sc", spec, *options)
    assert result.returncode == 0, result.stderr
    assert "on L40S: vllm-burst serves, with DFlash and K=3." in result.stdout
    assert "with 64 at a time" in result.stdout


def test_bad_input_is_refused(configs):
    with pytest.raises(ValueError, match="without --speculative-config"):
        explain(EngineArgs(configs[0]), None, 1)
    with pytest.raises(ValueError, match="'MI300X' is not among A100, "):
        find_card("MI300X")


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("rtx5090", "RTX 5090"),
        *((name, name) for name in ("GH200", "GB200", "L40S", "A10")),
    ],
)
def test_a_cards_name(written, name):
    assert find_card(written).name == name


def test_each_remedy_has_its_cause_and_its_flags():
    files = [*ROOT.glob("vllm/config/burst/*.py"), *ROOT.glob("vllm/**/tree/**/*.py")]
    source = "".join(file.read_text() for file in files).replace(
        "{SWITCH}", "VLLM_BURST"
    )
    assert [cause for cause in REMEDIES if cause not in source] == []
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = set(re.findall(r"--[\w-]+", " ".join(REMEDIES.values())))
    assert flags - parser._option_string_actions.keys() == set()


@pytest.mark.parametrize("pair", measurements.PAIRS)
def test_the_measurements_are_the_benchmarks(pair):
    results = json.loads((ROOT / f"benchmarks/results/serving-{pair}.json").read_text())
    speedups = {row["case"]: row["speedup"] for row in results["rows"]}
    assert measurements.CARD in results["device"]
    for load, ours in measurements.PAIRS[pair].speedups.items():
        saved = [speedups[f"concurrency {load}, {x}"] for x in ("greedy", "sampled")]
        assert ours == pytest.approx(saved, abs=0.0051)
