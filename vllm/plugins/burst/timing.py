"""Tells the step timer where each part of a step begins."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.v1.worker.gpu.spec_decode.burst.step_timer import StepTimer


def attach(runner: Any) -> None:
    timer = runner.rejection_sampler.timer = StepTimer(runner.device)

    def timed(call: Callable[..., Any], part: str) -> Callable[..., Any]:
        @wraps(call)
        def run(*args: Any, **named: Any) -> Any:
            timer.begin(part)
            result = call(*args, **named)
            if part == "draft":
                timer.begin(None)
            return result

        return run

    runner.execute_model = timed(runner.execute_model, "target")
    runner.speculator.propose = timed(runner.speculator.propose, "draft")
