"""Tests get the installed CUDA kernels on a GPU, and else a build for the CPU."""

import fcntl
import hashlib
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support import DEVICE, ROOT
from vllm.model_executor.kernels.burst import native

BUILDS = ROOT / "build/host"
FLAGS = "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"


def build_once(arguments, inputs, source=""):
    """Returns the library that g++ makes, which is kept until an input changes.

    `inputs` are the files that it reads, and `source` is its standard input.
    """
    command = ["g++", *FLAGS, *map(str, arguments)]
    key = hashlib.sha256(repr((command, source)).encode())
    key.update(subprocess.check_output(["g++", "--version"]))
    for file in sorted(inputs):
        key.update(file.read_bytes())
    BUILDS.mkdir(parents=True, exist_ok=True)
    library = BUILDS / f"{key.hexdigest()[:16]}.so"
    with open(BUILDS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker may be building it.
        if not library.exists():
            unfinished = library.with_suffix(".part")
            command += ["-o", unfinished]
            subprocess.run(command, input=source, text=True, check=True)
            unfinished.rename(library)
    return library


@cache
def built_for_host():
    here, sources = Path(__file__).parent, sorted(ROOT.glob("csrc/*.cu"))
    # A misaligned load would stop a GPU too.
    flags = ["-std=c++20", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += ["-I", here, "-xc++", *(file for file in sources if file.stem != "card")]
    inputs = [*ROOT.glob("csrc/*.cu*"), here / "hardware.cuh"]
    return native.open_library(build_once(flags, inputs))


@pytest.fixture
def cuda_kernels(monkeypatch):
    if DEVICE.type == "cuda":
        if not native.library(DEVICE):
            pytest.skip("installed without nvcc")
    elif shutil.which("g++"):
        monkeypatch.setattr(native, "library", lambda device: built_for_host())
    else:
        pytest.skip("needs g++")
