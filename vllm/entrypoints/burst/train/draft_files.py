"""Reads the checkpoint that training starts from, and writes the one that it makes."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from vllm.model_executor.drafters.checkpoint import MASK_FILE, safetensors_files
from vllm.model_executor.drafters.description import check_saved_config
from vllm.model_executor.drafters.shipped import find_draft

CONFIG, WEIGHTS = "config.json", "model.safetensors"
# A draft keeps these files as they are. A config may name code that lies beside it.
SIDE_FILES = MASK_FILE, "*.py", "LICENSE*"
WEIGHT_FILES = "*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*"


def fetch_draft(name: str, revision: str | None, downloads: str | None) -> Path:
    folder = Path(find_draft(name))
    if not folder.is_dir():
        if folder.is_absolute() or name.count("/") != 1 or name.startswith("."):
            raise ValueError(f"--draft {name} is not a folder.")
        wanted = [CONFIG, *SIDE_FILES, *WEIGHT_FILES]
        folder = Path(
            snapshot_download(
                name, revision=revision, cache_dir=downloads, allow_patterns=wanted
            )
        )
    if not (folder / CONFIG).is_file():
        raise ValueError(f"--draft {name} has no {CONFIG}.")
    check_saved_config(str(folder))
    return folder.resolve()


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / CONFIG).read_bytes())


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Give every tensor, under the name that it was saved with."""
    parts = [load_file(file) for file in safetensors_files(folder)] or [
        torch.load(file, "cpu", weights_only=True, mmap=True)
        for file in sorted(folder.glob("pytorch_model*.bin"))
    ]
    if not parts:
        raise ValueError(f"The draft's folder {folder} has no {WEIGHTS}.")
    return {name: tensor for part in parts for name, tensor in part.items()}


def write_trained(
    folder: Path,
    config: Mapping[str, Any],
    trained: Mapping[str, torch.Tensor],
    original: Path | None,
    public_name: Callable[[str], str],
) -> None:
    """Lay `trained` over the original's tensors, which keep the names that they had."""
    _start_from(folder, original, *SIDE_FILES)
    saved = read_weights(original) if original else {}
    names = {public_name(name): name for name in saved}
    tensors = saved | {names.get(name, name): x for name, x in trained.items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    # safetensors makes a file that only its owner can read.
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)


def write_original(folder: Path, original: Path) -> None:
    _start_from(folder, original, CONFIG, *SIDE_FILES, *WEIGHT_FILES)


def _start_from(folder: Path, original: Path | None, *patterns: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for pattern in patterns:
        for file in original.glob(pattern) if original else ():
            shutil.copyfile(file, folder / file.name)
