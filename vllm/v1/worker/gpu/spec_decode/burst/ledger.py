"""What planning notes on the device, and a step's report of it to the scheduler."""

from typing import NamedTuple

import numpy as np
import torch

from vllm.v1.worker.gpu.spec_decode.burst.budget.odds import LEVELS


class Report(NamedTuple):
    """Its arrays are ready when the step's tokens are."""

    has_trees: bool
    # If the step verified drafts: the ledger's, and the slot of each request.
    tally: np.ndarray | None = None
    credits: np.ndarray | None = None
    slots: np.ndarray | None = None
    # With `time_steps`: the steps timed so far, and the microseconds of each part.
    times: tuple[int, ...] = ()


class Ledger:
    def __init__(self, slots: int, device: torch.device):
        self.entries = torch.zeros(LEVELS + slots, dtype=torch.int64, device=device)
        # The nodes ever planned, up to each level of chance.
        self.tally = self.entries[:LEVELS]
        # Bit n is set if a request's nth draft is one that only the lookup put first.
        # A tree's bits go by node until it is verified, and then by depth. Bit 0
        # then says that the accepted path began with another node than the first.
        self.credits = self.entries[LEVELS:]

    def report(self, has_trees: bool, slots: np.ndarray) -> Report:
        """Between the verification, and the base's copy of its tokens."""
        entries = self.entries.to("cpu", non_blocking=True, copy=True).numpy()
        return Report(has_trees, entries[:LEVELS], entries[LEVELS:], slots)
