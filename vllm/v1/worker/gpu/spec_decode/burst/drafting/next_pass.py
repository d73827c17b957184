"""Records a draft of MTP's, and makes it the input of the next pass, in one launch."""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton

COLUMNS = tl.constexpr(1024)


class Drawn(NamedTuple):
    """These come from each request's last row of a pass."""

    tokens: torch.Tensor  # [requests]
    positions: torch.Tensor  # [requests] of that row, which may be NextPass's own
    hidden: torch.Tensor  # [requests, size] what the layer feeds back
    depth: torch.Tensor  # a scalar


class NextPass(NamedTuple):
    """Buffers at fixed addresses, each with at least a row a request."""

    drafts: torch.Tensor  # [requests, K]
    input_ids: torch.Tensor
    positions: torch.Tensor
    anchors: torch.Tensor  # by which the next draft's noise goes
    seq_lens: torch.Tensor  # 0 for padding, which stays so
    hidden: torch.Tensor
    max_len: torch.Tensor  # a scalar
    dropped: torch.Tensor  # the tokens that a bounded context leaves out of `seq_lens`


@triton.jit
def _advance_kernel(
    drawn: Drawn,
    token_stride: tl.tensor,
    hidden_stride: tl.tensor,
    out: NextPass,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(drawn.hidden + request * hidden_stride + column, column < SIZE)
    tl.store(out.hidden + request * SIZE + column, x, column < SIZE)
    if tl.program_id(1) == 0:
        token = tl.load(drawn.tokens + request * token_stride)
        position = tl.load(drawn.positions + request) + 1
        position = tl.minimum(position, tl.load(out.max_len) - 1)
        is_real = tl.load(out.seq_lens + request) > 0
        tl.store(out.drafts + request * LENGTH + tl.load(drawn.depth), token)
        tl.store(out.input_ids + request, token)
        tl.store(out.positions + request, position)
        tl.store(out.anchors + request, position + 1)
        length = position + 1 - tl.load(out.dropped + request)
        tl.store(out.seq_lens + request, length, is_real)


def advance_triton(drawn: Drawn, out: NextPass) -> None:
    count, size = drawn.hidden.shape
    assert drawn.hidden.stride(1) == 1 and out.drafts.is_contiguous()
    _advance_kernel[count, triton.cdiv(size, COLUMNS.value)](
        drawn,
        drawn.tokens.stride(0),
        drawn.hidden.stride(0),
        out,
        LENGTH=out.drafts.shape[1],
        SIZE=size,
    )


def advance_reference(drawn: Drawn, out: NextPass) -> None:
    rows = slice(len(drawn.hidden))
    positions = (drawn.positions + 1).minimum(out.max_len - 1)
    out.drafts[rows, int(drawn.depth)] = drawn.tokens
    out.input_ids[rows] = drawn.tokens
    out.positions[rows], out.anchors[rows] = positions, positions + 1
    out.seq_lens[rows] = (positions + 1 - out.dropped[rows]) * (out.seq_lens[rows] > 0)
    out.hidden[rows] = drawn.hidden


advance = by_device(advance_triton, advance_reference)
