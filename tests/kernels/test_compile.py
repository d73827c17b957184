import re
import sys

import pytest

from tests.support import ROOT, run


@pytest.mark.parametrize("architecture", ["90", "100", "120"])
def test_every_kernel_compiles(architecture):
    command = sys.executable, "-m", "tests.kernels.compile_all", architecture
    result = run(*command, VLLM_PLUGINS="", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr[-4000:]
    source = "".join(path.read_text() for path in (ROOT / "vllm").rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source))
    assert set(re.findall(r"compiled (\w+)", result.stdout)) == kernels != set()
