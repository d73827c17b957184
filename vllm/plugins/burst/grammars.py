"""Keeps a request with a grammar to the draft's depth, where others may get more.

The base has a mask over the vocabulary for every draft that such a request may have.
"""

import copy
from functools import wraps
from typing import Any


def limit_in_scheduler(scheduler: Any, depth: int) -> None:
    manager, schedule = scheduler.structured_output_manager, scheduler.schedule
    config = manager.vllm_config = copy.copy(manager.vllm_config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.num_speculative_tokens = depth

    @wraps(schedule)
    def limit_and_schedule(*args: Any, **named: Any) -> Any:
        # There is a backend from the first request with a grammar on.
        for request in scheduler.running if manager.backends else ():
            if request.use_structured_output:
                request.spec_token_ids = request.spec_token_ids[:depth]
        return schedule(*args, **named)

    scheduler.schedule = limit_and_schedule


def limit_in_runner(runner: Any, depth: int) -> None:
    kind, runner.structured_outputs_worker = (
        type(runner.structured_outputs_worker),
        None,
    )
    masker = runner.structured_outputs_worker = kind(runner.vocab_size, depth + 1)
    apply = masker.apply_grammar_bitmask

    @wraps(apply)
    def apply_short(logits: Any, batch: Any, ids: list[str], masks: Any) -> None:
        """The base's warm-up brings masks for whole trees."""
        apply(logits, batch, ids, masks[: len(ids) * (depth + 1)])

    masker.apply_grammar_bitmask = apply_short
