import re
import shutil
import sys

import pytest
import triton

from tests.support import ROOT, run
from vllm.model_executor.kernels.burst import native


@pytest.mark.parametrize("architecture", ["90", "100", "120"])
def test_every_kernel_compiles(architecture):
    command = sys.executable, "-m", "tests.kernels.compile_all", architecture
    result = run(*command, VLLM_PLUGINS="", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr[-4000:]
    source = "".join(path.read_text() for path in (ROOT / "vllm").rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source))
    assert set(re.findall(r"compiled (\w+)", result.stdout)) == kernels != set()


@pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake"
)
def test_the_install_built_the_cuda_kernels_for_each_card():
    """A failed build does not fail an install."""
    native.open_library(native.FILE)
    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    listing = run(cuobjdump, "--list-text", native.FILE).stdout
    for name in "block_gemm", "gate_up", "down", "fp8_gate_up", "fp8_down":
        cards = re.findall(rf"\d{name}_kernel.*\.sm_(\d+)\.", listing)
        assert set(cards) == {"90", "100", "120"}
