"""How a patch is declared, and the one patch that every vLLM and platform gets."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from vllm.config import SpeculativeConfig
from vllm.config.burst.options import Options
from vllm.logger import init_logger
from vllm.plugins.burst import why_inactive

logger = init_logger(__name__)

# vLLM may load plugins more than once. A mark on the function would not do, since
# other plugins wrap the same functions, and `functools.wraps` copies marks.
_installed: set[tuple[type, str]] = set()


class Patch(NamedTuple):
    """Wraps a method for the whole process. `wrapper` is given the original first."""

    owner: type
    name: str
    wrapper: Callable[..., Any]

    def install(self) -> None:
        if (self.owner, self.name) in _installed:
            return
        _installed.add((self.owner, self.name))
        original = getattr(self.owner, self.name)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        setattr(self.owner, self.name, patched)
        logger.debug("vllm-burst wraps %s.%s.", self.owner.__name__, self.name)


def _keep_options_from_stock(
    post_init: Callable[..., Any], spec: SpeculativeConfig
) -> Any:
    """Stock refuses `speculator_options`, and must serve a config that has ours."""
    given = getattr(spec, "speculator_options", None) or {}
    others = {k: v for k, v in given.items() if k not in Options.__annotations__}
    if given:
        spec.speculator_options = others or None
    result = post_init(spec)
    if reason := why_inactive():
        logger.warning_once("vllm-burst is inactive, since %s.", reason)
    elif given and hasattr(spec.speculator_config, "own_speculator"):
        spec.speculator_options = given
    return result


KEEP_OPTIONS_FROM_STOCK = Patch(
    SpeculativeConfig, "__post_init__", _keep_options_from_stock
)
