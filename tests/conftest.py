import gc
import logging
import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)
os.environ.pop("VLLM_BURST", None)

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import SMOLLM2, tiny
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET, fetch_target
from vllm.platforms import current_platform

# Resolving the platform turns Triton's interpreter on, so it precedes any kernel.
if not current_platform.is_cuda():
    from vllm.platforms.portable.interpreter import prepare_triton

    prepare_triton()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# `make quick` runs these engines too, so that it takes the default step end to end.
QUICK = "test_graphs.py", "test_tiny_target.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The slow files come first, so that both workers end together."""
    ranks = {"users": 0, "engine": 1, "commands": 2, "verifier": 3}
    for item in items:  # These folders start engines.
        if item.path.parent.name in ("users", "engine") and item.path.name not in QUICK:
            item.add_marker("slow")
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
    items.sort(key=lambda item: item.path.name != "test_compile.py")


def pytest_collection_finish():
    """An engine collects garbage a dozen times, mostly walking what imports made.

    Those objects are set aside for good, so vLLM may not set aside an engine's. Without
    a GPU no memory is measured, so only the young objects are collected at all.
    """
    gc.collect()
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None
    if not current_platform.is_cuda():
        gc.collect = lambda generation=1, real=gc.collect: real(min(generation, 1))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("cpu_only") and torch.cuda.is_available():
        pytest.skip("shows nothing more on a GPU")


@pytest.fixture
def caplog(caplog, monkeypatch):
    """vLLM's records never reach the root logger, and it resets its own handlers."""

    def call_handlers(logger, record, real=logging.Logger.callHandlers):
        if logger.name.startswith("vllm."):
            caplog.handler.handle(record)
        else:
            real(logger, record)

    monkeypatch.setattr(logging.Logger, "callHandlers", call_handlers)
    return caplog


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return tiny.save_draft(tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def predictable_pair(tmp_path_factory):
    target = tiny.save_predictable_target(tmp_path_factory.mktemp("target"))
    return target, tiny.save_draft(tmp_path_factory.mktemp("draft"), **tiny.WIDE)


@pytest.fixture(scope="session")
def downloaded_smollm2():
    if SMOLLM2 == SHIPPED_TARGET:
        fetch_target()
