"""One launch searches each text in tiles, and another chooses the drafts."""

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import (
    MAX_MATCH,
    MAX_RECORD,
    MIN_EVIDENCE,
    LookupResult,
    LookupScore,
    Texts,
)

TILE = tl.constexpr(1024)


@triton.jit
def _match_kernel(
    texts: Texts,
    text_stride: tl.tensor,
    matches_ptr: tl.tensor,  # out [requests, tiles] length << 32 | position after it
) -> None:
    request, tile = tl.program_id(0), tl.program_id(1)
    slot = tl.load(texts.slots + request).to(tl.int64)
    if slot < 0:
        return
    text, count = texts.tokens + slot * text_stride, tl.load(texts.lengths + slot)
    if tile * TILE >= count:
        return
    place = tile * TILE + tl.arange(0, TILE)
    size, matching = tl.zeros([TILE], tl.int64), place < count
    for back in tl.static_range(1, MAX_MATCH + 1):
        inside = (place >= back) & (place < count)
        wanted = tl.load(text + count - back, count >= back, 0)
        matching &= inside & (tl.load(text + place - back, inside, 0) == wanted)
        size += matching.to(tl.int64)
    best = tl.max(tl.where(size > 0, size << 32 | place, 0))
    tl.store(matches_ptr + request * tl.num_programs(1) + tile, best)


@triton.jit(do_not_specialize=["tiles"])
def _choose_kernel(
    texts: Texts,
    text_stride: tl.tensor,
    matches_ptr: tl.tensor,
    tiles: tl.tensor,
    drafts_ptr: tl.tensor,  # [requests, LENGTH]
    drafts_stride: tl.tensor,
    score: LookupScore,
    out: LookupResult,
    masks_ptr: tl.tensor,  # out [slots] the lookup masks of `DraftStats`
    vocab_size: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    request, lane, tile = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, TILES)
    slot = tl.load(texts.slots + request).to(tl.int64)
    if slot < 0:
        return
    text, count = texts.tokens + slot * text_stride, tl.load(texts.lengths + slot)
    sampled = tl.load(texts.num_sampled + request)
    depth = tl.load(score.depths + slot)
    is_decided = (depth > 0) & (depth <= sampled)
    right = tl.load(text + count + depth - sampled - 1, is_decided, 0)
    won = (right == tl.load(score.looked_up + slot)).to(tl.int32)
    won -= (right == tl.load(score.drafted + slot)).to(tl.int32)
    record = tl.load(score.records + slot) + tl.where(is_decided, won, 0)
    record = tl.minimum(tl.maximum(record, -MAX_RECORD), MAX_RECORD)

    searched = (tile < tiles) & (tile * TILE < count)
    best = tl.max(tl.load(matches_ptr + request * tiles + tile, searched, 0))
    size, place = (best >> 32).to(tl.int32), (best & 0x7FFFFFFF).to(tl.int32)
    found = tl.load(text + place + lane % tl.maximum(count - place, 1))
    found = tl.minimum(tl.maximum(found, 0), vocab_size - 1)
    drafts = tl.load(drafts_ptr + request * drafts_stride + lane, lane < LENGTH, -1)
    agreed = tl.min(tl.where(found == drafts, LENGTH, lane))
    agreed = tl.minimum(agreed, LENGTH)
    takes_over = (size > 0) & (size + 2 * agreed + record >= MIN_EVIDENCE)
    kept = tl.where(takes_over, agreed, LENGTH)
    chosen = tl.where(lane < kept, drafts, found)
    tl.store(out.chain + request * WIDTH + lane, chosen, lane < WIDTH)
    tl.store(out.tokens + request * WIDTH + lane, found, lane < WIDTH)
    tl.store(out.matches + request, tl.where(size > 0, tl.maximum(size + record, 1), 0))
    tl.store(masks_ptr + slot, tl.full([], -2, tl.int64) << tl.minimum(kept, 62))

    differ, there = (size > 0) & (sampled > 0) & (agreed < LENGTH), lane == agreed
    tl.store(score.records + slot, record)
    tl.store(score.depths + slot, tl.where(differ, agreed + 1, 0))
    tl.store(score.looked_up + slot, tl.sum(tl.where(there, found, 0)), differ)
    tl.store(score.drafted + slot, tl.sum(tl.where(there, drafts, 0)), differ)


def look_up(
    texts: Texts,
    drafts: torch.Tensor,
    score: LookupScore,
    out: LookupResult,
    longest: int,
    vocab_size: int,
    masks: torch.Tensor,
) -> None:
    assert drafts.stride(1) == 1
    stride, max_len = texts.tokens.stride(0), texts.tokens.shape[1]
    tiles = triton.cdiv(min(longest, max_len), TILE.value)
    matches = drafts.new_empty(len(drafts), tiles, dtype=torch.int64)
    _match_kernel[len(drafts), tiles](texts, stride, matches)
    _choose_kernel[(len(drafts),)](
        texts,
        stride,
        matches,
        tiles,
        drafts,
        drafts.stride(0),
        score,
        out,
        masks,
        vocab_size,
        LENGTH=drafts.shape[1],
        WIDTH=out.chain.shape[1],
        LANES=triton.next_power_of_2(out.chain.shape[1]),
        TILES=triton.next_power_of_2(triton.cdiv(max_len, TILE.value)),
        num_warps=1,  # So that all its reads of `score` come before its writes.
    )
