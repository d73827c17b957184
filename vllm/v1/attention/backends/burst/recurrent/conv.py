"""The causal convolution of a tree: a node's taps are itself and its ancestors."""

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.model_executor.kernels.burst.overlap import can_overlap, start_next
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.recurrent import (
    TAPS,
    Record,
    Requests,
    States,
    block_at,
    each_request,
)
from vllm.v1.attention.backends.burst.tree import Trees

COLUMNS = 256  # This was the fastest of 128 to 1,024, on an H100.


@triton.jit(do_not_specialize=["num_reqs"])
def _tree_conv_kernel(
    x_ptr: tl.tensor,  # [rows, CHANNELS]
    x_stride: tl.tensor,
    weight_ptr: tl.tensor,  # [CHANNELS, TAPS]
    bias_ptr: tl.tensor,  # [CHANNELS] or None
    windows_ptr: tl.tensor,
    block_stride: tl.tensor,
    tap_stride: tl.tensor,
    channel_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    requests: Requests,
    num_reqs: tl.tensor,
    trees: Trees,
    record: Record,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NODES: tl.constexpr,
    REQUESTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    row, each = tl.program_id(0), tl.arange(0, REQUESTS)
    ends = tl.load(requests.query_starts + 1 + each, each < num_reqs, 1 << 30)
    request = tl.sum((ends <= row).to(tl.int32))
    if request == num_reqs:  # The row is padding.
        return
    start = tl.load(requests.query_starts + request)
    slot, node = tl.load(trees.slots + request), row - start
    if node >= NODES:
        return
    length = tl.load(requests.seq_lens + request)
    has_state = length > tl.load(requests.query_starts + request + 1) - start
    block = block_at(table_ptr + request * table_stride, length, BLOCK_SIZE)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    exists, own = channel < CHANNELS, row * CHANNELS + channel
    window = windows_ptr + block * block_stride + channel * channel_stride
    total = tl.zeros([COLUMNS], tl.float32)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, exists, 0.0).to(tl.float32)
    # Above the root, `node` counts back into the window: -1 is its newest input.
    for back in tl.static_range(TAPS):
        x = tl.load(x_ptr + (start + node) * x_stride + channel, exists & (node >= 0))
        if back == 0:
            tl.store(record.inputs + own, x, exists)
        in_window = exists & (node < 0) & has_state
        old = tl.load(window + (TAPS - 1 + node) * tap_stride, in_window, 0.0)
        weight = tl.load(weight_ptr + channel * TAPS + TAPS - 1 - back, exists)
        x = tl.where(node >= 0, x.to(tl.float32), old.to(tl.float32))
        total += x * weight.to(tl.float32)
        has_parent = (slot >= 0) & (node > 0)
        parent = tl.load(trees.parents + slot * NODES + node, has_parent, 0)
        node = tl.where(has_parent, parent, node - 1)
    tl.store(record.mixed + own, total * tl.sigmoid(total), exists)


def tree_conv_triton(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    states: States,
    requests: Requests,
    trees: Trees,
    record: Record,
) -> None:
    assert x.stride(1) == 1 and weight.is_contiguous()
    grid = min(len(x), len(record.inputs)), triton.cdiv(x.shape[1], COLUMNS)
    _tree_conv_kernel[grid](
        x,
        x.stride(0),
        weight,
        bias,
        states.windows,
        *states.windows.stride(),
        states.table,
        states.table.stride(0),
        requests,
        len(requests.seq_lens),
        trees,
        record,
        CHANNELS=x.shape[1],
        TAPS=TAPS,
        BLOCK_SIZE=states.block_size,
        NODES=trees.parents.shape[1],
        REQUESTS=triton.next_power_of_2(len(trees.slots)),
        COLUMNS=COLUMNS,
        OVERLAP=can_overlap(x.device),
    )


def parents_of(trees: Trees, request: int, count: int) -> list[int]:
    """The root's parent is given as -1."""
    if (slot := int(trees.slots[request])) < 0:
        return [*range(-1, count - 1)]
    return [-1, *trees.parents[slot, 1:count].tolist()]


def tree_conv_reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    states: States,
    requests: Requests,
    trees: Trees,
    record: Record,
) -> None:
    """Record the rows of `x`, and the SiLU of their convolution."""
    limits = trees.parents.shape[1], len(record.inputs)
    for request, rows, _, window, _ in each_request(requests, states, *limits):
        inputs = torch.cat([window.float(), x[rows].float()])
        taps = {-1: [0, *range(TAPS - 1)]}
        for node, parent in enumerate(parents_of(trees, request, len(x[rows]))):
            taps[node] = [*taps[parent][1:], TAPS - 1 + node]
        del taps[-1]
        total = (inputs[torch.tensor([*taps.values()])] * weight.T).sum(1)
        record.inputs[rows] = x[rows]
        record.mixed[rows] = torch.nn.functional.silu(
            total if bias is None else total + bias
        )


tree_conv = by_device(tree_conv_triton, tree_conv_reference)
