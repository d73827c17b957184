"""A recurrent layer's output at every node of a tree, from one read of its state.

Let G be the log decay summed from the root, and D[i, j] = exp(G_i - G_j) where j is i
or its ancestor, and 0 elsewhere. A delta net's updates U solve a triangular system:

    (I + A) U = rate (V - exp(G) K S^T),   A = rate D (K K^T) off the diagonal
    O = exp(G) Q S^T + (D Q K^T) U

With M = (D Q K^T) (I + A)^-1 rate, that is O = (exp(G) Q - M exp(G) K) S^T + M V. So
the state meets one matrix product. Mamba2 has no A, and no term in K S^T.
"""

from typing import Any, NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device, card_of
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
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


class Tile(NamedTuple):
    """These are integers on the host, and `tl.constexpr` in the kernel."""

    rows: Any
    values: Any  # of the state in each pass
    num_stages: Any


class Launch(NamedTuple):
    min_rows: int
    small: Tile
    large: Tile  # for the requests that do not fit the small one
    num_warps: int
    programs_per_sm: int


# These come from timings on an H100.
TILE_32, TILE_64 = Tile(32, 128, 1), Tile(64, 32, 2)
STEP_OF_16 = Launch(1, Tile(16, 64, 2), Tile(16, 64, 2), 4, 2)
STEP_OF_32 = Launch(1, TILE_32, TILE_32, 8, 1)
# A larger step has two launches. With a warp for each head, more states are in flight.
FEW_ROWS = Launch(1, Tile(16, 16, 3), Tile(16, 16, 3), 1, 8)
MANY_ROWS = Launch(17, TILE_32, TILE_64, 4, 2)


class _Step(NamedTuple):
    record: Record
    gates: Gates
    matrices: torch.Tensor
    table: torch.Tensor
    requests: Requests
    trees: Trees
    out: torch.Tensor  # [rows, heads, value size]


class _Strides(NamedTuple):
    steps: int
    extra: int
    block: int
    table: int


class _Sizes(NamedTuple):
    HEADS: tl.constexpr
    KEY_HEADS: tl.constexpr
    KEY_SIZE: tl.constexpr
    VALUE_SIZE: tl.constexpr
    IS_DELTA_NET: tl.constexpr
    Q_START: tl.constexpr
    K_START: tl.constexpr
    V_START: tl.constexpr
    CHANNELS: tl.constexpr
    BLOCK_SIZE: tl.constexpr
    NODES: tl.constexpr
    REQUESTS: tl.constexpr
    KEYS: tl.constexpr
    PRECISION: tl.constexpr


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


@triton.jit
def _scan_head(
    request: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    step: _Step,
    strides: _Strides,
    S: _Sizes,
    ROWS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    record, gates, requests, trees = step.record, step.gates, step.requests, step.trees
    node, key = tl.arange(0, ROWS), tl.arange(0, S.KEYS)
    real = node < count
    length, row = tl.load(requests.seq_lens + request), start + node
    block = block_at(step.table + request * strides.table, length, S.BLOCK_SIZE)
    slot = tl.load(trees.slots + request)
    in_tree = real & (slot >= 0)
    depths = tl.load(trees.depths + slot * S.NODES + node, in_tree, 0)
    depths = tl.where(real & (slot < 0), node, depths)
    bits = tl.load(trees.ancestors + slot * S.NODES + node, in_tree, -1)
    sees = (bits[:, None] >> node[None, :].to(tl.int64)) & 1 != 0
    sees &= real[:, None] & (node[None, :] <= node[:, None])

    log_decay, rate = load_gates(
        gates, strides.steps, strides.extra, row, head, real, S.IS_DELTA_NET
    )
    total = tl.sum(tl.where(sees, log_decay[None, :], 0.0), 1)
    between = tl.exp(tl.where(sees, total[:, None] - total[None, :], -1e30))
    from_state = tl.exp(total)

    mixed = record.mixed + row[:, None] * S.CHANNELS
    keys = mixed + head // (S.HEADS // S.KEY_HEADS) * S.KEY_SIZE + key[None, :]
    is_key = key[None, :] < S.KEY_SIZE
    q = tl.load(keys + S.Q_START, real[:, None] & is_key, 0.0)
    k = tl.load(keys + S.K_START, real[:, None] & is_key, 0.0)
    mix = between * tl.dot(q, k.T, input_precision=S.PRECISION)
    is_self = node[:, None] == node[None, :]
    if S.IS_DELTA_NET:
        links = tl.dot(k, k.T, input_precision=S.PRECISION)
        k_scale = tl.rsqrt(tl.sum(tl.where(is_self, links, 0.0), 1) + EPSILON)
        links *= between * (rate * k_scale)[:, None] * k_scale[None, :]
        inverse = invert(links, depths, ROWS, S.PRECISION)
        q = q.to(tl.float32)
        q_scale = tl.rsqrt((tl.sum(q * q, 1) + EPSILON) * S.KEY_SIZE)
        mix *= q_scale[:, None] * k_scale[None, :]
        mix = tl.dot(mix, inverse, input_precision=S.PRECISION) * rate[None, :]
        reads = tl.dot(
            mix * -(from_state * k_scale)[None, :],
            k.to(tl.float32),
            q * (from_state * q_scale)[:, None],
            input_precision=S.PRECISION,
        )
    else:
        k_scale = tl.full([ROWS], 1.0, tl.float32)
        skip = tl.load(gates.extra + head).to(tl.float32)
        mix = mix * rate[None, :] + tl.where(is_self, skip, 0.0)
        reads = q.to(tl.float32) * from_state[:, None]
    kept = record.gates + (row * S.HEADS + head) * 3
    tl.store(kept, tl.exp(log_decay), real)
    tl.store(kept + 1, rate, real)
    tl.store(kept + 2, k_scale, real)

    matrix = step.matrices + block * strides.block + head * S.VALUE_SIZE * S.KEY_SIZE
    for first in tl.range(0, S.VALUE_SIZE, VALUES, num_stages=STAGES):
        value = first + tl.arange(0, VALUES)
        exists = value < S.VALUE_SIZE
        places = matrix + value[:, None] * S.KEY_SIZE + key[None, :]
        state = tl.load(places, exists[:, None] & is_key & (length > count), 0.0)
        column = head * S.VALUE_SIZE + value[None, :]
        wanted = real[:, None] & exists[None, :]
        v = tl.load(mixed + S.V_START + column, wanted, 0.0).to(tl.float32)
        out = tl.dot(mix, v, input_precision=S.PRECISION)
        out = tl.dot(reads, state.to(tl.float32).T, out, input_precision=S.PRECISION)
        tl.store(step.out + row[:, None] * S.HEADS * S.VALUE_SIZE + column, out, wanted)


@triton.jit(do_not_specialize=["num_reqs", "max_rows"])
def _tree_scan_kernel(
    step: _Step,
    strides: _Strides,
    num_reqs: tl.tensor,
    max_rows: tl.tensor,
    S: _Sizes,
    MIN_ROWS: tl.constexpr,
    SMALL: Tile,
    LARGE: Tile,
    OVERLAP: tl.constexpr,
) -> None:
    """The programs share the heads of the requests with MIN_ROWS to LARGE's rows."""
    each, starts = tl.arange(0, S.REQUESTS), step.requests.query_starts
    ends = tl.load(starts + 1 + each, each < num_reqs, 0)
    counts = ends - tl.load(starts + each, each < num_reqs, 0)
    fits = (counts >= MIN_ROWS) & (counts <= min(LARGE.rows, S.NODES))
    ranks = tl.cumsum((fits & (ends <= max_rows)).to(tl.int32))
    # A second launch has other requests, so it runs beside the first, which has waited
    # for the convolution. It waits at its end, so that what follows it follows both.
    await_inputs(OVERLAP and MIN_ROWS == 1)
    start_next(OVERLAP)
    for item in range(tl.program_id(0), tl.max(ranks) * S.HEADS, tl.num_programs(0)):
        rank = item // S.HEADS
        request, head = tl.sum((ranks <= rank).to(tl.int32)), item - rank * S.HEADS
        start = tl.load(starts + request)
        count = tl.load(starts + request + 1) - start
        if SMALL.rows < LARGE.rows and count <= SMALL.rows:
            _scan_head(request, head, start, count, step, strides, S, *SMALL)
        else:
            _scan_head(request, head, start, count, step, strides, S, *LARGE)
    await_inputs(OVERLAP and MIN_ROWS > 1)


def _launches(max_count: int) -> list[Launch]:
    """In a large step most requests have few rows, and the largest tile would waste."""
    if max_count > 32:
        return [FEW_ROWS, MANY_ROWS]
    return [STEP_OF_16 if max_count <= 16 else STEP_OF_32]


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
    strided = gates.steps, gates.extra, states.matrices, states.table
    sizes = (
        *heads,
        *heads.starts,
        heads.channels,
        states.block_size,
        num_nodes,
        triton.next_power_of_2(len(trees.slots)),
        max(triton.next_power_of_2(heads.key_size), 16),
        # TF32 is finer than a 16-bit output, and no state is made from it.
        "ieee" if out.itemsize == 4 else "tf32",
    )
    for launch in _launches(min(len(out), num_nodes)):
        max_items = min(num_reqs, len(out) // launch.min_rows) * heads.num_heads
        grid = min(max_items, launch.programs_per_sm * card_of(out.device).num_sms)
        _tree_scan_kernel[(grid,)](
            _Step(record, gates, states.matrices, states.table, requests, trees, out),
            _Strides._make(x.stride(0) for x in strided),
            num_reqs,
            len(record.mixed),
            _Sizes._make(map(tl.constexpr, sizes)),
            launch.min_rows,
            Tile._make(map(tl.constexpr, launch.small)),
            Tile._make(map(tl.constexpr, launch.large)),
            num_warps=launch.num_warps,
            **overlap_options(out.device),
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
