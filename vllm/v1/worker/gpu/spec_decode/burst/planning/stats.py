"""What planning counts on the device, for the scheduler's budget and the metrics."""

import numpy as np
import torch

from vllm.v1.spec_decode.burst.messages import NUM_BINS, StepReport


class DraftStats:
    def __init__(self, max_num_reqs: int, device: torch.device):
        size = NUM_BINS + max_num_reqs
        self.entries = torch.zeros(size, dtype=torch.int64, device=device)
        # This counts the tree nodes ever planned, up to each bin of probability.
        self.prob_histogram = self.entries[:NUM_BINS]
        # Bit n is set if a request's nth draft is one that only the lookup put first.
        # A tree's bits go by node until it is verified, and then by depth. Bit 0
        # then says that the accepted path began with another node than the first.
        self.lookup_masks = self.entries[NUM_BINS:]
        # A custom logits processor takes a request's rows for one text, so the planner
        # gives these slots a chain.
        self.has_custom_processor = np.zeros(max_num_reqs, dtype=bool)

    def copy_into(self, report: StepReport, slots: np.ndarray) -> StepReport:
        """Start the copy to the host, and do not wait for it."""
        entries = self.entries.to("cpu", non_blocking=True, copy=True).numpy()
        histogram, masks = entries[:NUM_BINS], entries[NUM_BINS:]
        custom = self.has_custom_processor[slots]
        return report._replace(
            prob_histogram=histogram,
            lookup_masks=masks,
            slots=slots,
            has_custom_processor=custom if custom.any() else None,
        )
