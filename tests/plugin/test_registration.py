import re
import sys
from functools import wraps
from types import SimpleNamespace

import pytest

from tests.support import run
from tests.support.engines import dflash
from vllm import platforms
from vllm.config.burst.options import is_enabled
from vllm.plugins import burst
from vllm.plugins.burst import patches
from vllm.plugins.burst.patching import Patch
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.spec_decode.burst.messages import BurstSpecDecodingStats, StepTimes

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


def test_another_vllm_gets_no_platform(bare_machine, monkeypatch):
    monkeypatch.setattr(burst, "version", lambda name: "0.37.0")
    assert burst.choose_platform() is None


def test_a_local_build_of_the_release_counts(monkeypatch):
    monkeypatch.setattr(burst, "version", lambda name: "0.36.0+cu129")
    assert burst.why_wrong_vllm() is None


@pytest.mark.parametrize("platform", ["Rocm", "XPU", "Cpu", "NPU"])
def test_other_platforms_get_no_patch(platform, monkeypatch):
    other = type(f"{platform}Platform", (), {"is_cuda": lambda _: False})
    monkeypatch.setattr(platforms, "_current_platform", other())
    monkeypatch.delitem(vars(platforms), "current_platform", raising=False)
    monkeypatch.setattr(patches, "install", None)
    burst.register()
    assert burst.why_inactive() == f"it has no kernels for {platform}Platform"


@pytest.mark.slow
@pytest.mark.cpu_only
def test_where_we_are_inactive_stock_takes_a_config_with_our_options(target, draft):
    """It needs a process in which the plugin has never been active."""
    spec = dflash(draft, speculator_options={"verify_budget": 20})
    script = f"""
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.plugins import burst
burst.version = lambda name: "0.37.0"
config = EngineArgs({target!r}, speculative_config={spec!r}).create_engine_config()
method = config.speculative_config.speculator_config
print("RESULT", type(method).__name__, config.num_speculative_tokens)
"""
    result = run(sys.executable, "-c", script)
    assert "RESULT DFlashSpeculatorConfig 7" in result.stdout, result.stderr[-4000:]
    [line] = re.findall("vllm-burst.*", result.stdout + result.stderr)
    assert line.endswith("since it needs vLLM 0.36.0, and 0.37.0 is installed.")


def test_a_patch_goes_on_once_whatever_other_plugins_do():
    class Owner:
        def name(self):
            return "vLLM"

    def wrap_as_another_plugin():
        inner = Owner.name
        Owner.name = wraps(inner)(lambda self: f"other({inner(self)})")

    patch = Patch(Owner, "name", lambda inner, self: f"ours({inner(self)})")
    for _ in range(2):
        wrap_as_another_plugin()
        patch.install()
    assert Owner().name() == "other(ours(other(vLLM)))"


def test_the_front_end_decodes_our_statistics():
    burst.register()
    stats = BurstSpecDecodingStats(
        7, num_lookup_tokens=3, times=StepTimes(1, {"a": 2.0})
    )
    sent = EngineCoreOutputs(scheduler_stats=SchedulerStats(spec_decoding_stats=stats))
    received = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(sent))
    assert received.scheduler_stats.spec_decoding_stats == stats


@pytest.mark.parametrize(
    ("value", "enabled"), [("", True), ("1", True), ("0", False), (" False\r", False)]
)
def test_the_switch(monkeypatch, value, enabled):
    monkeypatch.setenv("VLLM_BURST", value)
    assert is_enabled() is enabled


def test_an_unclear_switch_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_BURST", "stock")
    with pytest.raises(ValueError, match="VLLM_BURST must be 0 or 1, not 'stock'"):
        burst.register()
