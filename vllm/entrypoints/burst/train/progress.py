"""How far training has come, and the saved weights that go with it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vllm.entrypoints.burst.train.workspace import replacing


@dataclass
class Progress:
    num_steps: int = 0
    num_anchors: int = 0
    seconds: float = 0.0
    learning_rate: float = 0.0
    minutes: float = 0.0
    is_finished: bool = False
    # Each point has the three counts above, and the results on the validation replies.
    curve: list[dict[str, float]] = field(default_factory=list)

    @classmethod
    def load(cls, file: Path) -> Self:
        if not file.exists():
            return cls()
        with safe_open(file, "pt") as saved:
            return cls(**json.loads(saved.metadata()["progress"]))

    def save(self, file: Path, weights: Mapping[str, torch.Tensor]) -> None:
        """The two share a file, so that no crash can leave them out of step."""
        with replacing(file) as partial:
            save_file({**weights}, partial, {"progress": json.dumps(asdict(self))})

    def add_point(self, loss: float, acceptance_length: float) -> None:
        self.curve.append(
            {
                "num_steps": self.num_steps,
                "num_anchors": self.num_anchors,
                "seconds": round(self.seconds, 1),
                "loss": round(loss, 4),
                "acceptance_length": round(acceptance_length, 4),
            }
        )

    @property
    def merit(self) -> tuple[float, ...]:
        """It ranks weights by their last point. The loss settles a tie."""
        last = self.curve[-1] if self.curve else None
        return (last["acceptance_length"], -last["loss"]) if last else ()
