"""Installed outside the checkout, beside a vLLM of its own."""

import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, run

PROMPT = "Tom has 3 boxes of 12 eggs and breaks 5. How many eggs are left?"
DEMO = "demo", "--method", "dflash", "--prompt", PROMPT, "--max-tokens", "32"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


class Environment:
    """A virtual environment of links to this one's packages, without this project."""

    def __init__(self, home):
        venv.create(home, symlinks=True)
        self.home = home
        [self.site] = home.glob("lib/python*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.name == "vllm":
                shutil.copytree(entry, self.site / "vllm", copy_function=self._link)
            elif "vllm_burst" not in entry.name:
                self._link(entry, self.site / entry.name)

    @staticmethod
    def _link(source, destination):
        Path(destination).symlink_to(source)

    def run(self, program, *arguments):
        return succeed(self.home / "bin" / program, *arguments, cwd=self.home)

    def pip(self, *arguments):
        self.run("python", "-m", "pip", *arguments)

    def missing_files(self, checkout):
        """Returns the checkout's files under vllm/ that were not installed."""
        names = succeed("git", "-C", checkout, "ls-files", "vllm").splitlines()
        assert any(name.endswith(".safetensors") for name in names)
        return [name for name in names if not (self.site / name).is_file()]

    def vllm_files(self):
        """Returns each file, with whether it is still the link to vLLM's own."""
        paths = (self.site / "vllm").rglob("*")
        return {p: p.is_symlink() for p in paths if "__pycache__" not in p.parts}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("vllm", "csrc"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so")
        )
    build = "pyproject.toml", "setup.py", "CMakeLists.txt", "MANIFEST.in"
    for name in (*build, "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        succeed(*git, *command)
    return folder


@pytest.mark.slow
@pytest.mark.cpu_only
def test_from_a_wheel_and_uninstalled_again(checkout, tmp_path):
    """It is built with no compiler to be found."""
    wheel = sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, checkout
    succeed(*wheel, PATH=str(tmp_path))
    environment = Environment(tmp_path / "venv")
    before = environment.vllm_files()
    environment.pip("install", *OFFLINE, *tmp_path.glob("*.whl"))
    assert environment.vllm_files().items() > before.items()
    assert environment.missing_files(checkout) == []

    text = environment.run("vllm-burst", *DEMO)
    assert text.startswith("\nText [like this] came from the draft.")
    reply, _, summary = text.partition(f"> {PROMPT}\n")[2].partition("\n\nTokens a")
    assert "eggs" in reply and "[" in reply
    length, speedup, fast, plain = map(float, re.findall(r"\d+\.\d+", summary))
    assert length > 1.5
    # The rates are printed to 0.1, and their ratio to 0.01.
    assert (fast - 0.05) / (plain + 0.05) - 0.005 <= speedup
    assert (plain - 0.05) * (speedup - 0.005) <= fast + 0.05
    assert re.search(r"Identical text: yes\nServed by: +vllm-burst on \w+\n$", summary)

    environment.pip("uninstall", "--yes", "vllm-burst")
    assert environment.vllm_files() == before
    environment.run("python", "-c", "from vllm import LLM")


@pytest.mark.slow
@pytest.mark.cpu_only
def test_from_a_git_url_with_a_compiler_that_fails(checkout, tmp_path, monkeypatch):
    (tmp_path / "nvcc").symlink_to(shutil.which("false"))
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    environment = Environment(tmp_path / "venv")
    environment.pip("install", *OFFLINE, f"git+{checkout.as_uri()}")
    assert not list(environment.site.glob("vllm/model_executor/kernels/burst/*.so"))
    assert environment.missing_files(checkout) == []
    assert "--no-reference" in environment.run("vllm-burst", "doctor", "--help")


@pytest.mark.cpu_only
def test_shipped_weights_stay_small():
    weights = list((ROOT / "vllm").rglob("*.safetensors"))
    assert 0 < sum(path.stat().st_size for path in weights) < 30 * 2**20
