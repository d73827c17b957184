"""Short prefills on a recurrent layer, in launches that a CUDA graph can replay.

vLLM's kernels are planned on the host for each step's prompts. These find the prompts
on the device, so a step with a prefill can share a graph with trees. Nothing is drafted
here, so they write the states at once.

A head goes through a prompt in chunks. With the names of scan.py, a chunk of n rows is

    U = (I + A)^-1 rate (V - exp(G) K S^T)
    O = exp(G) Q S^T + (D Q K^T) U
    S = exp(G_n) S + U^T exp(G_n - G) K
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device, card_of
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.recurrent import (
    TAPS,
    Heads,
    Requests,
    States,
    block_at,
    each_request,
)
from vllm.v1.attention.backends.burst.recurrent.scan import (
    EPSILON,
    Gates,
    advance,
    invert,
    load_gates,
    read_rows,
)

# The convolution's tile, and then the rows of a chunk and the values of one program.
# A larger chunk, or more values, would not fit in Hopper's registers.
CONV_ROWS, CONV_COLUMNS, CHUNK_ROWS, VALUES = 32, 64, 16, 32


class Prefills(NamedTuple):
    requests: Requests  # Those that have drafts have no rows here.
    # For the prefix cache, vLLM may ask for a state from the middle of a prompt.
    checkpoints: torch.Tensor  # [requests, 2] the rows before it or 0, and its block


@triton.jit
def _rank_requests(
    requests: Requests, num_reqs: tl.tensor, REQUESTS: tl.constexpr
) -> tl.tensor:
    """Count the requests that have rows, up to each one."""
    each = tl.arange(0, REQUESTS)
    ends = tl.load(requests.query_starts + 1 + each, each < num_reqs, 0)
    starts = tl.load(requests.query_starts + each, each < num_reqs, 0)
    return tl.cumsum((ends > starts).to(tl.int32))


@triton.jit
def _load_inputs(
    x: tl.tensor,  # [1, COLUMNS] pointers into the request's first row
    x_stride: tl.tensor,
    window: tl.tensor,  # [1, COLUMNS] pointers into the tap after its newest
    tap_stride: tl.tensor,
    has_state: tl.tensor,
    row: tl.tensor,  # [rows, 1], which is negative for an input of an earlier step
    exists: tl.tensor,
) -> tl.tensor:
    new = tl.load(x + row * x_stride, exists & (row >= 0), 0.0)
    old = tl.load(window + row * tap_stride, exists & (row < 0) & has_state, 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit(do_not_specialize=["num_reqs"])
def _prefill_conv_kernel(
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
    checkpoints_ptr: tl.tensor,
    mixed_ptr: tl.tensor,  # out [rows, CHANNELS]
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    REQUESTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program has all rows of its channels, so it may overwrite their window."""
    await_inputs(OVERLAP)
    start_next(OVERLAP)
    ranks = _rank_requests(requests, num_reqs, REQUESTS)
    tiles: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    for item in range(tl.program_id(0), tl.max(ranks) * tiles, tl.num_programs(0)):
        request = tl.sum((ranks <= item // tiles).to(tl.int32))
        start = tl.load(requests.query_starts + request)
        count = tl.load(requests.query_starts + request + 1) - start
        length = tl.load(requests.seq_lens + request)
        block = block_at(table_ptr + request * table_stride, length, BLOCK_SIZE)
        channel = (item % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        is_channel, has_state = channel < CHANNELS, length > count
        x = x_ptr + start.to(tl.int64) * x_stride + channel
        windows = windows_ptr + channel * channel_stride
        past = windows + block * block_stride + (TAPS - 1) * tap_stride
        for first in range(0, count, ROWS):
            row = (first + tl.arange(0, ROWS))[:, None]
            exists, total = (
                is_channel & (row < count),
                tl.zeros([ROWS, COLUMNS], tl.float32),
            )
            if bias_ptr is not None:
                total += tl.load(bias_ptr + channel, is_channel).to(tl.float32)
            for back in tl.static_range(TAPS):
                weight = tl.load(
                    weight_ptr + channel * TAPS + TAPS - 1 - back, is_channel
                )
                total += weight.to(tl.float32) * _load_inputs(
                    x, x_stride, past, tap_stride, has_state, row - back, exists
                )
            mixed = mixed_ptr + (start + row) * CHANNELS + channel
            tl.store(mixed, total * tl.sigmoid(total), exists)

        tap = tl.arange(0, TAPS)[:, None]
        exists, back = is_channel & (tap < TAPS - 1), TAPS - 1 - tap
        stop = tl.load(checkpoints_ptr + 2 * request)
        kept = tl.load(checkpoints_ptr + 2 * request + 1).to(tl.int64)
        at_stop = _load_inputs(
            x, x_stride, past, tap_stride, has_state, stop - back, exists
        )
        at_end = _load_inputs(
            x, x_stride, past, tap_stride, has_state, count - back, exists
        )
        tl.debug_barrier()
        windows += tap * tap_stride
        tl.store(windows + kept * block_stride, at_stop, exists & (stop > 0))
        tl.store(windows + block * block_stride, at_end, exists)


@triton.jit(do_not_specialize=["num_reqs"])
def _prefill_scan_kernel(
    mixed_ptr: tl.tensor,  # [rows, CHANNELS]
    gates: Gates,
    steps_stride: tl.tensor,
    extra_stride: tl.tensor,
    matrices_ptr: tl.tensor,
    block_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    requests: Requests,
    num_reqs: tl.tensor,
    checkpoints_ptr: tl.tensor,
    out_ptr: tl.tensor,  # out [rows, HEADS, VALUE_SIZE]
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_DELTA_NET: tl.constexpr,
    Q_START: tl.constexpr,
    K_START: tl.constexpr,
    V_START: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    REQUESTS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    ranks = _rank_requests(requests, num_reqs, REQUESTS)
    await_inputs(OVERLAP)
    node, key = tl.arange(0, ROWS), tl.arange(0, KEYS)
    tiles: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    num_items = tl.max(ranks) * HEADS * tiles
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        request = tl.sum((ranks <= item // (HEADS * tiles)).to(tl.int32))
        head, value = (
            item // tiles % HEADS,
            item % tiles * VALUES + tl.arange(0, VALUES),
        )
        start = tl.load(requests.query_starts + request)
        count = tl.load(requests.query_starts + request + 1) - start
        length = tl.load(requests.seq_lens + request)
        block = block_at(table_ptr + request * table_stride, length, BLOCK_SIZE)
        stop = tl.load(checkpoints_ptr + 2 * request)
        kept = tl.load(checkpoints_ptr + 2 * request + 1).to(tl.int64)
        is_key, is_value = key < KEY_SIZE, (value < VALUE_SIZE)[None, :]
        column = head * VALUE_SIZE + value[None, :]
        matrices = matrices_ptr + column * KEY_SIZE + key[:, None]
        in_state = is_key[:, None] & is_value
        state = tl.load(
            matrices + block * block_stride, in_state & (length > count), 0.0
        )
        state, done = state.to(tl.float32), 0  # This is S^T.
        while done < count:
            size = tl.minimum(tl.where(done < stop, stop, count) - done, ROWS)
            real, row = node < size, start + done + node
            log_decay, rate = load_gates(
                gates, steps_stride, extra_stride, row, head, real, IS_DELTA_NET
            )
            log_decay = tl.where(real, log_decay, 0.0)
            total, whole = tl.cumsum(log_decay), tl.sum(log_decay)
            sees = real[:, None] & (node[None, :] <= node[:, None])
            between = tl.exp(tl.where(sees, total[:, None] - total[None, :], -1e30))
            mixed = mixed_ptr + row[:, None] * CHANNELS
            keys = mixed + head // (HEADS // KEY_HEADS) * KEY_SIZE + key[None, :]
            q = tl.load(keys + Q_START, real[:, None] & is_key[None, :], 0.0)
            k = tl.load(keys + K_START, real[:, None] & is_key[None, :], 0.0)
            v = tl.load(mixed + V_START + column, real[:, None] & is_value, 0.0)
            mix = between * tl.dot(q, k.T, input_precision=PRECISION)
            if IS_DELTA_NET:
                links = between * tl.dot(k, k.T, input_precision=PRECISION)
            q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
            out = tl.dot(q, state, input_precision=PRECISION) * tl.exp(total)[:, None]
            weight = tl.exp(whole - total)
            if IS_DELTA_NET:
                k_scale = tl.rsqrt(tl.sum(k * k, 1) + EPSILON)
                links *= (rate * k_scale)[:, None] * k_scale[None, :]
                inverse = invert(links, tl.where(real, node, 0), ROWS, PRECISION)
                known = tl.dot(k, state, input_precision=PRECISION)
                v = (v - known * (tl.exp(total) * k_scale)[:, None]) * rate[:, None]
                # With the key's scale in the updates, keys are used as they were read.
                updates = (
                    tl.dot(inverse, v, input_precision=PRECISION) * k_scale[:, None]
                )
                out = tl.dot(mix, updates, out, input_precision=PRECISION)
                out *= tl.rsqrt((tl.sum(q * q, 1) + EPSILON) * KEY_SIZE)[:, None]
            else:
                updates = v * rate[:, None]
                out += v * tl.load(gates.extra + head).to(tl.float32)
                out = tl.dot(mix, updates, out, input_precision=PRECISION)
            outs = out_ptr + row[:, None] * HEADS * VALUE_SIZE + column
            tl.store(outs, out, real[:, None] & is_value)
            updates = tl.where(real[:, None], updates * weight[:, None], 0.0)
            state = tl.dot(
                k.T, updates, state * tl.exp(whole), input_precision=PRECISION
            )
            done += size
            if done == stop:
                tl.store(matrices + kept * block_stride, state, in_state)
        tl.store(matrices + block * block_stride, state, in_state)


def prefill_triton(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    heads: Heads,
    gates: Gates,
    states: States,
    prefills: Prefills,
    out: torch.Tensor,
) -> None:
    assert x.stride(1) == 1 and weight.is_contiguous() and out.is_contiguous()
    requests, mixed = prefills.requests, x.new_empty(x.shape)
    common = states.table, states.table.stride(0), requests, len(requests.seq_lens)
    sizes = dict(CHANNELS=heads.channels, BLOCK_SIZE=states.block_size)
    sizes["REQUESTS"] = triton.next_power_of_2(len(prefills.checkpoints))
    sizes |= overlap_options(x.device)
    num_sms = card_of(x.device).num_sms
    _prefill_conv_kernel[(4 * num_sms,)](
        x,
        x.stride(0),
        weight,
        bias,
        states.windows,
        *states.windows.stride(),
        *common,
        prefills.checkpoints,
        mixed,
        TAPS=TAPS,
        ROWS=CONV_ROWS,
        COLUMNS=CONV_COLUMNS,
        **sizes,
    )
    _prefill_scan_kernel[(2 * num_sms,)](
        mixed,
        gates,
        gates.steps.stride(0),
        gates.extra.stride(0),
        states.matrices,
        states.matrices.stride(0),
        *common,
        prefills.checkpoints,
        out,
        *heads,
        *heads.starts,
        ROWS=CHUNK_ROWS,
        KEYS=max(triton.next_power_of_2(heads.key_size), 16),
        VALUES=VALUES,
        # TF32 is finer than the 16 bits in which vLLM's prefill multiplies.
        PRECISION="ieee" if out.itemsize == 4 else "tf32",
        num_stages=1,
        **sizes,
    )


def prefill_reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    heads: Heads,
    gates: Gates,
    states: States,
    prefills: Prefills,
    out: torch.Tensor,
) -> None:
    """Write the rows' output and the states after them, token by token."""
    each = each_request(prefills.requests, states, len(x), len(x))
    for request, rows, block, window, matrix in each:
        inputs = torch.cat([window.float(), x[rows].float()])
        total = (inputs.unfold(0, TAPS, 1) * weight).sum(2)
        mixed = torch.nn.functional.silu(total if bias is None else total + bias)
        q, k, v, skipped, kept = read_rows(heads, gates, mixed.to(x.dtype), rows)
        stop, checkpoint = prefills.checkpoints[request].tolist()
        for row in range(len(q)):
            matrix = advance(heads, matrix, k[row], v[row], kept[row])
            result = (matrix @ q[row, ..., None])[..., 0] + skipped[row]
            out[rows.start + row] = result.view_as(out[0])
            for end, place in (stop, checkpoint), (len(q), block):
                if row + 1 == end:
                    states.windows[place] = inputs[end : end + TAPS - 1]
                    states.matrices[place] = matrix


prefill = by_device(prefill_triton, prefill_reference)
