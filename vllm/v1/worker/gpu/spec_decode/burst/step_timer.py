"""Times the parts of each step that verifies drafts, and never waits for the GPU."""

import time
from collections import deque
from itertools import pairwise
from typing import Any

import torch

from vllm.logger import init_logger
from vllm.v1.spec_decode.burst.messages import StepTimes

PARTS = "target", "verify", "draft"
LOG_INTERVAL = 10.0  # In seconds, as for vLLM's own statistics.

logger = init_logger(__name__)


class _HostEvent:
    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.time - self.time) * 1e3


class StepTimer:
    """A step's events are read in a later step, once the last of them has passed."""

    def __init__(self, device: torch.device):
        self.on_gpu = device.type == "cuda"
        self.marks: list[Any] = []
        self.pending: deque[list[Any]] = deque()
        self.unlogged, self.logged_at = StepTimes(), time.monotonic()

    def begin(self, part: str | None) -> None:
        """Mark each of PARTS in turn, then None. A step that skips one is dropped."""
        if part == PARTS[0]:
            self.marks = []
        if (*PARTS, None).index(part) != len(self.marks):
            return
        event = torch.cuda.Event(enable_timing=True) if self.on_gpu else _HostEvent()
        event.record()
        self.marks.append(event)
        if part is None:
            self.pending.append(self.marks)

    def take_times(self) -> StepTimes:
        """Give the steps that the device has finished since the last call."""
        times = StepTimes()
        while self.pending and self.pending[0][-1].query():
            spans = pairwise(self.pending.popleft())
            seconds = (start.elapsed_time(end) / 1e3 for start, end in spans)
            times.add(StepTimes(1, dict(zip(PARTS, seconds, strict=True))))
        self.unlogged.add(times)
        num_steps = self.unlogged.num_steps
        if num_steps and time.monotonic() - self.logged_at >= LOG_INTERVAL:
            means = (
                f"{part} {1e3 * seconds / num_steps:.3f} ms"
                for part, seconds in self.unlogged.seconds.items()
            )
            logger.info(
                "Mean of %d speculative steps: %s.", num_steps, ", ".join(means)
            )
            self.unlogged, self.logged_at = StepTimes(), time.monotonic()
        return times
