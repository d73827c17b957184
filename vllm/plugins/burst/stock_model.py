"""The public hook: a draft architecture names its speculator's config class."""

from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
from vllm.plugins.burst.config import BurstDFlashConfig


class StockDFlashModel(DFlashQwen3ForCausalLM):
    """Stock's model, unchanged. It is built only when stock's speculator serves."""

    speculator_config_class = BurstDFlashConfig
