"""Warns, once for each engine, when hardly any draft is accepted."""

import shlex

from vllm.config import SpeculativeConfig
from vllm.logger import init_logger

# Of each 512 steps, a tenth must accept the draft's first token. The shipped drafts
# reach several times that, even when sampling.
WINDOW, MIN_HIT_RATE = 512, 0.1

logger = init_logger(__name__)


class CollapseWatch:
    def __init__(self, spec: SpeculativeConfig):
        self.spec, self.steps, self.hits = spec, 0, 0
        self.watching = True

    def observe(self, verified: int, accepted: int) -> None:
        """Count one step of one request."""
        if not self.watching or not verified:
            return
        self.steps += 1
        self.hits += accepted > 0
        if self.steps == WINDOW:
            if self.hits < MIN_HIT_RATE * WINDOW:
                self._warn()
            self.steps = self.hits = 0

    def discount(self, steps: int) -> None:
        """Take back the steps whose first accepted token was not the draft's best."""
        self.hits -= steps

    def _warn(self) -> None:
        self.watching, spec = False, self.spec
        pair = [spec.target_model_config.model, spec.draft_model_config.model]
        logger.warning(
            "Only %d of the last %d steps accepted the draft's first guess, so it is "
            "not paying its way. The output is still right. Unless the requests sample "
            "at a very high temperature, find out why with: vllm-burst doctor %s",
            max(self.hits, 0),
            WINDOW,
            shlex.join(pair),
        )
