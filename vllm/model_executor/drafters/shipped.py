"""The drafts that come in the wheel. docs/training.md says how they were made."""

from pathlib import Path

SHIPPED_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By method: a folder to give as the speculative config's "model".
SHIPPED_DRAFTS = {
    "dflash": Path(__file__).parent / "checkpoints" / "SmolLM2-135M-Instruct-DFlash",
}
