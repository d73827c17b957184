"""Gives a step's drafts to the likeliest nodes of the whole batch.

Only the total is known on the host. Nodes of one level go to the earlier request.
"""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton

REQUESTS = tl.constexpr(64)


class Claims(NamedTuple):
    slots: torch.Tensor  # [requests]
    limits: torch.Tensor  # [requests] drafts that were scheduled
    others: torch.Tensor  # [requests] rows that are no drafts
    counts: torch.Tensor  # [slots, levels] the tree's nodes up to each level


@triton.jit
def _claimed(
    claims: Claims, request: tl.tensor, requests: tl.tensor, LEVELS: tl.constexpr
) -> tl.tensor:
    exists, level = request < requests, tl.arange(0, LEVELS)[None, :]
    limit = tl.load(claims.limits + request, exists, 0)[:, None]
    slot = tl.load(claims.slots + request, exists, 0)[:, None]
    counts = tl.minimum(tl.load(claims.counts + slot * LEVELS + level), limit)
    return tl.where(level == LEVELS - 1, limit, counts)


@triton.jit(do_not_specialize=["requests", "drafts"])
def _allot_kernel(
    claims: Claims,
    requests: tl.tensor,
    drafts: tl.tensor,
    query_starts_ptr: tl.tensor,  # out [requests + 1]
    logit_starts_ptr: tl.tensor,  # out [requests + 1]
    LEVELS: tl.constexpr,
) -> None:
    level, lane = tl.arange(0, LEVELS), tl.arange(0, REQUESTS)
    totals = tl.zeros([LEVELS], tl.int32)
    for start in range(0, requests, REQUESTS):
        totals += tl.sum(_claimed(claims, start + lane, requests, LEVELS), 0)
    last = tl.sum((totals < drafts).to(tl.int32))
    left = drafts - tl.max(tl.where(level < last, totals, 0))
    queries, logits = 0, 0
    for start in range(0, requests, REQUESTS):
        request = start + lane
        counts, exists = _claimed(claims, request, requests, LEVELS), request < requests
        sure = tl.max(tl.where(level[None, :] < last, counts, 0), 1)
        tied = tl.max(tl.where(level[None, :] <= last, counts, 0), 1) - sure
        ahead = tl.cumsum(tied, 0) - tied
        given = sure + tl.minimum(tl.maximum(left - ahead, 0), tied)
        rows = given + tl.load(claims.others + request, exists, 0)
        tl.store(query_starts_ptr + request + 1, queries + tl.cumsum(rows, 0), exists)
        ends = logits + tl.cumsum(given + 1, 0)
        tl.store(logit_starts_ptr + request + 1, ends, exists)
        queries, logits = queries + tl.sum(rows), logits + tl.sum(given + 1)
        left -= tl.sum(tied)


def allot_triton(
    claims: Claims, drafts: int, query_starts: torch.Tensor, logit_starts: torch.Tensor
) -> None:
    _allot_kernel[(1,)](
        claims,
        len(claims.slots),
        drafts,
        query_starts,
        logit_starts,
        LEVELS=claims.counts.shape[1],
    )


def allot_reference(
    claims: Claims, drafts: int, query_starts: torch.Tensor, logit_starts: torch.Tensor
) -> None:
    counts = claims.counts[claims.slots].minimum(claims.limits[:, None])
    counts[:, -1] = claims.limits
    nodes = counts.diff(prepend=0 * counts[:, :1]).T  # In the order of their turns.
    turns = nodes.flatten().cumsum(0).clamp(max=drafts)
    given = turns.diff(prepend=0 * turns[:1]).view(nodes.shape).sum(0)
    query_starts[1 : len(given) + 1] = (given + claims.others).cumsum(0)
    logit_starts[1 : len(given) + 1] = (given + 1).cumsum(0)


def allot(
    claims: Claims, drafts: int, query_starts: torch.Tensor, logit_starts: torch.Tensor
) -> None:
    """Writes all starts but the first. The limits add up to at least `drafts`."""
    run = allot_triton if query_starts.is_cuda else allot_reference
    run(claims, drafts, query_starts, logit_starts)
