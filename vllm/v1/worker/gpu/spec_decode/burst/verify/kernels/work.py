"""The scratch tables that one stage leaves for the next, and helpers of all stages."""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32, murmur3_uniform64
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import FP32_MAX
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import ACCEPT_STREAM

# Kinds of request.
GREEDY = tl.constexpr(0)
UNFILTERED = tl.constexpr(1)
FILTERED = tl.constexpr(2)

# Columns of `Work.requests`, a device copy of what the sampler keeps in host memory.
KIND = tl.constexpr(0)
FIRST_ROW = tl.constexpr(1)
ANCHOR = tl.constexpr(2)  # position of the first row
SEED = tl.constexpr(3)
TOP_K = tl.constexpr(4)  # 0 for off
TEMPERATURE = tl.constexpr(5)  # the bits of an fp32, like the next two
TOP_P = tl.constexpr(6)
MIN_P = tl.constexpr(7)
SLOT = tl.constexpr(8)
LAST = tl.constexpr(9)  # deepest row that can still matter, or -1 for none
ACCEPTED = tl.constexpr(10)  # -1: as many drafts as equal the target's own draws
DRAFTS = tl.constexpr(16)  # from here, the draft that each row judges, or -1
# After a lane for each of those, the bits of each greedy draft's own noised score.

NO_ID = tl.constexpr(2**31 - 1)


class Sizes(NamedTuple):
    """Compile-time sizes. A row is cut into chunks, and a chunk into groups."""

    vocab: tl.constexpr
    width: tl.constexpr  # K + 1
    lanes: tl.constexpr  # `width`, rounded up to a power of two
    chunk: tl.constexpr
    chunks: tl.constexpr
    chunk_lanes: tl.constexpr
    group: tl.constexpr
    groups: tl.constexpr
    group_lanes: tl.constexpr
    shortlist: tl.constexpr
    candidates: tl.constexpr


class Work(NamedTuple):
    requests: torch.Tensor  # [requests, DRAFTS + 2 * lanes] int64
    # The best score in each chunk of a row, and whose it is.
    scores: torch.Tensor  # [requests, width, chunks] fp32, or fp64
    picks: torch.Tensor  # [requests, width, chunks] int32


class Summary(NamedTuple):
    """Enough about a row to find its filters' cut without reading it all again."""

    maxima: torch.Tensor  # [rows, groups]
    masses: torch.Tensor  # [rows, groups] softmax weights, relative to the maximum
    group_ids: torch.Tensor  # [rows, groups] the groups that can hold a kept token
    logits: torch.Tensor  # [rows, shortlist] those that may be kept
    tokens: torch.Tensor  # [rows, shortlist]


class Ratios(NamedTuple):
    """For requests whose drafts were sampled."""

    # A row keeps the logits above `edges`, and equal ones up to token `cuts`.
    edges: torch.Tensor  # [rows]
    cuts: torch.Tensor  # [rows]
    probs: torch.Tensor  # [rows, candidates] the target's probability of each
    # At the first position not accepted: the log of the share of each that remains.
    residual: torch.Tensor  # [requests, candidates]


@triton.jit
def request_row(work: Work, request: tl.tensor, sizes: Sizes) -> tl.tensor:
    return work.requests + request * (DRAFTS + 2 * sizes.lanes)


@triton.jit
def draft_score(row: tl.tensor, depth: tl.tensor, sizes: Sizes) -> tl.tensor:
    return row + DRAFTS + sizes.lanes + depth


@triton.jit
def load_float(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_raw(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A maximum skips NaN, so a stream of these need only have its maxima cleaned."""
    return tl.load(pointers, mask, float("-inf")).to(tl.float32)


@triton.jit
def clean(x: tl.tensor) -> tl.tensor:
    return tl.where(x >= -FP32_MAX, tl.minimum(x, FP32_MAX), float("-inf"))


@triton.jit
def load_logits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return clean(load_raw(pointers, mask))


@triton.jit
def is_kept(x: tl.tensor, ids: tl.tensor, edge: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return (x > edge) | ((x == edge) & (ids <= cut))


@triton.jit
def acceptance_uniform(
    seed: tl.tensor, anchor: tl.tensor, depth: tl.tensor, FP64: tl.constexpr
) -> tl.tensor:
    if FP64:
        u = murmur3_uniform64(seed, anchor + ACCEPT_STREAM, depth)
    else:
        u = murmur3_uniform32(seed, anchor + ACCEPT_STREAM, depth)
    return u


@triton.jit
def leading(flags: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The first lane whose flag is false. There must be one."""
    return tl.min(tl.where(flags, NO_ID, lanes))
