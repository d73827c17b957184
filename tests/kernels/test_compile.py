import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("architecture", ["90", "100", "120"])
def test_every_kernel_compiles(architecture):
    environment = {**os.environ, "VLLM_PLUGINS": "", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TRITON_INTERPRET", None)
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_all", architecture],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    source = "".join(path.read_text() for path in (ROOT / "vllm").rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source))
    assert set(re.findall(r"compiled (\w+)", result.stdout)) == kernels != set()
