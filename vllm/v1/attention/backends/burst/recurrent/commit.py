"""Replays each request's accepted rows on its states, in all layers at once.

This is plain decoding's recurrence in fp32, so the state owes nothing to the rounding
of the closed form. Where a path fills a block, the state at that point goes to that
block, for the prefix cache.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.recurrent import (
    Heads,
    Record,
    Requests,
    States,
    block_at,
    each_request,
)
from vllm.v1.attention.backends.burst.recurrent.conv import COLUMNS
from vllm.v1.attention.backends.burst.recurrent.scan import advance

# A program holds so many rows of a head's state, with so many warps. These were the
# fastest of seven on an H100.
VALUES, NUM_WARPS = 8, 1


class Accepted(NamedTuple):
    slots: torch.Tensor  # [requests] as in `Trees`: -1 where the rows are a chain
    nodes: torch.Tensor  # [requests, nodes] each tree's path
    num_rejected: torch.Tensor  # [requests]


class AllStates:
    """Holds the pages of layers that differ only in where they lie."""

    def __init__(self, layers: Sequence[States]):
        self.layers, first = layers, layers[0][:3]
        gaps = []
        for layer in layers:
            pairs = [*zip(layer[:3], first, strict=True)]
            assert all(x.stride() == base.stride() for x, base in pairs)
            gaps.append([(x.data_ptr() - y.data_ptr()) // x.itemsize for x, y in pairs])
        # Triton loads several numbers at once only if it knows that they are aligned.
        self.alignment = gcd(8, *(gap for layer in gaps for gap in layer[:2]))
        self.offsets = torch.tensor(gaps, device="cpu").to(
            first[0].device, non_blocking=True
        )


@triton.jit
def _find_rows(
    requests: Requests, accepted: Accepted, request: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Give the first row, those accepted, and the tokens before and with all rows."""
    start = tl.load(requests.query_starts + request)
    count = tl.load(requests.query_starts + request + 1) - start
    length = tl.load(requests.seq_lens + request)
    kept = count - tl.load(accepted.num_rejected + request).to(tl.int32)
    return start, kept, length - count, length


@triton.jit
def _node_at(
    accepted: Accepted, request: tl.tensor, depth: tl.tensor, NODES: tl.constexpr
) -> tl.tensor:
    node = tl.load(accepted.nodes + request * NODES + depth)
    return tl.where(tl.load(accepted.slots + request) >= 0, node, depth)


@triton.jit
def _commit_windows_kernel(
    inputs_ptr: tl.tensor,  # [layers, max_rows, CHANNELS]
    max_rows: tl.tensor,
    windows_ptr: tl.tensor,
    block_stride: tl.tensor,
    tap_stride: tl.tensor,
    channel_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    offsets_ptr: tl.tensor,  # [layers, 3] of windows, matrices and table
    requests: Requests,
    accepted: Accepted,
    CHANNELS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NODES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    layer, request = tl.program_id(1).to(tl.int64), tl.program_id(2)
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    exists = channel < CHANNELS
    start, kept, before, length = _find_rows(requests, accepted, request)
    table = table_ptr + tl.load(offsets_ptr + 3 * layer + 2) + request * table_stride
    offset = tl.multiple_of(tl.load(offsets_ptr + 3 * layer), ALIGNMENT)
    windows = windows_ptr + offset + channel * channel_stride
    running = windows + block_at(table, length, BLOCK_SIZE) * block_stride
    old = tl.load(running, exists & (before > 0), 0.0)
    middle = tl.load(running + tap_stride, exists & (before > 0), 0.0)
    new = tl.load(running + 2 * tap_stride, exists & (before > 0), 0.0)
    for depth in range(kept):
        row = layer * max_rows + start + _node_at(accepted, request, depth, NODES)
        x = tl.load(inputs_ptr + row * CHANNELS + channel, exists)
        old, middle, new = middle, new, x.to(new.dtype)
        if (before + depth + 1) % BLOCK_SIZE == 0:
            full = block_at(table, before + depth + 1, BLOCK_SIZE) * block_stride
            tl.store(windows + full, old, exists)
            tl.store(windows + full + tap_stride, middle, exists)
            tl.store(windows + full + 2 * tap_stride, new, exists)
    tl.store(running, old, exists)
    tl.store(running + tap_stride, middle, exists)
    tl.store(running + 2 * tap_stride, new, exists)


@triton.jit
def _commit_matrices_kernel(
    record: Record,  # of all layers
    max_rows: tl.tensor,
    matrices_ptr: tl.tensor,
    block_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    offsets_ptr: tl.tensor,
    requests: Requests,
    accepted: Accepted,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_DELTA_NET: tl.constexpr,
    K_START: tl.constexpr,
    V_START: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NODES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    layer, request = tl.program_id(1).to(tl.int64), tl.program_id(2)
    tiles: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    head, key = tl.program_id(0) // tiles, tl.arange(0, KEYS)[None, :]
    value = (tl.program_id(0) % tiles * VALUES + tl.arange(0, VALUES))[:, None]
    is_key, is_value = key < KEY_SIZE, value < VALUE_SIZE
    start, kept, before, length = _find_rows(requests, accepted, request)
    table = table_ptr + tl.load(offsets_ptr + 3 * layer + 2) + request * table_stride
    offset = tl.multiple_of(tl.load(offsets_ptr + 3 * layer + 1), ALIGNMENT)
    matrices = matrices_ptr + offset + (head * VALUE_SIZE + value) * KEY_SIZE + key
    running = matrices + block_at(table, length, BLOCK_SIZE) * block_stride
    state = tl.load(running, is_key & is_value & (before > 0), 0.0).to(tl.float32)
    keys = K_START + head // (HEADS // KEY_HEADS) * KEY_SIZE + key
    for depth in range(kept):
        row = layer * max_rows + start + _node_at(accepted, request, depth, NODES)
        mixed = record.mixed + row * CHANNELS
        gates = record.gates + (row * HEADS + head) * 3
        k = tl.load(mixed + keys, is_key, 0.0).to(tl.float32) * tl.load(gates + 2)
        v = tl.load(mixed + V_START + head * VALUE_SIZE + value, is_value, 0.0)
        v, state = v.to(tl.float32), state * tl.load(gates)
        if IS_DELTA_NET:
            v -= tl.sum(state * k, 1, keep_dims=True)
        state += v * tl.load(gates + 1) * k
        if (before + depth + 1) % BLOCK_SIZE == 0:
            full = block_at(table, before + depth + 1, BLOCK_SIZE) * block_stride
            tl.store(matrices + full, state, is_key & is_value)
    tl.store(running, state, is_key & is_value)


def commit_triton(
    heads: Heads,
    states: AllStates,
    requests: Requests,
    accepted: Accepted,
    record: Record,
) -> None:
    first, (num_layers, max_rows, _) = states.layers[0], record.inputs.shape
    rest = first.table, first.table.stride(0), states.offsets, requests, accepted
    sizes = heads.channels, first.block_size, accepted.nodes.shape[1], states.alignment
    grid = num_layers, len(requests.seq_lens)
    _commit_windows_kernel[triton.cdiv(heads.channels, COLUMNS), *grid](
        record.inputs,
        max_rows,
        first.windows,
        *first.windows.stride(),
        *rest,
        *sizes,
        COLUMNS,
    )
    tiles = heads.num_heads * triton.cdiv(heads.value_size, VALUES)
    _commit_matrices_kernel[tiles, *grid](
        record,
        max_rows,
        first.matrices,
        first.matrices.stride(0),
        *rest,
        *heads,
        *heads.starts[1:],
        *sizes,
        triton.next_power_of_2(heads.key_size),
        VALUES,
        num_warps=NUM_WARPS,
    )


def commit_reference(
    heads: Heads,
    states: AllStates,
    requests: Requests,
    accepted: Accepted,
    record: Record,
) -> None:
    limits = accepted.nodes.shape[1], record.inputs.shape[1]
    for layer, inputs, mixed, gates in zip(states.layers, *record, strict=True):
        for request, rows, block, window, matrix in each_request(
            requests, layer, *limits
        ):
            count, is_tree = rows.stop - rows.start, accepted.slots[request] >= 0
            path = accepted.nodes[request].tolist() if is_tree else range(count)
            length = int(requests.seq_lens[request]) - count
            _, k, v = heads.split(mixed[rows])
            for node in path[: count - int(accepted.num_rejected[request])]:
                window = torch.cat([window[1:], inputs[rows][node, None].to(window)])
                matrix = advance(heads, matrix, k[node], v[node], gates[rows][node])
                length += 1
                if length % layer.block_size == 0:
                    full = int(layer.table[request, length // layer.block_size - 1])
                    layer.windows[full], layer.matrices[full] = window, matrix
            layer.windows[block], layer.matrices[block] = window, matrix


commit = by_device(commit_triton, commit_reference)
