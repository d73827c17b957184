"""The first stage reads the batch, and the last writes the verdict, by request."""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    Batch,
    SamplingTensors,
    Verdict,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import columns as col
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.gumbel import rough_scores
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    NO_ID,
    Sizes,
    Workspace,
    acceptance_uniform,
    draft_score,
    first_false,
    load_logits,
    request_row,
)


@triton.jit
def begin_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary] None if no draft needs its score
    logits_stride: tl.tensor,
    batch: Batch,
    settings: SamplingTensors,
    rates_ptr: tl.tensor,  # [K] or None
    work: Workspace,
    sizes: Sizes,
    PROCESSED: tl.constexpr,
    SAMPLED_DRAFTS: tl.constexpr,
    FP64: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    slot = tl.load(batch.slots + request)
    temperature = tl.load(settings.temperature + slot)
    top_k = tl.load(settings.top_k + slot)
    top_p = tl.load(settings.top_p + slot)
    min_p = tl.load(settings.min_p + slot)
    seed = tl.load(settings.seeds + slot)
    filters = (top_k < sizes.vocab) | (top_p < 1) | (min_p > 0)
    kind = tl.where(temperature == 0, col.GREEDY, col.UNFILTERED)
    if PROCESSED:
        temperature = tl.where(temperature == 0, 0.0, 1.0)
    else:
        kind = tl.where((kind == col.UNFILTERED) & filters, col.FILTERED, kind)

    first = tl.load(batch.row_starts + request)
    num_rows = tl.load(batch.row_starts + request + 1) - first
    depth = tl.arange(0, sizes.padded_width)
    drafted = depth + 1 < tl.minimum(num_rows, sizes.width)
    anchor_at, draft_at = first.to(tl.int64), first.to(tl.int64) + depth + 1
    if batch.row_tokens is not None:
        anchor_at = tl.load(batch.row_tokens + anchor_at, num_rows > 0, 0)
        draft_at = tl.load(batch.row_tokens + draft_at, drafted, 0)
    anchor = tl.load(batch.positions + anchor_at, num_rows > 0, 0)
    drafts = tl.load(batch.input_ids + draft_at, drafted, -1)
    length = first_false((drafts >= 0) & (drafts < sizes.vocab), depth)
    emits = num_rows > 0
    if batch.prefill_lens is not None:
        prefill_len = tl.load(batch.prefill_lens + slot)
        length = tl.where(anchor < prefill_len, 0, length)
        emits &= tl.load(batch.seq_lens + request) >= prefill_len

    last, accepted = length, -1
    if rates_ptr is not None:
        rates = tl.load(rates_ptr + depth, depth < length, 0.0)
        accepted = first_false(
            acceptance_uniform(seed, anchor, depth, FP64) <= rates, depth
        )
        # Synthetic acceptance reads the rows that a real one of this length would.
        last = accepted
        if SAMPLED_DRAFTS:
            last = tl.where(kind == col.GREEDY, accepted, length)

    row = request_row(work, request, sizes)
    tl.store(row + col.KIND, kind)
    tl.store(row + col.FIRST_ROW, first)
    tl.store(row + col.ANCHOR, anchor)
    tl.store(row + col.SEED, seed)
    tl.store(row + col.TOP_K, tl.where(top_k < sizes.vocab, top_k, 0))
    tl.store(row + col.TEMPERATURE, temperature.to(tl.int32, bitcast=True))
    tl.store(row + col.TOP_P, top_p.to(tl.int32, bitcast=True))
    tl.store(row + col.MIN_P, min_p.to(tl.int32, bitcast=True))
    tl.store(row + col.SLOT, slot)
    tl.store(row + col.LAST, tl.where(emits, last, -1))
    tl.store(row + col.ACCEPTED, accepted)
    tl.store(row + col.DRAFTS + depth, tl.where(depth < length, drafts, -1))
    if logits_ptr is not None:
        place = (first + depth).to(tl.int64) * logits_stride + drafts
        x = load_logits(logits_ptr + place, depth < length)
        scores = rough_scores(x, drafts, seed, anchor + depth, temperature, FP64)
        tl.store(draft_score(row, depth, sizes), scores.to(tl.int32, bitcast=True))


@triton.jit
def _argmax_row(logits: tl.tensor, sizes: Sizes) -> tl.tensor:
    best, pick = tl.full([], float("-inf"), tl.float32), 0
    for start in range(0, sizes.vocab, sizes.chunk):
        ids = start + tl.arange(0, sizes.chunk)
        x = load_logits(logits + ids, ids < sizes.vocab)
        top, index = tl.max(x, 0, return_indices=True)
        best, pick = tl.maximum(best, top), tl.where(top > best, start + index, pick)
    return pick


@triton.jit
def end_kernel(
    logits_ptr: tl.tensor,  # [rows, vocabulary] None if every request is greedy
    logits_stride: tl.tensor,
    row_starts_ptr: tl.tensor,  # [requests + 1]
    work: Workspace,
    verdict: Verdict,
    sizes: Sizes,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    row = request_row(work, request, sizes)
    depth = tl.arange(0, sizes.padded_width)
    chunk = tl.arange(0, sizes.padded_chunks)[None, :]
    last, accepted = tl.load(row + col.LAST), tl.load(row + col.ACCEPTED).to(tl.int32)
    drafts = tl.load(row + col.DRAFTS + depth)

    drawn = tl.where(accepted < 0, depth <= last, depth == accepted)
    at = (request * sizes.width + depth[:, None]) * sizes.chunks + chunk
    exists = drawn[:, None] & (chunk < sizes.chunks)
    scores = tl.load(work.scores + at, exists, float("-inf"))
    best = tl.max(scores, 1)
    tokens = tl.load(work.picks + at, exists, 0)
    picks = tl.min(tl.where(scores == best[:, None], tokens, NO_ID), 1)
    picks = tl.where(best > float("-inf"), picks, 0)
    if logits_ptr is not None:
        # The temperature can overflow a row's scores. Its largest logit then wins.
        overflowed = drawn & (tl.abs(best) == float("inf"))
        for _ in range(tl.sum(overflowed.to(tl.int32))):
            first = tl.min(tl.where(overflowed, depth, NO_ID))
            logits = logits_ptr + (tl.load(row + col.FIRST_ROW) + first) * logits_stride
            picks = tl.where(depth == first, _argmax_row(logits, sizes), picks)
            overflowed &= depth != first
    # Every program reduces, since ptxas miscompiles an `if` around this reduction.
    matching = first_false(drawn & (picks == drafts), depth)
    accepted = tl.where(accepted < 0, matching, accepted)

    emits = last >= 0
    output = tl.where(depth < accepted, drafts, picks)
    output = tl.where(emits & (depth <= accepted), output, -1)
    tl.store(
        verdict.tokens + request * sizes.width + depth, output, depth < sizes.width
    )
    num_rows = tl.load(row_starts_ptr + request + 1) - tl.load(row_starts_ptr + request)
    tl.store(verdict.num_sampled + request, tl.where(emits, accepted + 1, 0))
    tl.store(
        verdict.num_rejected + request, tl.where(emits, num_rows - accepted - 1, 0)
    )
