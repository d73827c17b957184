"""Three kernels rotate the hidden states, scan the sketch and score the best rows."""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst.head import reference
from vllm.model_executor.kernels.burst.head.sketch import GROUP, HADAMARD, Sketch
from vllm.model_executor.kernels.burst.overlap import (
    await_inputs,
    overlap_options,
    start_next,
)
from vllm.triton_utils import tl, triton

# A key is an int32 that sorts like a score, with the token's place in its lowest bits.
NO_KEY = tl.constexpr(-(2**31))
PICKS_PER_BUCKET = tl.constexpr(reference.PICKS_PER_BUCKET)
COMPARE_TILE = tl.constexpr(32)  # This size is a guess.


class Tiling(NamedTuple):
    rows: int
    tokens: int
    depth: int  # bytes
    warps: int
    stages: int
    registers: int | None = None


@triton.jit
def _rotate_kernel(
    hidden_ptr: tl.tensor,  # [rows, SIZE]
    hidden_stride: tl.tensor,
    x_ptr: tl.tensor,  # out [rows, WIDTH] int8, on a scale of each row's own
    sums_ptr: tl.tensor,  # out [rows] of `x`
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, HADAMARD)
    start_next(OVERLAP)
    parity = lane[:, None] & lane[None, :]
    for shift in tl.static_range(3):
        parity ^= parity >> (4 >> shift)
    signs = tl.where(parity % 2 == 0, 1.0, -1.0)
    column = tl.arange(0, BLOCKS)[:, None] * HADAMARD + lane[None, :]
    await_inputs(OVERLAP)
    hidden = tl.load(hidden_ptr + row * hidden_stride + column, column < SIZE, 0.0)
    x = tl.dot(hidden.to(tl.float32), signs)
    x = tl.floor(x * (127 / tl.maximum(tl.max(tl.abs(x)), 1e-20)) + 0.5)
    tl.store(x_ptr + row * WIDTH + column, x.to(tl.int8), column < WIDTH)
    tl.store(sums_ptr + row, tl.sum(x))


@triton.jit
def _nibbles(codes: tl.tensor, SHIFT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # This does four bytes at once, where the compiler would do one.
        nibbles = tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {SHIFT}; and.b32 $0, $0, 0x0F0F0F0F;",
            "=r,r",
            [codes],
            tl.int8,
            is_pure=True,
            pack=4,
        )
    else:
        nibbles = (codes >> SHIFT) & 15
    return nibbles


@triton.jit(do_not_specialize=["rows"])
def _scan_kernel(
    x_ptr: tl.tensor,  # [rows, 2 * BYTES]
    sums_ptr: tl.tensor,  # [rows]
    codes_ptr: tl.tensor,  # [GROUPS * GROUP, BYTES]
    steps_ptr: tl.tensor,  # [GROUPS * GROUP]
    keys_ptr: tl.tensor,  # out [rows, GROUPS] the best of each group
    rows: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_real = row < rows
    stored = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    starts = codes_ptr + stored.to(tl.int64) * BYTES
    steps = tl.load(steps_ptr + stored)
    await_inputs(OVERLAP)
    start_next(OVERLAP)

    lane = tl.arange(0, DEPTH)
    right = x_ptr + row[None, :] * (2 * BYTES) + lane[:, None]
    total = tl.zeros([TOKENS, ROWS], tl.int32)
    for start in range(0, BYTES, DEPTH):
        codes = tl.load(starts[:, None] + lane[None, :] + start)
        for index in tl.static_range(2):
            nibbles = _nibbles(codes, 4 * index, PTX)
            x = tl.load(right + index * BYTES + start, is_real[None, :], 0)
            total = tl.dot(nibbles, x, total, out_dtype=tl.int32)

    middle = tl.load(sums_ptr + row, is_real, 0.0) * 7.5
    scores = (total.to(tl.float32) - middle[None, :]) * steps[:, None]
    bits, place = scores.to(tl.int32, bitcast=True), stored % GROUP
    keys = ((bits ^ (bits >> 31 & 0x7FFFFFFF)) & -GROUP) | place[:, None]
    if VOCAB < GROUPS * GROUP:
        exists = place * GROUPS + stored // GROUP < VOCAB
        keys = tl.where(exists[:, None], keys, NO_KEY)
    best = tl.max(tl.reshape(keys, [TOKENS // GROUP, GROUP, ROWS]), 1)
    group = tl.program_id(1) * (TOKENS // GROUP) + tl.arange(0, TOKENS // GROUP)
    tl.store(keys_ptr + row[None, :] * GROUPS + group[:, None], best, is_real[None, :])


@triton.jit
def _rescore_kernel(
    keys_ptr: tl.tensor,  # [rows, GROUPS]
    hidden_ptr: tl.tensor,  # [rows, SIZE]
    hidden_stride: tl.tensor,
    head_ptr: tl.tensor,  # [vocabulary, SIZE]
    rows_ptr: tl.tensor,  # out [rows, BUCKETS * PICKS] of the head
    logits_ptr: tl.tensor,  # out [rows, BUCKETS * PICKS]
    GROUPS: tl.constexpr,
    BUCKETS: tl.constexpr,
    BUCKET_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, bucket = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group = tl.arange(0, BUCKET_SIZE) * BUCKETS + bucket
    pick = tl.arange(0, PICKS_PER_BUCKET)
    start_next(OVERLAP)
    await_inputs(OVERLAP)
    keys = tl.load(keys_ptr + row * GROUPS + group, group < GROUPS, NO_KEY)
    # With its token in the low half, a key is unique, and its maximum names the token.
    tokens = (keys & (GROUP - 1)) * GROUPS + group
    entries = tl.where(group < GROUPS, keys.to(tl.int64) << 32 | tokens, -(2**63))
    chosen = tl.zeros([PICKS_PER_BUCKET], tl.int64)
    for index in tl.static_range(PICKS_PER_BUCKET):
        best = tl.max(entries)
        chosen = tl.where(pick == index, best & 0x7FFFFFFF, chosen)
        entries = tl.where(entries == best, -(2**63), entries)

    total = tl.zeros([PICKS_PER_BUCKET, DEPTH], tl.float32)
    for start in tl.static_range(0, SIZE, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(hidden_ptr + row * hidden_stride + column, column < SIZE, 0.0)
        weights = tl.load(
            head_ptr + chosen[:, None] * SIZE + column, column < SIZE, 0.0
        )
        total += weights.to(tl.float32) * x.to(tl.float32)
    at = (row * BUCKETS + bucket) * PICKS_PER_BUCKET + pick
    tl.store(rows_ptr + at, chosen)
    tl.store(logits_ptr + at, tl.sum(total, 1))


@triton.jit
def _keep_best_kernel(
    rows_ptr: tl.tensor,  # [rows, SIZE]
    logits_ptr: tl.tensor,  # [rows, SIZE]
    kept_rows_ptr: tl.tensor,  # out [rows, COUNT]
    kept_logits_ptr: tl.tensor,  # out [rows, COUNT]
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    await_inputs(OVERLAP)
    x = tl.load(logits_ptr + row * SIZE + lane, lane < SIZE, float("-inf"))
    x = tl.where(x == x, x, float("-inf"))
    tokens = tl.load(rows_ptr + row * SIZE + lane, lane < SIZE, 0)
    place = tl.zeros([PADDED], tl.int32)
    for start in range(0, SIZE, COMPARE_TILE):
        other = tl.arange(0, COMPARE_TILE)[:, None] + start
        theirs = tl.load(logits_ptr + row * SIZE + other, other < SIZE, float("-inf"))
        theirs = tl.where(theirs == theirs, theirs, float("-inf"))
        wins = tl.where(other < lane[None, :], theirs >= x, theirs > x)
        place += tl.sum(wins.to(tl.int32), 0)
    kept = (place < COUNT) & (lane < SIZE)
    tl.store(kept_rows_ptr + row * COUNT + place, tokens, kept)
    tl.store(kept_logits_ptr + row * COUNT + place, x, kept)


def choose_tiling(rows: int) -> Tiling:
    """The tilings were measured on an H200. Each fits the 99 KiB of sm_86."""
    if rows <= 16:
        return Tiling(16, 64, 256, 4, 3)
    if rows <= 64:
        return Tiling(64, 64, 128, 4, 3)
    return Tiling(128, 128, 64, 8, 4, registers=128)  # Two programs fit an SM.


def _scan(hidden: torch.Tensor, sketch: Sketch, tiling: Tiling) -> torch.Tensor:
    (rows, size), device = hidden.shape, hidden.device
    x = hidden.new_empty(rows, sketch.width, dtype=torch.int8)
    sums = hidden.new_empty(rows, dtype=torch.float32)
    blocks = max(triton.next_power_of_2(sketch.width // HADAMARD.value), 16)
    _rotate_kernel[(rows,)](
        hidden,
        hidden.stride(0),
        x,
        sums,
        SIZE=size,
        WIDTH=sketch.width,
        BLOCKS=blocks,
        **overlap_options(device),
    )
    keys = hidden.new_empty(rows, sketch.groups, dtype=torch.int32)
    stored, count = sketch.codes.shape
    _scan_kernel[triton.cdiv(rows, tiling.rows), stored // tiling.tokens](
        x,
        sums,
        sketch.codes,
        sketch.steps,
        keys,
        rows,
        VOCAB=sketch.tokens,
        GROUPS=sketch.groups,
        BYTES=count,
        ROWS=tiling.rows,
        TOKENS=tiling.tokens,
        DEPTH=min(tiling.depth, count & -count),
        PTX=not triton.knobs.runtime.interpret,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
        **overlap_options(device),
    )
    return keys


def _allocate(like: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return (
        like.new_empty(len(like), count, dtype=torch.int64),
        like.new_empty(len(like), count, dtype=torch.float32),
    )


def candidates(
    hidden: torch.Tensor, sketch: Sketch, head: torch.Tensor, buckets: int
) -> tuple[torch.Tensor, torch.Tensor]:
    assert buckets * PICKS_PER_BUCKET.value <= sketch.groups <= sketch.tokens
    assert hidden.stride(1) == 1 and head.is_contiguous()
    keys = _scan(hidden, sketch, choose_tiling(len(hidden)))
    rows, logits = _allocate(hidden, buckets * PICKS_PER_BUCKET.value)
    fills_card = len(hidden) * buckets >= 2048  # No sweep of this is on record.
    _rescore_kernel[len(hidden), buckets](
        keys,
        hidden,
        hidden.stride(0),
        head,
        rows,
        logits,
        GROUPS=sketch.groups,
        BUCKETS=buckets,
        BUCKET_SIZE=triton.next_power_of_2(triton.cdiv(sketch.groups, buckets)),
        SIZE=hidden.shape[1],
        DEPTH=512 if fills_card else 1024,
        num_warps=1 if fills_card else 4,
        **overlap_options(hidden.device),
    )
    return rows, logits


def keep_best(
    rows: torch.Tensor, logits: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    assert rows.is_contiguous() and logits.is_contiguous()
    kept = _allocate(rows, count)
    _keep_best_kernel[(len(rows),)](
        rows,
        logits,
        *kept,
        SIZE=rows.shape[1],
        PADDED=triton.next_power_of_2(rows.shape[1]),
        COUNT=count,
        **overlap_options(rows.device),
    )
    return kept
