"""Adds our figures to /metrics.

vLLM's own logger is wrapped, since a stat logger plugin turns statistics on for
every engine.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config.burst.plan import find_plan
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats
from vllm.v1.spec_decode.burst.messages import BurstSpecDecodingStats

LABELS = ["model_name", "engine"]


class Metrics:
    def __init__(self, logger: PrometheusStatLogger, is_timed: bool):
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
        self.verified = counter("verified_tokens", "Verified drafts, of all branches.")
        self.accepted = counter("accepted_tokens", "Accepted drafts.", "source")
        self.chains = counter(
            "chain_requests", "Requests whose custom logits processor needs a chain."
        )
        if is_timed:
            self.steps = counter("timed_steps", "Speculative steps that were timed.")
            self.seconds = counter("step_seconds", "Device time of those.", "part")
        for labels in self.engines.values():
            self.budget.labels(*labels).set(0)
            for source in ("draft", "lookup"):
                self.accepted.labels(*labels, source).inc(0)
            self.verified.labels(*labels).inc(0)
            self.chains.labels(*labels).inc(0)

    def record(
        self, step: SchedulerStats | None, iteration: IterationStats | None, engine: int
    ) -> None:
        labels, stats = self.engines[engine], step and step.spec_decoding_stats
        if not isinstance(stats, BurstSpecDecodingStats):
            firsts = len(iteration.time_to_first_tokens_iter) if iteration else 0
            if iteration and iteration.num_generation_tokens > firsts:
                self.budget.labels(*labels).set(0)
            return
        looked_up = min(stats.num_lookup_tokens, stats.num_accepted_tokens)
        self.budget.labels(*labels).set(stats.num_verified_nodes / stats.num_drafts)
        self.verified.labels(*labels).inc(stats.num_verified_nodes)
        self.accepted.labels(*labels, "lookup").inc(looked_up)
        self.accepted.labels(*labels, "draft").inc(
            stats.num_accepted_tokens - looked_up
        )
        self.chains.labels(*labels).inc(stats.num_chain_requests)
        if stats.times:
            self.steps.labels(*labels).inc(stats.times.num_steps)
            for part, seconds in stats.times.seconds.items():
                self.seconds.labels(*labels, part).inc(seconds)


_metrics = WeakKeyDictionary[PrometheusStatLogger, Metrics]()


def add_metrics(
    init: Callable[..., None], logger: PrometheusStatLogger, *args: Any, **kwargs: Any
) -> None:
    init(logger, *args, **kwargs)
    if plan := find_plan(logger.vllm_config.speculative_config):
        _metrics[logger] = Metrics(logger, plan.options.time_steps)


def record_metrics(
    record: Callable[..., None],
    logger: PrometheusStatLogger,
    scheduler_stats: SchedulerStats | None,
    iteration_stats: IterationStats | None,
    mm_cache_stats: MultiModalCacheStats | None = None,
    engine_idx: int = 0,
) -> None:
    record(logger, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)
    if ours := _metrics.get(logger):
        ours.record(scheduler_stats, iteration_stats, engine_idx)
