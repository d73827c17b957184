"""Start-up comparisons of our kernels for the target with vLLM's."""

from collections.abc import Callable, Hashable
from typing import Any

from vllm.logger import init_logger

logger = init_logger(__name__)


class Disagreement(RuntimeError):
    pass


class StartupCheck:
    """A kernel that fails stops the engine only if the user asked for it."""

    def __init__(self, was_asked_for: bool):
        self.was_asked_for = was_asked_for
        self.results: dict[Hashable, bool] = {}

    def passes(self, kind: Hashable, compare: Callable[..., None], *args: Any) -> bool:
        """Each kind of layer is compared once."""
        if kind not in self.results:
            try:
                compare(*args)
                self.results[kind] = True
            except Disagreement as error:
                if self.was_asked_for:
                    raise
                logger.warning("Some layers keep vLLM's kernel. %s", error)
                self.results[kind] = False
        return self.results[kind]
