"""Finds the serving benchmark's row that is nearest to an engine."""

from math import log
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.config.burst.methods import BurstDFlashConfig
from vllm.entrypoints.burst.explain.cards import Gpu

CARD = "H100"


class Pair(NamedTuple):
    models: str
    baseline: str
    # By the requests at a time: our speed over the baseline's, greedy and then sampled.
    speedups: dict[int, tuple[float, float]]


# A test holds these to benchmarks/results/serving-NAME.json, which the wheel lacks.
PAIRS = {
    "dense": Pair(
        "DFlash with trees at Qwen3-8B's cost",
        "best stock",
        {
            1: (1.68, 1.83),
            8: (1.30, 1.66),
            32: (1.17, 1.58),
            64: (1.16, 1.67),
            128: (1.15, 1.33),
        },
    ),
    "hybrid": Pair(
        "DFlash2 with trees at Qwen3.8-27B's cost",
        "stock with --use-replayssm",
        {
            1: (1.80, 1.67),
            8: (1.80, 1.97),
            32: (1.91, 1.87),
            64: (1.59, 1.75),
            128: (1.30, 1.65),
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
        pair = PAIRS[self.pair]
        text = (
            f"Nearest measurement: {self.greedy:.2f}x {pair.baseline} greedy and "
            f"{self.sampled:.2f}x sampled, with {self.concurrency} at a time.\n"
            f"  That was {pair.models}, on an {CARD} with a slow host, with short "
            "prompts."
        )
        if self.differences:
            text += f"\n  It may not hold with {', '.join(self.differences)}."
        return text + "\n  `vllm-burst eval --compare` measures your own traffic."


def nearest_measurement(
    config: VllmConfig, card: Gpu, has_trees: bool, concurrency: int
) -> Measurement:
    assert config.speculative_config is not None
    target, method = config.model_config, config.speculative_config.speculator_config
    differences = {
        "experts": target.is_moe,
        "latent attention": target.use_mla,
        "another kind of drafter": not isinstance(method, BurstDFlashConfig),
        "chains": not has_trees,
        "several GPUs": config.parallel_config.world_size > 1,
        "another card": CARD not in card.name,
    }
    pair = "hybrid" if target.is_hybrid else "dense"
    speedups = PAIRS[pair].speedups
    load = min(speedups, key=lambda load: abs(log(load / concurrency)))
    found = [name for name, applies in differences.items() if applies]
    return Measurement(pair, load, *speedups[load], found)
