"""Remembers, for each request, what the target found likely after each token.

Every verified row teaches this, accepted or not. A request has a table of its own, so
it is never offered what was learned from another's text.
"""

from typing import NamedTuple, Self

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.input_batch import InputBatch

# A token's entry is the one of its remainder, and replaces any other token's there.
# One more entry, the last, has what is common after any token.
ENTRIES, SUCCESSORS = tl.constexpr(2048), tl.constexpr(8)
# Of the tokens with one remainder by this, only the likeliest can be a successor.
COLUMNS = tl.constexpr(4096)
# A new row has this much weight in its token's entry, and a root's in the last entry.
RATE, COMMON_RATE = tl.constexpr(0.5), tl.constexpr(0.1)


class SuccessorTable(NamedTuple):
    keys: torch.Tensor  # [slots, ENTRIES + 1] the token, -1 for none, 0 in the last
    tokens: torch.Tensor  # [slots, ENTRIES + 1, SUCCESSORS] the likeliest first
    probs: torch.Tensor  # the same, in fp16

    @classmethod
    def allocate(cls, num_slots: int, device: torch.device) -> Self:
        shape = num_slots, ENTRIES.value + 1, SUCCESSORS.value
        tokens = torch.zeros(shape, dtype=torch.int32, device=device)
        return cls(tokens.new_full(shape[:2], -1), tokens, tokens.half())


class ScoredRows(NamedTuple):
    """A request's rows lie together, with its root first."""

    logits: torch.Tensor  # [rows, vocabulary]
    slots: torch.Tensor  # [rows]
    nodes: torch.Tensor  # [rows] counted within each request
    places: torch.Tensor  # [rows] in `input_ids`
    input_ids: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor, batch: InputBatch) -> Self:
        owners = batch.expanded_idx_mapping, batch.expanded_local_pos
        return cls(logits, *owners, batch.logits_indices, batch.input_ids)


@triton.jit
def _blend(
    table: SuccessorTable,
    entry: tl.tensor,
    key: tl.tensor,
    tokens: tl.tensor,  # [2 * SUCCESSORS] with the row's in the second half
    probs: tl.tensor,  # the same, and 0 in the first half
    rate: tl.constexpr,
) -> None:
    lane = tl.arange(0, 2 * SUCCESSORS)
    is_known, at = tl.load(table.keys + entry) == key, entry * SUCCESSORS
    is_old = is_known & (lane < SUCCESSORS)
    tokens = tl.where(is_old, tl.load(table.tokens + at + lane, is_old, 0), tokens)
    old = tl.load(table.probs + at + lane, is_old, 0.0).to(tl.float32)
    probs = old * (1 - rate) + probs * tl.where(is_known, rate, 1.0)
    same, earlier = tokens[:, None] == tokens[None, :], lane[None, :] < lane[:, None]
    probs = tl.sum(tl.where(same, probs[None, :], 0.0), 1)
    is_repeat = tl.max((same & earlier).to(tl.int32), 1) > 0
    probs = tl.where(is_repeat | (tokens < 0), -1.0, probs)
    ties = (probs[None, :] == probs[:, None]) & earlier
    rank = tl.sum(((probs[None, :] > probs[:, None]) | ties).to(tl.int32), 1)
    tl.debug_barrier()
    tl.store(table.keys + entry, key)
    tl.store(table.tokens + at + rank, tokens, rank < SUCCESSORS)
    tl.store(table.probs + at + rank, tl.maximum(probs, 0.0), rank < SUCCESSORS)


@triton.jit
def _learn_successors_kernel(
    rows: ScoredRows,
    logit_stride: tl.tensor,
    vocab_size: tl.tensor,
    table: SuccessorTable,
    LANES: tl.constexpr,
) -> None:
    row, other = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    node, place = tl.load(rows.nodes + row), tl.load(rows.places + row)
    key = tl.load(rows.input_ids + place)
    # An entry has one writer, or else tensor-parallel ranks could come to differ.
    before = tl.load(rows.input_ids + place - node + other, other < node, -1)
    num_rivals = tl.sum(
        ((before >= 0) & (before % ENTRIES == key % ENTRIES)).to(tl.int32)
    )
    if (key < 0) | (num_rivals > 0):
        return
    column = tl.arange(0, COLUMNS)
    best, names = tl.full([COLUMNS], -1e30, tl.float32), column
    for start in tl.range(0, vocab_size, COLUMNS, num_stages=4):
        at = start + column
        x = tl.load(rows.logits + row * logit_stride + at, at < vocab_size, 0.0)
        x = tl.minimum(x.to(tl.float32), 1e30, propagate_nan=tl.PropagateNan.ALL)
        wins = (at < vocab_size) & (x > best)
        best, names = tl.where(wins, x, best), tl.where(wins, at, names)
    weights = tl.where(best > -1e30, tl.exp(best - tl.max(best)), 0.0)
    weights /= tl.maximum(tl.sum(weights), 1.0)
    lane = tl.arange(0, 2 * SUCCESSORS)
    tokens = tl.full([2 * SUCCESSORS], -1, tl.int32)
    probs = tl.zeros([2 * SUCCESSORS], tl.float32)
    for rank in range(SUCCESSORS):
        top = tl.max(weights)
        token = tl.min(tl.where(weights == top, names, vocab_size))
        weights = tl.where(names == token, 0.0, weights)
        token, is_next = tl.where(top > 0, token, -1), lane == SUCCESSORS + rank
        tokens, probs = tl.where(is_next, token, tokens), tl.where(is_next, top, probs)
    first = tl.load(rows.slots + row).to(tl.int64) * (ENTRIES + 1)
    _blend(table, first + key % ENTRIES, key, tokens, probs, RATE)
    if node > 0:
        return
    _blend(table, first + ENTRIES, key * 0, tokens, probs, COMMON_RATE)


def learn_successors_triton(rows: ScoredRows, table: SuccessorTable) -> None:
    logits = rows.logits
    assert logits.stride(1) == 1
    _learn_successors_kernel[(len(logits),)](
        rows, logits.stride(0), logits.shape[1], table, LANES=64, num_warps=8
    )


def read_entry(
    table: SuccessorTable, slot: int, entry: int, key: int
) -> dict[int, float] | None:
    """Give the successors with their chances, or None if the entry is not `key`'s."""
    if table.keys[slot, entry] != key:
        return None
    tokens, probs = (
        table.tokens[slot, entry].tolist(),
        table.probs[slot, entry].tolist(),
    )
    return {token: p for token, p in zip(tokens, probs, strict=True) if token >= 0}


def _blend_reference(
    table: SuccessorTable, slot: int, entry: int, key: int, row: dict[int, float]
) -> None:
    if (old := read_entry(table, slot, entry, key)) is not None:
        rate = (COMMON_RATE if entry == ENTRIES.value else RATE).value
        row = {t: old.get(t, 0) * (1 - rate) + row.get(t, 0) * rate for t in old | row}
    kept = sorted(row.items(), key=lambda pair: -pair[1]) + [(-1, 0)] * SUCCESSORS.value
    tokens, probs = zip(*kept[: SUCCESSORS.value], strict=True)
    table.keys[slot, entry] = key
    table.tokens[slot, entry] = torch.tensor(tokens)
    table.probs[slot, entry] = torch.tensor(probs)


def learn_successors_reference(rows: ScoredRows, table: SuccessorTable) -> None:
    """Of a request's rows that share an entry, only the first writes it."""
    logits, width = rows.logits.float().nan_to_num(-1e30, 1e30, -1e30), COLUMNS.value
    logits = torch.nn.functional.pad(logits, (0, -logits.shape[1] % width), value=-1e30)
    best, blocks = logits.view(len(logits), -1, width).max(1)
    probs, columns = (best.softmax(1) * (best > -1e30)).topk(SUCCESSORS.value)
    tokens = blocks.gather(1, columns) * width + columns
    facts = rows.slots, rows.nodes, rows.input_ids[rows.places], tokens, probs
    written = set()
    for slot, node, key, *likeliest in zip(*(x.tolist() for x in facts), strict=True):
        if key >= 0 and (slot, key % ENTRIES.value) not in written:
            written.add((slot, key % ENTRIES.value))
            row = {token: p for token, p in zip(*likeliest, strict=True) if p > 0}
            _blend_reference(table, slot, key % ENTRIES.value, key, row)
            if node == 0:
                _blend_reference(table, slot, ENTRIES.value, 0, row)


learn_successors = by_device(learn_successors_triton, learn_successors_reference)
