"""Builds csrc/ where nvcc and CMake are on the PATH. The rest is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder = self.build_temp
        self.spawn(["cmake", "-S", ".", "-B", folder, "-DCMAKE_BUILD_TYPE=Release"])
        self.spawn(["cmake", "--build", folder, "--parallel"])
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(folder, "libburst.so"), library)


# Optional, so that a compiler which fails leaves the Triton kernels.
LIBRARY = Extension(
    "vllm.model_executor.kernels.burst.libburst", [], optional=True, py_limited_api=True
)
setup(
    ext_modules=[LIBRARY] if shutil.which("nvcc") and shutil.which("cmake") else [],
    cmdclass={"build_ext": BuildWithCMake},
)
