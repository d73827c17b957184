"""Reads an offline engine's speculation counters."""

from itertools import zip_longest

from vllm import LLM
from vllm.entrypoints.burst.acceptance import Acceptance

STEPS = "vllm:spec_decode_num_drafts"
BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos"


def read_acceptance(llm: LLM) -> Acceptance:
    """Count every step so far, over all data-parallel engines."""
    metrics = llm.get_metrics()
    steps = sum(vars(m)["value"] for m in metrics if m.name == STEPS)
    vectors = [vars(m)["values"] for m in metrics if m.name == BY_POSITION]
    by_position = [sum(counts) for counts in zip_longest(*vectors, fillvalue=0)]
    return Acceptance.of_counters(steps, by_position)
