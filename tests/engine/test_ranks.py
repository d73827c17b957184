"""Two tensor-parallel ranks under torchrun, each with its own scheduler."""

import sys

import pytest
import torch

from tests.support import run


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_under_torchrun():
    """One pair of processes runs all of on_two_ranks.py, to import vLLM only once."""
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2"
    address = "--standalone", "--local-addr=127.0.0.1"
    tests = "-m", "pytest", "-xq", "-pno:cacheprovider", "tests/engine/on_two_ranks.py"
    result = run(sys.executable, *launcher, *address, *tests)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert result.stdout.count(" passed") == 2
