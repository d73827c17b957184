"""Bounds the draft's attention by taking the middle pages out of its page tables.

Cached keys carry their own rotation, so attention does not notice. The first pages
stay, since models rest their attention there. vLLM gathers the tables anew for
each step.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton


class Bound(NamedTuple):
    recent: int  # at least this many of the latest tokens stay
    unit: int  # tokens stay at the start, and go, in this many; every page divides it

    @property
    def longest(self) -> int:
        return self.recent + 2 * self.unit - 1


@triton.jit
def _drop_pages_kernel(
    table_ptr: tl.tensor,  # in and out [requests, pages]
    table_stride: tl.tensor,
    seq_lens_ptr: tl.tensor,  # [requests], and out if SHORTENS
    RECENT: tl.constexpr,
    UNIT: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
    SHORTENS: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    length = tl.load(seq_lens_ptr + request)
    dropped = tl.maximum(length - RECENT - UNIT, 0) // UNIT * UNIT
    page = UNIT // PAGE + tl.arange(0, LANES)
    places = table_ptr + request * table_stride + page
    kept = page * PAGE < length - dropped
    moved = tl.load(places + dropped // PAGE, kept)
    tl.debug_barrier()
    tl.store(places, moved, kept)
    if SHORTENS:
        tl.store(seq_lens_ptr + request, length - dropped)


def drop_pages_triton(
    tables: list[tuple[torch.Tensor, int]], seq_lens: torch.Tensor, bound: Bound
) -> None:
    for left, (table, page) in enumerate(tables, 1 - len(tables)):
        lanes = triton.next_power_of_2(triton.cdiv(bound.recent + bound.unit, page))
        _drop_pages_kernel[(len(seq_lens),)](
            table, table.stride(0), seq_lens, *bound, page, lanes, left == 0
        )


def drop_pages_reference(
    tables: list[tuple[torch.Tensor, int]], seq_lens: torch.Tensor, bound: Bound
) -> None:
    """`tables` come with the tokens in one of their pages."""
    for request, length in enumerate(seq_lens.tolist()):
        dropped = max((length - bound.recent) // bound.unit - 1, 0) * bound.unit
        seq_lens[request] -= dropped
        for table, page in tables:
            first = bound.unit // page
            recent = table[request, first + dropped // page : -(-length // page)]
            table[request, first : first + len(recent)] = recent.clone()


drop_pages = by_device(drop_pages_triton, drop_pages_reference)
