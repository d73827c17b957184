"""Every hook into the base. vLLM calls these two entry points in each process."""

import glob
import os
from importlib.metadata import entry_points, version

from vllm.logger import init_logger

BASE_VERSION = "0.36.0"
SWITCH = "VLLM_BURST"
STOCK_MODELS = {
    "dflash": f"{__name__}.stock_model:StockDFlashModel",
    "dflash2": f"{__name__}.stock_model:StockDFlash2Model",
    "dspark": f"{__name__}.stock_model:StockDSparkModel",
}
MODELS = {
    "BurstDFlashModel": "vllm.model_executor.drafters.dflash:DFlashDrafter",
    "BurstDFlash2Model": "vllm.model_executor.drafters.dflash2:DFlash2Drafter",
    "BurstDSparkModel": "vllm.model_executor.drafters.dspark:DSparkDrafter",
}
# By method: our config, and the `model_type` of the targets that it serves. These
# cannot go by the draft's architecture, since DeepSeek-V4 has one for both methods.
DRAFTS_INSIDE_TARGETS = {
    "dspark": ("BurstDSparkConfig", ["deepseek_v4"]),
    "mtp": (
        "BurstMTPConfig",
        [
            *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
            *("deepseek_v3", "deepseek_v32", "deepseek_v4"),
            *("mimo", "mimo_v2", "mimo_v2_flash"),
        ],
    ),
}

logger = init_logger(__name__)


def is_enabled() -> bool:
    """Read the switch that gives stock behaviour in the same install."""
    value = os.environ.get(SWITCH, "").strip().lower()
    if value in ("", "1", "true", "on"):
        return True
    if value in ("0", "false", "off"):
        return False
    raise ValueError(f"{SWITCH} must be 0 or 1, not {os.environ[SWITCH]!r}.")


def base_matches() -> bool:
    """Whether vLLM is the release we build on. Local tags like +cu129 are too."""
    return version("vllm").partition("+")[0] == BASE_VERSION


def register() -> None:
    """Route the drafts that we serve to this package. No model is imported yet."""
    if not base_matches():
        logger.warning(
            "vllm-burst is inactive: it needs vLLM %s, and %s is installed.",
            BASE_VERSION,
            version("vllm"),
        )
        return

    from vllm import ModelRegistry, envs
    from vllm.model_executor.drafters.description import DRAFT_ARCHITECTURES
    from vllm.plugins.burst import collapse, defaults, metrics, preflight, scheduler
    from vllm.v1.worker.gpu.spec_decode import speculator_config

    is_enabled()  # Refuse a bad value at start-up.
    # vLLM warns about, or refuses, any VLLM_* variable that it does not know.
    envs.environment_variables[SWITCH] = is_enabled
    for architecture, drafter in DRAFT_ARCHITECTURES.items():
        ModelRegistry.register_model(architecture, STOCK_MODELS[drafter])
    for architecture, model in MODELS.items():
        ModelRegistry.register_model(architecture, model)
    for method, (config, model_types) in DRAFTS_INSIDE_TARGETS.items():
        by_target = speculator_config._CONFIG_BY_TARGET_MODEL_TYPE.setdefault(
            method, {}
        )
        by_target.update(dict.fromkeys(model_types, f"{__name__}.config.{config}"))
    for hooks in (defaults, preflight, collapse, scheduler, metrics):
        hooks.install()


def choose_platform() -> str | None:
    """Offer the portable platform only where vLLM would have none.

    The switch leaves it on, since stock has no other way to run there.
    """
    from vllm.platforms import builtin_platform_plugins

    # With a card and a broken driver, vLLM's error is more use than a slow engine.
    if not base_matches() or glob.glob("/dev/nvidia[0-9]*"):
        return None
    if any(detect() for detect in builtin_platform_plugins.values()):
        return None
    for plugin in entry_points(group="vllm.platform_plugins"):
        if plugin.module != __name__ and plugin.load()():
            return None
    return "vllm.platforms.portable.platform.PortablePlatform"
