"""This module allocates scratch tables, and launches the stages that a batch needs."""

from functools import cache, partial

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    MAX_CANDIDATES,
    Batch,
    BatchKinds,
    Proposals,
    SamplingTensors,
    Verdict,
    VerifyConfig,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import columns as col
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import (
    decide,
    drafts,
    ends,
    rows,
    scan,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    Ratios,
    Sizes,
    Summary,
    Workspace,
)

# These sizes count logits, and are guesses. The launch options below were tuned on an
# H200 with them. A cap on registers lets more programs share an SM.
CHUNK, GROUP, SHORTLIST, DRAFT_SHORTLIST = 4096, 128, 4096, 512
SCAN = dict(num_warps=4, maxnreg=96)
DRAW = dict(num_warps=8, maxnreg=64)
ROW = dict(num_warps=16)


@cache
def _sizes(vocab: int, num_drafts: int, shortlist: int, candidates: int) -> Sizes:
    power_of_2 = triton.next_power_of_2
    chunk = max(GROUP, min(CHUNK, power_of_2(vocab)))
    chunks, groups = triton.cdiv(vocab, chunk), triton.cdiv(vocab, GROUP)
    sizes = dict(
        vocab=vocab,
        width=num_drafts + 1,
        padded_width=power_of_2(num_drafts + 1),
        chunk=chunk,
        chunks=chunks,
        padded_chunks=power_of_2(chunks),
        group=GROUP,
        groups=groups,
        padded_groups=power_of_2(groups),
        shortlist=min(shortlist, vocab),
        candidates=candidates,
    )
    return Sizes(**{name: tl.constexpr(size) for name, size in sizes.items()})


def _summary(
    num_rows: int, sizes: Sizes, filters: bool, device: torch.device
) -> Summary:
    floats = partial(torch.empty, dtype=torch.float32, device=device)
    ints = partial(torch.empty, dtype=torch.int32, device=device)
    groups = num_rows * sizes.groups.value
    listed = num_rows * sizes.shortlist.value if filters else 0
    return Summary(
        floats(groups), floats(groups), ints(groups), floats(listed), ints(listed)
    )


def verify(
    logits: torch.Tensor,
    batch: Batch,
    settings: SamplingTensors,
    proposals: Proposals | None,
    rule: VerifyConfig,
    kinds: BatchKinds,
) -> Verdict:
    assert logits.stride(1) == 1
    count, width, fp64 = len(batch.slots), rule.num_drafts + 1, rule.fp64
    any_sampled = kinds.filtered or kinds.unfiltered
    proposals = proposals if any_sampled else None
    sampled_drafts = proposals is not None
    candidates = proposals.tokens.shape[2] if proposals else MAX_CANDIDATES
    sizes = _sizes(logits.shape[1], rule.num_drafts, SHORTLIST, candidates)
    chunks, source = sizes.chunks.value, (logits, logits.stride(0))
    new = partial(torch.empty, device=logits.device)
    work = Workspace(
        new(count, col.DRAFTS.value + 2 * sizes.padded_width.value, dtype=torch.int64),
        new(count, width, chunks, dtype=torch.float64 if fp64 else torch.float32),
        new(count, width, chunks, dtype=torch.int32),
    )
    summary = None
    if sampled_drafts or kinds.filtered:
        summary = _summary(count * width, sizes, kinds.filtered, logits.device)

    ends.begin_kernel[(count,)](
        logits if any_sampled and not sampled_drafts else None,
        logits.stride(0),
        batch,
        settings,
        rule.synthetic_rates,
        work,
        sizes,
        kinds.processed,
        sampled_drafts,
        fp64,
        num_warps=1,
    )
    if kinds.greedy or summary:
        scan.scan_kernel[chunks, count, width](
            *source, work, summary, sizes, sampled_drafts, fp64, **SCAN
        )
    if sampled_drafts:
        ratios = Ratios(
            new(count, width, dtype=torch.float32),
            new(count, width, dtype=torch.int32),
            new(count, width, candidates, dtype=torch.float32),
            new(count, candidates, dtype=torch.float32),
        )
        rows.target_probs_kernel[count, width](
            *source, proposals, work, summary, ratios, sizes, kinds.filtered, **ROW
        )
        decide.decide_kernel[(count,)](
            proposals, work, ratios, sizes, rule.block, fp64, num_warps=1
        )
        scan.resample_kernel[chunks, count](
            *source, proposals, work, ratios, sizes, fp64, **DRAW
        )
    else:
        if kinds.unfiltered:
            scan.draw_kernel[chunks, count, width](*source, work, sizes, fp64, **DRAW)
        if kinds.filtered:
            rows.filter_kernel[count, width](*source, work, summary, sizes, fp64, **ROW)

    verdict = Verdict(
        new(count, width, dtype=torch.int64),
        new(count, dtype=torch.int32),
        new(count, dtype=torch.int32),
    )
    ends.end_kernel[(count,)](
        logits if any_sampled else None,
        logits.stride(0),
        batch.row_starts,
        work,
        verdict,
        sizes,
    )
    return verdict


def sample_drafts(
    logits: torch.Tensor,
    slots: torch.Tensor,
    anchors: torch.Tensor,
    settings: SamplingTensors,
    proposals: Proposals,
    fp64: bool,
    depth: torch.Tensor | None = None,
    names: torch.Tensor | None = None,
) -> torch.Tensor:
    assert logits.stride(1) == 1 and (names is None or names.is_contiguous())
    _, length, candidates = proposals.tokens.shape
    rows_per_request = length if depth is None else 1
    sizes = _sizes(logits.shape[1], rows_per_request, DRAFT_SHORTLIST, candidates)
    summary = _summary(len(logits), sizes, True, logits.device)
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    drafts.maxima_kernel[sizes.chunks.value, len(slots), rows_per_request](
        logits, logits.stride(0), summary, sizes, **SCAN
    )
    drafts.propose_kernel[len(slots), rows_per_request](
        logits,
        logits.stride(0),
        slots,
        anchors,
        anchors.stride(0),
        depth,
        names,
        settings,
        summary,
        proposals,
        tokens,
        sizes,
        length,
        fp64,
        **ROW,
    )
    return tokens


def warm_up(
    rule: VerifyConfig,
    vocab_size: int,
    dtype: torch.dtype,
    sampled_drafts: bool,
    device: torch.device,
) -> None:
    """Compile every stage now, so that no request waits for it."""
    ints = torch.zeros(2, dtype=torch.int32, device=device)
    longs = ints.long()
    probs = ints.new_zeros(1, rule.num_drafts, MAX_CANDIDATES, dtype=torch.float32)
    proposals = Proposals(probs.int(), probs) if sampled_drafts else None
    settings = SamplingTensors.neutral(1, device)
    raw = ints.new_zeros(1, vocab_size, dtype=dtype)
    # The one request has no rows, so every program returns at once.
    batch = Batch(ints, longs[:1], ints, longs, longs, ints, ints)
    for index in range(3):
        kinds = BatchKinds(index == 0, index == 1, index == 2)
        verify(raw, batch, settings, proposals, rule, kinds)
    for greedy in (True, False):  # Processed logits are fp32, and need no filter.
        kinds = BatchKinds(greedy, not greedy, False, processed=True)
        verify(raw.float(), Batch(*batch[:4]), settings, proposals, rule, kinds)
