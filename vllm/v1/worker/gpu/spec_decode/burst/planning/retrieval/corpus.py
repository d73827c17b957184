"""Keeps finished replies for the `suffix` method, each under its request's tenant.

A tenant is all the requests with one `cache_salt`, or all those with none.
"""

from hashlib import sha256
from typing import NamedTuple, Self

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton

# A reply starts at a multiple of this, so each such group of tokens has one tenant.
GROUP = tl.constexpr(16)
TILE = tl.constexpr(1024)


class Corpus(NamedTuple):
    """Every reply ends in -1. One that does not fit at the end starts again at 0."""

    tokens: torch.Tensor  # [capacity] int32
    owners: torch.Tensor  # [capacity / GROUP] the tenant of each group
    end: torch.Tensor  # a scalar: where the latest reply's last group ends
    tenants: torch.Tensor  # [slots] of the running requests

    @classmethod
    def allocate(cls, capacity: int, num_slots: int, device: torch.device) -> Self:
        groups = triton.cdiv(capacity, GROUP.value)
        tokens = torch.full((groups * GROUP.value,), -1, device=device).int()
        shapes = (groups,), (), (num_slots,)
        return cls(tokens, *(tokens.new_zeros(x, dtype=torch.int64) for x in shapes))

    def assign(self, slot: int, salt: str | None) -> None:
        digest = sha256(repr(salt).encode()).digest()
        self.tenants[slot].fill_(int.from_bytes(digest[:8], signed=True))

    def clear(self) -> None:
        self.tokens.fill_(-1)
        self.end.zero_()


@triton.jit(do_not_specialize=["slot", "start"])
def _add_reply_kernel(
    corpus: Corpus,
    capacity: tl.tensor,
    texts_ptr: tl.tensor,  # [slots, max_model_len]
    text_stride: tl.tensor,
    lengths_ptr: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,
) -> None:
    length, tenant = tl.load(lengths_ptr + slot), tl.load(corpus.tenants + slot)
    count = tl.minimum(length - start, capacity - 1)
    size = tl.where(count > 0, (count // GROUP + 1) * GROUP, 0)
    reply = texts_ptr + slot.to(tl.int64) * text_stride + length - count
    first = tl.load(corpus.end)
    first = tl.where(first + size > capacity, 0, first)
    tl.debug_barrier()
    tl.store(corpus.end, first + size)
    for offset in range(0, size, TILE):
        at = offset + tl.arange(0, TILE)
        tokens = tl.load(reply + at, at < count, -1)
        tl.store(corpus.tokens + first + at, tokens, at < size)
        begins = (at < size) & (at % GROUP == 0)
        tl.store(corpus.owners + (first + at) // GROUP, tenant, begins)


def add_reply_triton(
    corpus: Corpus, texts: torch.Tensor, lengths: torch.Tensor, slot: int, start: int
) -> None:
    _add_reply_kernel[(1,)](
        corpus, len(corpus.tokens), texts, texts.stride(0), lengths, slot, start
    )


def add_reply_reference(
    corpus: Corpus, texts: torch.Tensor, lengths: torch.Tensor, slot: int, start: int
) -> None:
    """Add a slot's text from `start` on, or as much of its end as fits."""
    capacity, group = len(corpus.tokens), GROUP.value
    reply = texts[slot, start : lengths[slot]][1 - capacity :]
    if not len(reply):
        return
    size = (len(reply) // group + 1) * group
    first = int(corpus.end) if corpus.end + size <= capacity else 0
    corpus.tokens[first : first + size] = -1
    corpus.tokens[first : first + len(reply)] = reply
    corpus.owners[first // group : (first + size) // group] = corpus.tenants[slot]
    corpus.end.fill_(first + size)


add_reply = by_device(add_reply_triton, add_reply_reference)
