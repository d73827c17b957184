"""The CUDA kernels: the installed ones on a GPU, and else a build for the CPU."""

import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support import DEVICE, ROOT
from vllm.model_executor.kernels.burst import native


@cache
def built_for_host():
    flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"]
    # A misaligned load would stop a GPU too.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += ["-I", Path(__file__).parent, "-xc++"]
    sources = [file for file in ROOT.glob("csrc/*.cu") if file.stem != "card"]
    with TemporaryDirectory() as folder:
        file = Path(folder, "lib.so")
        subprocess.run(["g++", *flags, *sources, "-o", file], check=True)
        return native.open_library(file)


@pytest.fixture
def cuda_kernels(monkeypatch):
    if DEVICE.type == "cuda":
        if not native.library(DEVICE):
            pytest.skip("installed without nvcc")
    elif shutil.which("g++"):
        monkeypatch.setattr(native, "library", lambda device: built_for_host())
    else:
        pytest.skip("needs g++")
