"""Finds the serving benchmark's row that is nearest to an engine."""

from math import log
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.config.burst.methods import BurstDFlashConfig
from vllm.entrypoints.burst.explain.cards import Gpu

CARD = "H100"
# By the requests at a time: our speed over best stock's, greedy and then sampled. A
# test holds these to benchmarks/results/serving-dense.json, which the wheel lacks.
SPEEDUPS = {
    1: (1.68, 1.83),
    8: (1.30, 1.66),
    32: (1.17, 1.58),
    64: (1.16, 1.67),
    128: (1.15, 1.33),
}


class Measurement(NamedTuple):
    concurrency: int
    greedy: float
    sampled: float
    differences: list[str]  # What the explained engine has, and the measured one not.

    def __str__(self) -> str:
        text = (
            f"Nearest measurement: {self.greedy:.2f}x best stock greedy and "
            f"{self.sampled:.2f}x sampled, with {self.concurrency} at a time.\n"
            f"  That was DFlash with trees at Qwen3-8B's cost, on an {CARD}, with "
            "short prompts."
        )
        if self.differences:
            text += f"\n  It may not hold with {', '.join(self.differences)}."
        if "recurrent layers" in self.differences:
            text += "\n  On hybrids, stock has been faster from 8 requests up."
        return text + "\n  `vllm-burst eval --compare` measures your own traffic."


def nearest_measurement(
    config: VllmConfig, card: Gpu, has_trees: bool, concurrency: int
) -> Measurement:
    assert config.speculative_config is not None
    target, method = config.model_config, config.speculative_config.speculator_config
    differences = {
        "recurrent layers": target.is_hybrid,
        "experts": target.is_moe,
        "latent attention": target.use_mla,
        "another kind of drafter": not isinstance(method, BurstDFlashConfig),
        "chains": not has_trees,
        "several GPUs": config.parallel_config.world_size > 1,
        "another card": CARD not in card.name,
    }
    load = min(SPEEDUPS, key=lambda load: abs(log(load / concurrency)))
    found = [name for name, applies in differences.items() if applies]
    return Measurement(load, *SPEEDUPS[load], found)
