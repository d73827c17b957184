"""Tells the step timer where each part of a step begins."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.plugins.burst.sampler import BurstRejectionSampler
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.burst.options import Options
from vllm.v1.worker.gpu.spec_decode.burst.step_timer import StepTimer


def _attach(runner: Any) -> None:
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


@cache
def install() -> None:
    """A speculator is never shown its runner, so this waits for one to load."""
    load = GPUModelRunner.load_model

    @wraps(load)
    def load_model(runner: Any, *args: Any, **named: Any) -> None:
        load(runner, *args, **named)
        ours = isinstance(runner.rejection_sampler, BurstRejectionSampler)
        if ours and Options.of(runner.speculative_config).time_steps:
            _attach(runner)

    GPUModelRunner.load_model = load_model  # type: ignore[assignment, method-assign]
