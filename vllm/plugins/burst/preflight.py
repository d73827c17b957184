"""Looks over an engine's finished config, before any worker starts."""

from functools import wraps
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.model_executor.drafters.description import check_saved_config
from vllm.plugins.burst import SWITCH, is_enabled

logger = init_logger(__name__)


def review(config: VllmConfig) -> None:
    """Say why the engine is not ours, or refuse a draft whose files are wrong."""
    if (spec := config.speculative_config) is None:
        return
    from vllm.model_executor.drafters.checkpoint import check_folder
    from vllm.plugins.burst.config import (
        BurstConfig,
        draft_load_format,
        reason_for_stock,
    )

    if not is_enabled():
        logger.info("vllm-burst is inactive: %s is off.", SWITCH)
    elif not isinstance(method := spec.speculator_config, BurstConfig):
        name = spec.method
        if name in ("dflash", "dspark", "mtp"):
            name = spec.draft_model_config.architecture
        logger.info("vllm-burst is inactive: stock vLLM serves %s.", name)
    elif not reason_for_stock(config):
        # A draft in object storage has a local folder, but no weights in it.
        draft = method.describe(spec)
        is_local = not spec.draft_model_config.model_weights
        if draft and is_local and draft_load_format(config) not in ("dummy", "pt"):
            check_folder(Path(spec.draft_model_config.model), draft)


def install() -> None:
    """The base has no hook that sees the finished config of every method."""
    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_and_review(self: EngineArgs, *args: Any, **named: Any) -> VllmConfig:
        try:
            config = create(self, *args, **named)
        finally:  # vLLM has now fetched the draft's config, and may have tripped on it.
            spec = self.speculative_config or {}
            if is_enabled() and spec.get("model"):
                check_saved_config(spec["model"], spec.get("revision"))
        review(config)
        return config

    if not hasattr(create, "__wrapped__"):  # Plugins may be loaded more than once.
        EngineArgs.create_engine_config = create_and_review  # type: ignore[method-assign]
