"""Allocates the scratch tables, and launches only the stages that a batch needs."""

from functools import cache, partial
from itertools import product

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    CANDIDATES,
    Batch,
    Kinds,
    Proposals,
    Rule,
    Settings,
    Verdict,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import (
    decide,
    drafts,
    ends,
    rows,
    scan,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    DRAFTS,
    Ratios,
    Sizes,
    Summary,
    Work,
)

CHUNK = 4096
GROUP = 128
SHORTLIST = 4096
DRAFT_SHORTLIST = 512
# Tuned on an H200. A cap on registers lets more programs share a core.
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
        lanes=power_of_2(num_drafts + 1),
        chunk=chunk,
        chunks=chunks,
        chunk_lanes=power_of_2(chunks),
        group=GROUP,
        groups=groups,
        group_lanes=power_of_2(groups),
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
    settings: Settings,
    proposals: Proposals | None,
    rule: Rule,
    kinds: Kinds,
) -> Verdict:
    assert logits.stride(1) == 1
    count, width, fp64 = len(batch.slots), rule.num_drafts + 1, rule.fp64
    samples = kinds.filtered or kinds.unfiltered
    proposals = proposals if samples else None
    ratio = proposals is not None
    candidates = proposals.tokens.shape[2] if proposals else CANDIDATES
    sizes = _sizes(logits.shape[1], rule.num_drafts, SHORTLIST, candidates)
    chunks, source = sizes.chunks.value, (logits, logits.stride(0))
    new = partial(torch.empty, device=logits.device)
    work = Work(
        new(count, DRAFTS.value + 2 * sizes.lanes.value, dtype=torch.int64),
        new(count, width, chunks, dtype=torch.float64 if fp64 else torch.float32),
        new(count, width, chunks, dtype=torch.int32),
    )
    summary = None
    if ratio or kinds.filtered:
        summary = _summary(count * width, sizes, kinds.filtered, logits.device)

    ends.begin_kernel[(count,)](
        logits if samples and not ratio else None,
        logits.stride(0),
        batch,
        settings,
        rule.synthetic_rates,
        work,
        sizes,
        kinds.processed,
        ratio,
        fp64,
        num_warps=1,
    )
    if kinds.greedy or summary:
        scan.scan_kernel[chunks, count, width](
            *source, work, summary, sizes, ratio, fp64, **SCAN
        )
    if ratio:
        ratios = Ratios(
            new(count, width, dtype=torch.float32),
            new(count, width, dtype=torch.int32),
            new(count, width, candidates, dtype=torch.float32),
            new(count, candidates, dtype=torch.float32),
        )
        rows.weigh_kernel[count, width](
            *source,
            proposals,
            work,
            summary,
            ratios,
            sizes,
            kinds.filtered,
            **ROW,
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
        logits if samples else None,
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
    settings: Settings,
    proposals: Proposals,
    fp64: bool,
    depth: torch.Tensor | None = None,
    names: torch.Tensor | None = None,
) -> torch.Tensor:
    assert logits.stride(1) == 1 and (names is None or names.is_contiguous())
    _, length, candidates = proposals.tokens.shape
    each = length if depth is None else 1
    sizes = _sizes(logits.shape[1], each, DRAFT_SHORTLIST, candidates)
    summary = _summary(len(logits), sizes, True, logits.device)
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    drafts.maxima_kernel[sizes.chunks.value, len(slots), each](
        logits, logits.stride(0), summary, sizes, **SCAN
    )
    drafts.propose_kernel[len(slots), each](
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
    rule: Rule,
    vocab_size: int,
    dtype: torch.dtype,
    sampled_drafts: bool,
    device: torch.device,
) -> None:
    """Compile every stage now, so that no request waits for it."""
    ints = torch.zeros(2, dtype=torch.int32, device=device)
    longs = ints.long()
    proposals = None
    if sampled_drafts:
        probs = torch.zeros(
            1, rule.num_drafts, CANDIDATES, dtype=torch.float32, device=device
        )
        proposals = Proposals(probs.int(), probs)
    for processed, index in product((False, True), range(3)):
        kinds = Kinds(index == 0, index == 1, index == 2, processed)
        if processed and kinds.filtered:
            continue
        logits = torch.zeros(
            1, vocab_size, dtype=torch.float32 if processed else dtype, device=device
        )
        # One request with no rows: every program returns at once.
        batch = Batch(
            ints, longs[:1], ints, longs, *(() if processed else (longs, ints, ints))
        )
        verify(logits, batch, Settings.neutral(1, device), proposals, rule, kinds)
