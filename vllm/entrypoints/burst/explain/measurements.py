"""Finds the serving benchmark's row that is nearest to an engine."""

import re
from math import log
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.config.burst.methods import (
    BurstBeamConfig,
    BurstConfig,
    BurstDFlashConfig,
    BurstEagle3Config,
    BurstRetrievalConfig,
)
from vllm.entrypoints.burst.explain.cards import Gpu


class Pair(NamedTuple):
    models: str
    # By the requests at a time: our speed over best stock's, greedy and then sampled.
    speedups: dict[int, tuple[float, float]]
    drafter: type[BurstConfig] = BurstDFlashConfig
    host: str = "fast"  # On a slow host's CPU, Python sets the pace of a step.


CARD = "H200"
# A test holds these to benchmarks/results/serving-NAME.json, which the wheel lacks.
PAIRS = {
    "dense": Pair(
        "DFlash with trees at Qwen3-8B's cost",
        {
            1: (1.63, 1.96),
            8: (1.24, 1.70),
            32: (1.25, 1.70),
            64: (1.14, 1.56),
            128: (1.15, 1.23),
        },
    ),
    "chains": Pair(
        "DFlash with chains at Qwen3-8B's cost",
        {
            1: (1.12, 1.25),
            8: (1.10, 1.41),
            32: (1.08, 1.50),
            64: (1.01, 1.37),
            128: (1.01, 1.06),
        },
    ),
    "eagle3": Pair(
        "EAGLE-3 with trees at Qwen3-8B's cost",
        {
            1: (2.03, 1.88),
            8: (1.34, 1.66),
            32: (1.13, 1.72),
            64: (1.14, 1.55),
            128: (1.07, 1.30),
        },
        BurstEagle3Config,
    ),
    "no-draft": Pair(
        "ngram with trees at Qwen3-8B's cost",
        {
            1: (1.55, 1.87),
            8: (1.32, 1.87),
            32: (1.03, 1.55),
            64: (1.11, 1.40),
            128: (1.15, 1.23),
        },
        BurstRetrievalConfig,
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
        host="slow",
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
        host="slow",
    ),
}


class Measurement(NamedTuple):
    pair: str
    concurrency: int
    greedy: float
    sampled: float
    differences: list[str]  # What the explained engine has, and the measured one not.

    def __str__(self) -> str:
        pair = PAIRS[self.pair]
        text = (
            f"Nearest measurement: {self.greedy:.2f}x best stock greedy and "
            f"{self.sampled:.2f}x sampled, with {self.concurrency} at a time.\n"
            f"  That was {pair.models}, on an {CARD} with a {pair.host} host, with "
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
    if isinstance(method, BurstRetrievalConfig):
        pair = "no-draft"
    elif target.is_hybrid:
        pair = "moe" if target.is_moe else "hybrid"
    elif not has_trees:
        pair = "chains"
    else:
        pair = "eagle3" if isinstance(method, BurstBeamConfig) else "dense"
    differences = {
        "experts": target.is_moe and pair != "moe",
        "recurrent layers": target.is_hybrid and pair == "no-draft",
        "latent attention": target.use_mla,
        "another kind of drafter": not isinstance(method, PAIRS[pair].drafter),
        "chains": not has_trees and pair != "chains",
        "several GPUs": config.parallel_config.world_size > 1,
        "another card": not re.search(rf"\b{CARD}\b", card.name),
    }
    speedups = PAIRS[pair].speedups
    load = min(speedups, key=lambda load: abs(log(load / concurrency)))
    found = [name for name, applies in differences.items() if applies]
    return Measurement(pair, load, *speedups[load], found)
