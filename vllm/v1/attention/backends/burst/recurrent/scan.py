"""A recurrent layer's output at every node of a tree, from one read of its state.

Let G be the log decay summed from the root, and D[i, j] = exp(G_i - G_j) where j is i
or its ancestor, and 0 elsewhere. A delta net's updates U solve a triangular system:

    (I + A) U = rate (V - exp(G) K S^T),   A = rate D (K K^T) off the diagonal
    O = exp(G) Q S^T + (D Q K^T) U

With M = (D Q K^T) (I + A)^-1 rate, that is O = (exp(G) Q - M exp(G) K) S^T + M V. So
the state meets one matrix product. Mamba2 has no A, and no term in K S^T.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device, card_of
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.recurrent import (
    Heads,
    Record,
    Requests,
    States,
    block_at,
    each_request,
)
from vllm.v1.attention.backends.burst.recurrent.conv import parents_of
from vllm.v1.attention.backends.burst.tree import Trees

# vLLM's delta nets add this to a key's squared length.
EPSILON = tl.constexpr(1e-6)


class Gates(NamedTuple):
    """With step = softplus(steps + bias), the log decay is step times A."""

    steps: torch.Tensor  # [rows, heads]: a delta net's `a`, or Mamba2's `dt`
    bias: torch.Tensor  # [heads]
    decay_rates: torch.Tensor  # [heads]: a delta net's log(-A), or Mamba2's A
    # A delta net's rate is the sigmoid of `b`, [rows, heads], times `rate_scale`.
    # Mamba2's is the step, and this is its D, [heads], by which values pass through.
    extra: torch.Tensor
    rate_scale: float = 1.0


class Tiling(NamedTuple):
    values: int  # of the state in each pass
    num_warps: int
    num_stages: int
    programs_per_sm: int


# By the most rows of a request in a launch. They come from timings on an H100.
TILINGS = {16: Tiling(32, 4, 3, 4), 32: Tiling(128, 4, 1, 2), 64: Tiling(32, 4, 2, 2)}


@triton.jit
def load_gates(
    gates: Gates,
    steps_stride: tl.tensor,
    extra_stride: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    IS_DELTA_NET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Give each row's log decay and rate."""
    step = tl.load(gates.steps + row * steps_stride + head, real, 0.0)
    step = step.to(tl.float32) + tl.load(gates.bias + head).to(tl.float32)
    step = tl.where(step <= 20, tl.log(1 + tl.exp(step)), step)
    decay_rate, rate = tl.load(gates.decay_rates + head).to(tl.float32), step
    if IS_DELTA_NET:
        decay_rate = -tl.exp(decay_rate)
        rate = tl.load(gates.extra + row * extra_stride + head, real, 0.0)
        rate = tl.sigmoid(rate.to(tl.float32)) * gates.rate_scale
    return step * decay_rate, rate


@triton.jit
def invert(
    links: tl.tensor,  # [ROWS, ROWS] A
    depths: tl.tensor,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Invert I + A within bands of depth, and double the bands until one is left.

    Each intermediate is a true inverse, so it stays small. The powers of A, from which
    the inverse also follows, grow without bound on a run of one token.
    """
    node = tl.arange(0, ROWS)
    apart = depths[:, None] ^ depths[None, :]
    inverse = tl.where(node[:, None] == node[None, :], 1.0, 0.0)
    inverse -= tl.where(apart == 1, links, 0.0)
    band, deepest = 2, tl.max(depths)
    while band <= deepest:
        across = tl.where((apart >= band) & (apart < 2 * band), links, 0.0)
        across = tl.dot(inverse, across, input_precision=PRECISION)
        inverse -= tl.dot(across, inverse, input_precision=PRECISION)
        band *= 2
    return inverse


@triton.jit(do_not_specialize=["num_reqs", "max_rows"])
def _tree_scan_kernel(
    record: Record,
    max_rows: tl.tensor,
    gates: Gates,
    steps_stride: tl.tensor,
    extra_stride: tl.tensor,
    matrices_ptr: tl.tensor,
    block_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    requests: Requests,
    num_reqs: tl.tensor,
    trees: Trees,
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
    NODES: tl.constexpr,
    REQUESTS: tl.constexpr,
    MIN_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The programs share the heads of the requests that have MIN_ROWS to ROWS rows."""
    each, node, key = tl.arange(0, REQUESTS), tl.arange(0, ROWS), tl.arange(0, KEYS)
    ends = tl.load(requests.query_starts + 1 + each, each < num_reqs, 0)
    counts = ends - tl.load(requests.query_starts + each, each < num_reqs, 0)
    fits = (counts >= MIN_ROWS) & (counts <= min(ROWS, NODES)) & (ends <= max_rows)
    ranks = tl.cumsum(fits.to(tl.int32))
    for item in range(tl.program_id(0), tl.max(ranks) * HEADS, tl.num_programs(0)):
        request, head = tl.sum((ranks <= item // HEADS).to(tl.int32)), item % HEADS
        start = tl.load(requests.query_starts + request)
        count = tl.load(requests.query_starts + request + 1) - start
        real = node < count
        length, row = tl.load(requests.seq_lens + request), start + node
        block = block_at(table_ptr + request * table_stride, length, BLOCK_SIZE)
        slot = tl.load(trees.slots + request)
        in_tree = real & (slot >= 0)
        depths = tl.load(trees.depths + slot * NODES + node, in_tree, 0)
        depths = tl.where(real & (slot < 0), node, depths)
        bits = tl.load(trees.ancestors + slot * NODES + node, in_tree, -1)
        sees = (bits[:, None] >> node[None, :].to(tl.int64)) & 1 != 0
        sees &= real[:, None] & (node[None, :] <= node[:, None])

        log_decay, rate = load_gates(
            gates, steps_stride, extra_stride, row, head, real, IS_DELTA_NET
        )
        total = tl.sum(tl.where(sees, log_decay[None, :], 0.0), 1)
        between = tl.exp(tl.where(sees, total[:, None] - total[None, :], -1e30))
        from_state = tl.exp(total)

        mixed = record.mixed + row[:, None] * CHANNELS
        keys = mixed + head // (HEADS // KEY_HEADS) * KEY_SIZE + key[None, :]
        is_key = key[None, :] < KEY_SIZE
        q = tl.load(keys + Q_START, real[:, None] & is_key, 0.0)
        k = tl.load(keys + K_START, real[:, None] & is_key, 0.0)
        mix = between * tl.dot(q, k.T, input_precision=PRECISION)
        is_self = node[:, None] == node[None, :]
        if IS_DELTA_NET:
            links = tl.dot(k, k.T, input_precision=PRECISION)
            k_scale = tl.rsqrt(tl.sum(tl.where(is_self, links, 0.0), 1) + EPSILON)
            links *= between * (rate * k_scale)[:, None] * k_scale[None, :]
            inverse = invert(links, depths, ROWS, PRECISION)
            q = q.to(tl.float32)
            q_scale = tl.rsqrt((tl.sum(q * q, 1) + EPSILON) * KEY_SIZE)
            mix *= q_scale[:, None] * k_scale[None, :]
            mix = tl.dot(mix, inverse, input_precision=PRECISION) * rate[None, :]
            reads = tl.dot(
                mix * -(from_state * k_scale)[None, :],
                k.to(tl.float32),
                q * (from_state * q_scale)[:, None],
                input_precision=PRECISION,
            )
        else:
            k_scale = tl.full([ROWS], 1.0, tl.float32)
            skip = tl.load(gates.extra + head).to(tl.float32)
            mix = mix * rate[None, :] + tl.where(is_self, skip, 0.0)
            reads = q.to(tl.float32) * from_state[:, None]
        kept = record.gates + (row * HEADS + head) * 3
        tl.store(kept, tl.exp(log_decay), real)
        tl.store(kept + 1, rate, real)
        tl.store(kept + 2, k_scale, real)

        matrix = matrices_ptr + block * block_stride + head * VALUE_SIZE * KEY_SIZE
        for first in range(0, VALUE_SIZE, VALUES):
            value = first + tl.arange(0, VALUES)
            exists = value < VALUE_SIZE
            places = matrix + value[:, None] * KEY_SIZE + key[None, :]
            state = tl.load(places, exists[:, None] & is_key & (length > count), 0.0)
            column = head * VALUE_SIZE + value[None, :]
            wanted = real[:, None] & exists[None, :]
            v = tl.load(mixed + V_START + column, wanted, 0.0).to(tl.float32)
            out = tl.dot(mix, v, input_precision=PRECISION)
            out = tl.dot(reads, state.to(tl.float32).T, out, input_precision=PRECISION)
            tl.store(out_ptr + row[:, None] * HEADS * VALUE_SIZE + column, out, wanted)


def _launches(max_count: int) -> list[tuple[int, int]]:
    """In a large step most requests have few rows, and the largest tile would waste."""
    if max_count <= 32:
        return [(1, 16 if max_count <= 16 else 32)]
    return [(1, 16), (17, 64)]


def tree_scan_triton(
    heads: Heads,
    gates: Gates,
    states: States,
    requests: Requests,
    trees: Trees,
    record: Record,
    out: torch.Tensor,
) -> None:
    assert out.is_contiguous() and gates.steps.stride(1) == gates.extra.stride(-1) == 1
    num_reqs, num_nodes = len(requests.seq_lens), trees.parents.shape[1]
    for min_rows, rows in _launches(min(len(out), num_nodes)):
        tiling = TILINGS[rows]
        max_items = min(num_reqs, len(out) // min_rows) * heads.num_heads
        grid = min(max_items, tiling.programs_per_sm * card_of(out.device).num_sms)
        _tree_scan_kernel[(grid,)](
            record,
            len(record.mixed),
            gates,
            gates.steps.stride(0),
            gates.extra.stride(0),
            states.matrices,
            states.matrices.stride(0),
            states.table,
            states.table.stride(0),
            requests,
            num_reqs,
            trees,
            out,
            *heads,
            *heads.starts,
            CHANNELS=heads.channels,
            BLOCK_SIZE=states.block_size,
            NODES=num_nodes,
            REQUESTS=triton.next_power_of_2(len(trees.slots)),
            MIN_ROWS=min_rows,
            ROWS=rows,
            KEYS=max(triton.next_power_of_2(heads.key_size), 16),
            VALUES=tiling.values,
            # TF32 is finer than a 16-bit output, and no state is made from it.
            PRECISION="ieee" if out.itemsize == 4 else "tf32",
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )


def advance(
    heads: Heads,
    matrix: torch.Tensor,  # [heads, value size, key size]
    k: torch.Tensor,
    v: torch.Tensor,
    gates: torch.Tensor,  # [heads, 3] as in a `Record`
) -> torch.Tensor:
    """Give the state after one more token."""
    decay, rate, k_scale = gates[:, :, None, None].unbind(1)
    matrix, k, v = matrix * decay, k[:, None] * k_scale, v[..., None]
    return matrix + rate * (v - matrix @ k.mT if heads.is_delta_net else v) * k


def read_rows(
    heads: Heads, gates: Gates, mixed: torch.Tensor, rows: slice
) -> tuple[torch.Tensor, ...]:
    """Give queries, keys, values, what skips the state, and a `Record`'s gates."""
    q, k, v = heads.split(mixed)
    step = torch.nn.functional.softplus(gates.steps[rows].float() + gates.bias)
    decay_rates = gates.decay_rates.float()
    if heads.is_delta_net:
        q_scale, k_scale = ((x.square().sum(2) + EPSILON.value).rsqrt() for x in (q, k))
        q, skipped = q * q_scale[..., None] / heads.key_size**0.5, 0 * v
        rate = gates.extra[rows].float().sigmoid() * gates.rate_scale
        decay_rates = -decay_rates.exp()
    else:
        rate, k_scale = step, torch.ones_like(step)
        skipped = gates.extra[:, None] * v
    kept = torch.stack([(step * decay_rates).exp(), rate, k_scale], 2)
    return q, k, v, skipped, kept


def tree_scan_reference(
    heads: Heads,
    gates: Gates,
    states: States,
    requests: Requests,
    trees: Trees,
    record: Record,
    out: torch.Tensor,
) -> None:
    """Write the output for the rows that `tree_conv` recorded, and record the gates.

    This follows the recurrence from node to node, with a state for each.
    """
    limits = trees.parents.shape[1], len(record.mixed)
    for request, rows, _, _, matrix in each_request(requests, states, *limits):
        q, k, v, skipped, kept = read_rows(heads, gates, record.mixed[rows], rows)
        matrices = {-1: matrix}
        for node, parent in enumerate(parents_of(trees, request, len(q))):
            matrices[node] = advance(
                heads, matrices[parent], k[node], v[node], kept[node]
            )
        read = torch.stack([*matrices.values()][1:]) @ q[..., None]
        record.gates[rows] = kept
        out[rows] = (read[..., 0] + skipped).view_as(out[rows])


tree_scan = by_device(tree_scan_triton, tree_scan_reference)
