"""Keeps the number of passes that the budget chose, and times them for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vllm.v1.spec_decode.burst.messages import PassReport

# The passes of one step in so many are timed, since events cost the host time.
STEPS_PER_SAMPLE = 4


class PassCount:
    def __init__(self, depth: int, device: torch.device):
        self.chosen = depth  # by the scheduler, for trees
        self.latest = depth  # the passes of the last step that drafted
        self.events: list[torch.cuda.Event] = []
        if device.type == "cuda":
            self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        # A sample that is not yet reported has so many passes.
        self.num_timed, self.host_seconds, self.num_steps = 0, 0.0, 0

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Enclose the passes after the first."""
        self.num_steps += 1
        if self.num_timed or self.num_steps % STEPS_PER_SAMPLE:
            yield
            return
        if self.events:
            self.events[0].record()
            yield
            self.events[1].record()
        else:
            began = time.perf_counter()
            yield
            self.host_seconds = time.perf_counter() - began
        self.num_timed = self.latest - 1

    def report(self) -> PassReport:
        """A sample is read once the device has passed it, so the host never waits."""
        if not self.num_timed or (self.events and not self.events[1].query()):
            return PassReport(self.latest, None)
        seconds = self.host_seconds
        if self.events:
            seconds = self.events[0].elapsed_time(self.events[1]) / 1e3
        seconds, self.num_timed = seconds / self.num_timed, 0
        return PassReport(self.latest, seconds)
