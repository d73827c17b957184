from types import SimpleNamespace

import pytest

from vllm import ModelRegistry, platforms
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import burst

PORTABLE = "vllm.platforms.portable.platform.PortablePlatform"


@pytest.fixture
def bare_machine(monkeypatch):
    monkeypatch.setattr(burst.glob, "glob", lambda pattern: [])
    monkeypatch.setattr(platforms, "builtin_platform_plugins", {"cuda": lambda: None})


@pytest.mark.usefixtures("bare_machine")
class TestPlatform:
    def test_is_chosen_where_there_is_no_other(self):
        assert burst.choose_platform() == PORTABLE

    def test_yields_to_a_built_in_one(self):
        platforms.builtin_platform_plugins["cuda"] = lambda: "CudaPlatform"
        assert burst.choose_platform() is None

    def test_yields_to_another_plugin(self, monkeypatch):
        other = SimpleNamespace(module="other", load=lambda: lambda: "OtherPlatform")
        monkeypatch.setattr(burst, "entry_points", lambda group: [other])
        assert burst.choose_platform() is None

    def test_does_not_hide_a_broken_driver(self, monkeypatch):
        monkeypatch.setattr(burst.glob, "glob", lambda pattern: ["/dev/nvidia0"])
        assert burst.choose_platform() is None


def test_another_vllm_is_named_and_left_alone(bare_machine, monkeypatch, caplog):
    monkeypatch.setattr(burst, "version", lambda name: "0.37.0")
    monkeypatch.setattr(ModelRegistry, "register_model", None)
    burst.register()
    assert "needs vLLM 0.36.0, and 0.37.0 is installed" in caplog.text
    assert burst.choose_platform() is None


def test_a_local_build_of_the_base_counts(monkeypatch):
    monkeypatch.setattr(burst, "version", lambda name: "0.36.0+cu129")
    assert burst.base_matches()


@pytest.mark.parametrize(
    ("value", "enabled"), [("", True), ("1", True), ("0", False), (" False\r", False)]
)
def test_the_switch(monkeypatch, value, enabled):
    monkeypatch.setenv("VLLM_BURST", value)
    assert burst.is_enabled() is enabled


def test_an_unclear_switch_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_BURST", "stock")
    with pytest.raises(ValueError, match="VLLM_BURST must be 0 or 1, not 'stock'"):
        burst.register()


@pytest.mark.parametrize(
    ("method", "switch", "reason"),
    [("dflash", "0", "VLLM_BURST is off"), ("ngram", "1", "stock vLLM serves ngram")],
)
def test_an_engine_that_is_not_ours_says_why(
    target, draft, monkeypatch, caplog, method, switch, reason
):
    monkeypatch.setenv("VLLM_BURST", switch)
    spec = dict(method=method, num_speculative_tokens=3)
    spec |= {"model": draft} if method == "dflash" else {}
    EngineArgs(target, speculative_config=spec).create_engine_config()
    assert caplog.text.count(f"vllm-burst is inactive: {reason}") == 1
