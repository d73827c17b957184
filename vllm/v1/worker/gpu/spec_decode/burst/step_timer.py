"""Times the parts of each step that verifies drafts, and never waits for the GPU."""

import time
from collections import deque
from itertools import pairwise
from typing import Any

import torch

from vllm.logger import init_logger

PARTS = "target", "verify", "draft"
SECONDS_A_LINE = 10.0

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
        self.steps, self.milliseconds = 0, dict.fromkeys(PARTS, 0.0)
        self.logged = time.monotonic(), self.steps, dict(self.milliseconds)

    def begin(self, part: str | None) -> None:
        """Each of PARTS in turn, then None. A step that skips one is not counted."""
        if part == PARTS[0]:
            self._collect()
            self.marks = []
        if (*PARTS, None).index(part) != len(self.marks):
            return
        event = torch.cuda.Event(enable_timing=True) if self.on_gpu else _HostEvent()
        event.record()
        self.marks.append(event)
        if part is None:
            self.pending.append(self.marks)

    def _collect(self) -> None:
        while self.pending and self.pending[0][-1].query():
            spans = pairwise(self.pending.popleft())
            for part, (start, end) in zip(PARTS, spans, strict=True):
                self.milliseconds[part] += start.elapsed_time(end)
            self.steps += 1
        when, steps, before = self.logged
        if self.steps > steps and time.monotonic() - when >= SECONDS_A_LINE:
            count = self.steps - steps
            means = (
                f"{part} {(total - before[part]) / count:.3f} ms"
                for part, total in self.milliseconds.items()
            )
            logger.info("Mean of %d speculative steps: %s.", count, ", ".join(means))
            self.logged = time.monotonic(), self.steps, dict(self.milliseconds)
