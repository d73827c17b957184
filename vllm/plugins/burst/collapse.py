"""Warns, once for each engine, when hardly any draft is accepted."""

import shlex
from functools import wraps
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.logger import init_logger
from vllm.plugins.burst import is_enabled
from vllm.v1.core.sched.scheduler import Scheduler

# Steps to judge by, and the share of them that must accept a draft. A working draft
# reaches several times this, even when sampling.
WINDOW, LEAST_SHARE = 512, 0.1

logger = init_logger(__name__)


class CollapseWatch:
    def __init__(self, spec: SpeculativeConfig):
        self.spec, self.steps, self.hits = spec, 0, 0
        self.watching = is_enabled() and spec.method in ("dflash", "dspark", "mtp")

    def observe(self, verified: int, accepted: int) -> None:
        """One request's step."""
        if not self.watching or not verified:
            return
        self.steps += 1
        self.hits += accepted > 0
        if self.steps == WINDOW:
            if self.hits < LEAST_SHARE * WINDOW:
                self._warn()
            self.steps = self.hits = 0

    def discount(self, steps: int) -> None:
        """Steps whose first accepted token was not the draft's own best guess."""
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


def install() -> None:
    """A stat logger would see the same counts, but one turns statistics on for all."""
    count = Scheduler.make_spec_decoding_stats

    @wraps(count)
    def count_and_watch(
        scheduler: Any,
        stats: Any,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_verified_tokens: int,
    ) -> Any:
        # Diffusion models come this way too, with no speculative config.
        if spec := scheduler.vllm_config.speculative_config:
            if not hasattr(scheduler, "collapse_watch"):
                scheduler.collapse_watch = CollapseWatch(spec)
            scheduler.collapse_watch.observe(num_verified_tokens, num_accepted_tokens)
        return count(
            scheduler, stats, num_draft_tokens, num_accepted_tokens, num_verified_tokens
        )

    if not hasattr(count, "__wrapped__"):  # Plugins may be loaded more than once.
        Scheduler.make_spec_decoding_stats = count_and_watch  # type: ignore[assignment]
