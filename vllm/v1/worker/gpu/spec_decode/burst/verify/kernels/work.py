"""The stages pass these scratch tables on to each other, and share these helpers."""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32, murmur3_uniform64
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import FP32_MAX
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import columns as col
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import ACCEPT_STREAM

NO_ID = tl.constexpr(2**31 - 1)


class Sizes(NamedTuple):
    """A row is cut into chunks, and a chunk into groups. Padding is to a power of 2."""

    vocab: tl.constexpr
    width: tl.constexpr  # K + 1
    padded_width: tl.constexpr
    chunk: tl.constexpr
    chunks: tl.constexpr
    padded_chunks: tl.constexpr
    group: tl.constexpr
    groups: tl.constexpr
    padded_groups: tl.constexpr
    shortlist: tl.constexpr
    candidates: tl.constexpr


class Workspace(NamedTuple):
    requests: torch.Tensor  # [requests, columns] int64, as columns.py describes
    # A score is logit / temperature + noise. Each chunk leaves its best, and the token.
    scores: torch.Tensor  # [requests, width, chunks] fp32, or fp64
    picks: torch.Tensor  # [requests, width, chunks] int32


class Summary(NamedTuple):
    """A summary lets the filters find their cutoff without reading a row again."""

    maxima: torch.Tensor  # [rows, groups]
    masses: torch.Tensor  # [rows, groups] softmax weights, relative to the maximum
    group_ids: torch.Tensor  # [rows, groups] the groups that can hold a kept token
    logits: torch.Tensor  # [rows, shortlist] those that may be kept
    tokens: torch.Tensor  # [rows, shortlist]


class Ratios(NamedTuple):
    """These tables serve rejection sampling, for drafts that were sampled."""

    # A row keeps the logits above `edges`, and equal ones up to token `cuts`.
    edges: torch.Tensor  # [rows]
    cuts: torch.Tensor  # [rows]
    probs: torch.Tensor  # [rows, candidates] the target's probability of each
    # At the first position not accepted: the log of each one's remaining fraction.
    residual: torch.Tensor  # [requests, candidates]


@triton.jit
def request_row(work: Workspace, request: tl.tensor, sizes: Sizes) -> tl.tensor:
    return work.requests + request * (col.DRAFTS + 2 * sizes.padded_width)


@triton.jit
def draft_score(row: tl.tensor, depth: tl.tensor, sizes: Sizes) -> tl.tensor:
    return row + col.DRAFTS + sizes.padded_width + depth


@triton.jit
def load_float(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_raw(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The result may have NaN. A maximum skips those, so it can be cleaned later."""
    return tl.load(pointers, mask, float("-inf")).to(tl.float32)


@triton.jit
def clean(x: tl.tensor) -> tl.tensor:
    """Maps NaN to -inf, and +inf to FP32_MAX. Finite logits stay as they are."""
    return tl.where(x >= -FP32_MAX, tl.minimum(x, FP32_MAX), float("-inf"))


@triton.jit
def load_logits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return clean(load_raw(pointers, mask))


@triton.jit
def is_kept(x: tl.tensor, ids: tl.tensor, edge: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """The filters keep logits above `edge`, and equal ones up to token id `cut`."""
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
def first_false(flags: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Returns the first of `indices` whose flag is false. There must be one."""
    return tl.min(tl.where(flags, NO_ID, indices))
