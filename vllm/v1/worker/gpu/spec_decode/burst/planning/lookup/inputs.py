"""What a context lookup takes and keeps, and the numbers in its rule.

Whichever of draft and lookup is verified, the target's token at the first place where
they differ shows which was right. That is each request's record. The numbers were
chosen with the shipped DFlash draft, on GSM8K's training split and our own prompts.
"""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl

# Longer matches count as this long. Among the longest, the latest is followed.
MAX_MATCH = tl.constexpr(16)
# Where draft and lookup first differ, the lookup takes over if the match's length,
# twice the drafts that agreed, and the request's record add up to this. With less, it
# lowers the acceptance length on maths.
MIN_EVIDENCE = tl.constexpr(14)
# The record is the lookup's wins less the draft's at such places, up to this.
MAX_RECORD = tl.constexpr(3)


class Texts(NamedTuple):
    tokens: torch.Tensor  # [slots, max_model_len] of prompt and output
    lengths: torch.Tensor  # [slots]
    slots: torch.Tensor  # [requests]
    num_sampled: torch.Tensor  # [requests] in this step, so 0 within a prefill


class LookupScore(NamedTuple):
    """Where draft and lookup last differed, and the record. Each is [slots] int32."""

    depths: torch.Tensor  # counted from 1, and 0 for none
    looked_up: torch.Tensor
    drafted: torch.Tensor
    records: torch.Tensor


class LookupResult(NamedTuple):
    """These buffers have room for at least as many requests as there are."""

    chain: torch.Tensor  # [requests, width] the drafts, and the lookup where it wins
    tokens: torch.Tensor  # [requests, width] the lookup's alone
    matches: torch.Tensor  # [requests] its length plus the record, and 0 for none
