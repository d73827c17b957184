"""Sends each step's report from the worker to the scheduler, with the step's tokens."""

from dataclasses import dataclass, fields
from functools import wraps
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.spec_decode.burst.ledger import Report

FIELDS = [field.name for field in fields(ModelRunnerOutput)]


@dataclass(slots=True)
class ReportedOutput(ModelRunnerOutput):
    report: Report | None = None


def attach(runner: Any) -> None:
    verifier, sample = runner.rejection_sampler, runner.sample_tokens
    verifier.ledger = runner.speculator.ledger

    @wraps(sample)
    def sample_and_report(*args: Any, **named: Any) -> Any:
        verifier.report = Report(verifier.trees is not None)
        output = sample(*args, **named)
        if plain := getattr(output, "model_runner_output", None):
            report = verifier.report
            if timer := verifier.timer:
                spent = (round(1e3 * ms) for ms in timer.milliseconds.values())
                report = report._replace(times=(timer.steps, *spent))
            values = {name: getattr(plain, name) for name in FIELDS}
            output.model_runner_output = ReportedOutput(**values, report=report)
        return output

    runner.sample_tokens = sample_and_report
