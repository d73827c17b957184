"""Gives a step's drafts to the likeliest nodes of the whole batch.

Only the total is known on the host. Within a bin of probability, earlier requests win.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton

REQUESTS = tl.constexpr(64)


class AllotInputs(NamedTuple):
    slots: torch.Tensor  # [requests]
    limits: torch.Tensor  # [requests] drafts that were scheduled
    others: torch.Tensor  # [requests] rows that are no drafts
    counts: torch.Tensor  # [slots, bins] the tree's nodes up to each bin


@triton.jit
def _counts(
    inputs: AllotInputs, request: tl.tensor, requests: tl.tensor, NUM_BINS: tl.constexpr
) -> tl.tensor:
    exists, bin_index = request < requests, tl.arange(0, NUM_BINS)[None, :]
    limit = tl.load(inputs.limits + request, exists, 0)[:, None]
    slot = tl.load(inputs.slots + request, exists, 0)[:, None]
    counts = tl.minimum(tl.load(inputs.counts + slot * NUM_BINS + bin_index), limit)
    return tl.where(bin_index == NUM_BINS - 1, limit, counts)


@triton.jit(do_not_specialize=["requests", "drafts"])
def _allot_kernel(
    inputs: AllotInputs,
    requests: tl.tensor,
    drafts: tl.tensor,
    query_starts_ptr: tl.tensor,  # out [requests + 1]
    logit_starts_ptr: tl.tensor,  # out [requests + 1]
    NUM_BINS: tl.constexpr,
) -> None:
    bin_index, lane = tl.arange(0, NUM_BINS), tl.arange(0, REQUESTS)
    totals = tl.zeros([NUM_BINS], tl.int32)
    for start in range(0, requests, REQUESTS):
        totals += tl.sum(_counts(inputs, start + lane, requests, NUM_BINS), 0)
    last = tl.sum((totals < drafts).to(tl.int32))
    left = drafts - tl.max(tl.where(bin_index < last, totals, 0))
    queries, logits = 0, 0
    for start in range(0, requests, REQUESTS):
        request = start + lane
        counts = _counts(inputs, request, requests, NUM_BINS)
        exists = request < requests
        sure = tl.max(tl.where(bin_index[None, :] < last, counts, 0), 1)
        tied = tl.max(tl.where(bin_index[None, :] <= last, counts, 0), 1) - sure
        ahead = tl.cumsum(tied, 0) - tied
        given = sure + tl.minimum(tl.maximum(left - ahead, 0), tied)
        rows = given + tl.load(inputs.others + request, exists, 0)
        tl.store(query_starts_ptr + request + 1, queries + tl.cumsum(rows, 0), exists)
        ends = logits + tl.cumsum(given + 1, 0)
        tl.store(logit_starts_ptr + request + 1, ends, exists)
        queries, logits = queries + tl.sum(rows), logits + tl.sum(given + 1)
        left -= tl.sum(tied)


def allot_triton(
    inputs: AllotInputs,
    drafts: int,
    query_starts: torch.Tensor,
    logit_starts: torch.Tensor,
) -> None:
    _allot_kernel[(1,)](
        inputs,
        len(inputs.slots),
        drafts,
        query_starts,
        logit_starts,
        NUM_BINS=inputs.counts.shape[1],
    )


def allot_reference(
    inputs: AllotInputs,
    drafts: int,
    query_starts: torch.Tensor,
    logit_starts: torch.Tensor,
) -> None:
    """Write all starts but the first. The limits add up to at least `drafts`."""
    counts = inputs.counts[inputs.slots].minimum(inputs.limits[:, None])
    counts[:, -1] = inputs.limits
    nodes = counts.diff(prepend=0 * counts[:, :1]).T  # In the order of their turns.
    turns = nodes.flatten().cumsum(0).clamp(max=drafts)
    given = turns.diff(prepend=0 * turns[:1]).view(nodes.shape).sum(0)
    query_starts[1 : len(given) + 1] = (given + inputs.others).cumsum(0)
    logit_starts[1 : len(given) + 1] = (given + 1).cumsum(0)


allot = by_device(allot_triton, allot_reference)
