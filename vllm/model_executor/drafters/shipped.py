"""The drafts that come in the wheel. docs/training.md says how they were made."""

import hashlib
import tempfile
from collections import UserDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors.torch import load, save

from vllm import envs
from vllm.transformers_utils.repo_utils import resolve_revision

SHIPPED_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
PREFIX = "burst:"
FOLDERS = {
    name.lower(): Path(__file__).parent / f"checkpoints/SmolLM2-135M-Instruct-{name}"
    for name in ("DFlash", "DFlash2", "DSpark", "EAGLE3")
}
# These are stored without the DFlash backbone that they share.
HEADS = "dflash2", "dspark"


def fetch_target() -> Path:
    """The drafts' target in the hub's cache, where vLLM then finds it by name too.

    Its files are named, since a mirror of the hub may serve them and not list them.
    """
    revision = resolve_revision(SHIPPED_TARGET)
    files = [
        hf_hub_download(SHIPPED_TARGET, n, revision=revision) for n in TARGET_FILES
    ]
    return Path(files[0]).parent


def with_backbone(head: Path, backbone: Path = FOLDERS["dflash"]) -> Path:
    """A whole checkpoint in vLLM's cache, of a head and the draft it was trained on."""
    config = (head / "config.json").read_bytes()
    shared = (backbone / "model.safetensors").read_bytes()
    own = (head / "head.safetensors").read_bytes()
    digest = hashlib.sha256(config + shared + own).hexdigest()[:16]
    folder = Path(envs.VLLM_CACHE_ROOT, "burst", f"{head.name}-{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    if not (file := folder / "model.safetensors").exists():
        _write_whole(file, save(load(shared) | load(own), {"format": "pt"}))
    if not (file := folder / "config.json").exists():
        _write_whole(file, config)
    return folder


def _write_whole(file: Path, data: bytes) -> None:
    """Another process may be reading, so the file appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=file.parent.parent) as scratch:
        Path(scratch, file.name).write_bytes(data)
        Path(scratch, file.name).replace(file)


class _Drafts(UserDict[str, Path]):
    def __getitem__(self, name: str) -> Path:
        return with_backbone(FOLDERS[name]) if name in HEADS else FOLDERS[name]


# By drafter: a folder to give as the speculative config's "model".
SHIPPED_DRAFTS: Mapping[str, Path] = _Drafts(FOLDERS)


def shipped_config(name: str) -> dict[str, Any]:
    """The speculative config of a shipped draft. To vLLM, DFlash2 is "dflash" too."""
    return {
        "method": "dflash" if name == "dflash2" else name,
        "model": str(SHIPPED_DRAFTS[name]),
        "num_speculative_tokens": 5 if name == "eagle3" else 7,
    }


def find_draft(model: str) -> str:
    """Give the folder for a name such as "burst:dflash". Other names stay."""
    if not model.startswith(PREFIX):
        return model
    if (name := model.removeprefix(PREFIX)) not in FOLDERS:
        known = ", ".join(PREFIX + name for name in FOLDERS)
        raise ValueError(f"There is no draft {model!r}. The shipped ones are {known}.")
    return str(SHIPPED_DRAFTS[name])
