"""Reads an offline engine's speculation counters."""

from collections import Counter
from typing import TYPE_CHECKING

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
