"""Says so when a speculative engine never reaches our speculator."""

from functools import wraps
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.plugins.burst import SWITCH, is_enabled

logger = init_logger(__name__)


def announce(config: VllmConfig) -> None:
    if (spec := config.speculative_config) is None:
        return
    from vllm.plugins.burst.config import BurstDFlashConfig

    if not is_enabled():
        logger.info("vllm-burst is inactive: %s is off.", SWITCH)
    elif not isinstance(spec.speculator_config, BurstDFlashConfig):
        name = spec.method
        if name == "dflash":
            name = spec.draft_model_config.architecture
        logger.info("vllm-burst is inactive: stock vLLM serves %s.", name)


def install() -> None:
    """The base has no hook that sees the finished config of every method."""
    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_and_announce(*args: Any, **named: Any) -> VllmConfig:
        config = create(*args, **named)
        announce(config)
        return config

    if not hasattr(create, "__wrapped__"):  # Plugins may be loaded more than once.
        EngineArgs.create_engine_config = create_and_announce  # type: ignore[method-assign]
