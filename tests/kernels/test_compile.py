import re
import shutil
import subprocess
import sys

import pytest
import triton

from tests.support import ROOT, run, user_environment
from vllm.model_executor.kernels.burst import native

ARCHITECTURES = "80", "90", "100", "120"
# The kernels in these folders are compiled for sm_80 too, unless they need FP8.
ON_AMPERE = "kernels/burst", "burst/verify", "drafting/select_path"
ON_AMPERE += "backends/burst", "burst/tree"
NEEDS_FP8 = {"_block_gemm_kernel"}


def kernels_in(*folders):
    files = (file for name in folders for file in ROOT.glob(f"vllm/**/{name}/**/*.py"))
    source = "".join(file.read_text() for file in files)
    return set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_every_kernel_compiles():
    """One process compiles for all architectures, since its imports take seconds."""
    command = sys.executable, "-m", "tests.kernels.compile_all", *ARCHITECTURES
    variables = user_environment() | dict(VLLM_PLUGINS="", CUDA_VISIBLE_DEVICES="")
    result = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=1800
    )
    assert result.returncode == 0, result.stdout[-200:] + result.stderr[-4000:]
    ampere, *later = (
        set(re.findall(rf"compiled {name} (\w+)", result.stdout))
        for name in ARCHITECTURES
    )
    assert ampere >= kernels_in(*ON_AMPERE) - NEEDS_FP8 != set()
    assert later == [kernels_in(".")] * 3


@pytest.mark.cpu_only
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
