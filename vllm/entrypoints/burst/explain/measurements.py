"""Finds the serving benchmark's row that is nearest to an engine."""

import re
from math import log
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.config.burst.methods import BurstDFlashConfig
from vllm.entrypoints.burst.explain.cards import Gpu


class Pair(NamedTuple):
    models: str
    # By the requests at a time: our speed over best stock's, greedy and then sampled.
    speedups: dict[int, tuple[float, float]]


CARD = "H200"
# A test holds these to benchmarks/results/serving-NAME.json, which the wheel lacks.
PAIRS = {
    "dense": Pair(
        "DFlash with trees at Qwen3-8B's cost",
        {
            1: (1.57, 1.81),
            8: (1.05, 1.55),
            32: (1.17, 1.94),
            64: (1.02, 1.60),
            128: (1.20, 1.57),
        },
    ),
    "chains": Pair(
        "DFlash with chains at Qwen3-8B's cost",
        {
            1: (1.06, 1.22),
            8: (0.90, 1.13),
            32: (1.07, 1.62),
            64: (1.01, 1.53),
            128: (1.17, 1.44),
        },
    ),
    "moe": Pair(
        "DFlash with trees at Qwen3.6-35B-A3B's cost",
        {
            1: (1.52, 1.59),
            8: (2.12, 2.13),
            32: (3.09, 3.19),
            64: (2.40, 2.91),
            128: (1.79, 2.00),
        },
    ),
    "hybrid": Pair(
        "DFlash2 with trees at Qwen3.8-27B's cost",
        {
            1: (1.90, 1.77),
            8: (2.13, 2.07),
            32: (2.20, 2.01),
            64: (1.68, 1.68),
            128: (1.45, 1.48),
        },
    ),
}


class Measurement(NamedTuple):
    pair: str
    concurrency: int
    greedy: float
    sampled: float
    differences: list[str]  # What the explained engine has, and the measured one not.

    def __str__(self) -> str:
        models = PAIRS[self.pair].models
        text = (
            f"Nearest measurement: {self.greedy:.2f}x best stock greedy and "
            f"{self.sampled:.2f}x sampled, with {self.concurrency} at a time.\n"
            f"  That was {models}, on an {CARD} with a slow host, with "
            "short prompts."
        )
        if self.differences:
            text += f"\n  It may not hold with {', '.join(self.differences)}."
        return text + "\n  `vllm-burst eval --compare` measures your own traffic."


def nearest_measurement(
    config: VllmConfig, card: Gpu, has_trees: bool, concurrency: int
) -> Measurement:
    assert config.speculative_config is not None
    target, method = config.model_config, config.speculative_config.speculator_config
    pair = "dense" if has_trees else "chains"
    if target.is_hybrid:
        pair = "moe" if target.is_moe else "hybrid"
    differences = {
        "experts": target.is_moe and pair != "moe",
        "latent attention": target.use_mla,
        "another kind of drafter": not isinstance(method, BurstDFlashConfig),
        "chains": not has_trees and pair != "chains",
        "several GPUs": config.parallel_config.world_size > 1,
        "another card": not re.search(rf"\b{CARD}\b", card.name),
    }
    speedups = PAIRS[pair].speedups
    load = min(speedups, key=lambda load: abs(log(load / concurrency)))
    found = [name for name, applies in differences.items() if applies]
    return Measurement(pair, load, *speedups[load], found)
