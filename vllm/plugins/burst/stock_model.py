"""The public hook: a draft architecture names its speculator's config class.

These are stock's models, unchanged. They are built only when stock's speculator serves.
"""

from vllm.config.burst.methods import (
    BurstDFlash2Config,
    BurstDFlashConfig,
    BurstDSparkConfig,
)
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM


class StockDFlashModel(DFlashQwen3ForCausalLM):
    speculator_config_class = BurstDFlashConfig


class StockDFlash2Model(DFlash2Qwen3ForCausalLM):
    speculator_config_class = BurstDFlash2Config


class StockDSparkModel(Qwen3DSparkForCausalLM):
    speculator_config_class = BurstDSparkConfig
