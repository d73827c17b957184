"""Reads an offline engine's speculation counters."""

from collections import Counter
from itertools import zip_longest
from typing import TYPE_CHECKING

from vllm.entrypoints.burst.acceptance import Acceptance

if TYPE_CHECKING:
    from vllm import LLM

NAMES = {
    "vllm:spec_decode_num_drafts": "steps",
    "vllm:spec_decode_num_accepted_tokens": "accepted",
}


def read_counters(llm: "LLM") -> Counter[str]:
    """The "steps" that verified a request's drafts, and the drafts "accepted"."""
    counts: Counter[str] = Counter()
    for metric in llm.get_metrics():
        if metric.name in NAMES:
            counts[NAMES[metric.name]] += vars(metric)["value"]
    return counts


def read_acceptance(llm: "LLM") -> Acceptance:
    """Count every step so far, over all data-parallel engines."""
    name = "vllm:spec_decode_num_accepted_tokens_per_pos"
    vectors = [vars(m)["values"] for m in llm.get_metrics() if m.name == name]
    by_position = [sum(counts) for counts in zip_longest(*vectors, fillvalue=0)]
    return Acceptance.of_counters(read_counters(llm)["steps"], by_position)
