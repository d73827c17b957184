"""Adds our figures to /metrics.

The base's statistics reach the front end as a closed type. Ours follow the K entries
of one of its lists, where the base never looks: the tokens that the lookup found, and
with `time_steps` the steps timed and the microseconds of each part.
"""

from functools import wraps
from typing import Any

from vllm.plugins.burst.defaults import our_options
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.worker.gpu.spec_decode.burst.step_timer import PARTS

LABELS = ["model_name", "engine"]


class Metrics:
    def __init__(self, logger: Any, is_timed: bool):
        def counter(name: str, meaning: str, *labels: str) -> Any:
            return logger._counter_cls(
                name=f"vllm:burst_{name}",
                documentation=meaning,
                labelnames=[*LABELS, *labels],
            )

        self.engines = logger.per_engine_labelvalues
        self.budget = logger._gauge_cls(
            name="vllm:burst_verify_budget",
            documentation="Drafts verified for each request in the latest step.",
            multiprocess_mode="mostrecent",
            labelnames=LABELS,
        )
        self.accepted = counter("accepted_tokens", "Accepted drafts.", "source")
        if is_timed:
            self.steps = counter("timed_steps", "Speculative steps that were timed.")
            self.seconds = counter("step_seconds", "Device time of those.", "part")
        for labels in self.engines.values():
            self.budget.labels(*labels).set(0)
            for source in ("draft", "lookup"):
                self.accepted.labels(*labels, source).inc(0)

    def record(self, stats: Any, iteration: Any, engine: int) -> None:
        labels = self.engines[engine]
        if stats is None:
            firsts = len(iteration.time_to_first_tokens_iter) if iteration else 0
            if iteration and iteration.num_generation_tokens > firsts:
                self.budget.labels(*labels).set(0)
            return
        looked_up, *times = stats.num_draft_tokens_per_pos[stats.num_spec_tokens :] or [
            0
        ]
        looked_up = min(looked_up, stats.num_accepted_tokens)
        self.budget.labels(*labels).set(stats.num_verified_tokens / stats.num_drafts)
        self.accepted.labels(*labels, "lookup").inc(looked_up)
        self.accepted.labels(*labels, "draft").inc(
            stats.num_accepted_tokens - looked_up
        )
        if times:
            self.steps.labels(*labels).inc(times[0])
            for part, microseconds in zip(PARTS, times[1:], strict=True):
                self.seconds.labels(*labels, part).inc(microseconds / 1e6)


def install() -> None:
    """A stat logger of our own would turn statistics on for every engine."""
    build, record = PrometheusStatLogger.__init__, PrometheusStatLogger.record

    @wraps(build)
    def build_and_add(logger: Any, *args: Any, **named: Any) -> None:
        build(logger, *args, **named)
        options = our_options(logger.vllm_config)
        logger.burst = options and Metrics(logger, options.time_steps)

    @wraps(record)
    def record_both(
        logger: Any,
        scheduler_stats: Any,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        record(logger, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)
        if logger.burst:
            stats = scheduler_stats and scheduler_stats.spec_decoding_stats
            logger.burst.record(stats, iteration_stats, engine_idx)

    if not hasattr(build, "__wrapped__"):  # Plugins may be loaded more than once.
        PrometheusStatLogger.__init__ = build_and_add  # type: ignore[assignment, method-assign]
        PrometheusStatLogger.record = record_both  # type: ignore[assignment, method-assign]
