"""The verifier in plain PyTorch is what the kernels must equal, and the CPU's path."""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.verify import noise
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    FP32_MAX,
    MIN_RESIDUAL,
    Batch,
    BatchKinds,
    Proposals,
    SamplingTensors,
    Verdict,
    VerifyConfig,
)


def clean(logits: torch.Tensor) -> torch.Tensor:
    x = logits.float()
    return x.clamp(max=FP32_MAX.value).where(x >= -FP32_MAX.value, -torch.inf)


def apply_filters(x: torch.Tensor, settings: SamplingTensors) -> torch.Tensor:
    """Applies min-p, top-k, then top-p. Of equal logits, the lowest ids stay.

    `x` is [requests, rows, vocabulary], and `settings` are [requests, 1, 1].
    """
    ranked, order = x.sort(dim=-1, descending=True, stable=True)
    gaps = ranked - ranked[..., :1]
    kept = gaps >= settings.temperature * settings.min_p.log()
    kept &= torch.arange(x.shape[-1], device=x.device) < settings.top_k
    weights = (gaps / settings.temperature).exp().where(kept, 0)
    before = weights.cumsum(-1) - weights
    kept &= (before < settings.top_p * weights.sum(-1, True)) | (settings.top_p >= 1)
    return x.scatter(-1, order, ranked.where(kept, -torch.inf))


def leading(flags: torch.Tensor) -> torch.Tensor:
    """Counts the true entries of each row that come before its first false one."""
    return flags.int().cumprod(-1).sum(-1)


def decide(
    p: torch.Tensor,  # [requests, K, C] the target's probability of each candidate
    q: torch.Tensor,  # [requests, K, C] the draft's
    is_draft: torch.Tensor,  # [requests, K, C]
    uniforms: torch.Tensor,  # [requests, K]
    block: bool,
    forced: torch.Tensor | None,  # [requests]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the number of drafts accepted, and the residual at the next position.

    The residual is [requests, C]: the fraction of each candidate's `p` that remains.
    """
    count, depth = uniforms.shape
    chance = (q * is_draft).sum(-1)
    length = leading(chance > 0)
    drafted = torch.arange(depth, device=p.device) < length[:, None]
    ratios = ((p * is_draft).sum(-1) / chance).where(drafted, 0)
    # Position K has no draft, like every position from `length` on.
    p, q = (
        torch.nn.functional.pad(x * drafted[..., None], (0, 0, 0, 1)) for x in (p, q)
    )
    weights = p.new_ones(count, depth + 1)
    if block:
        # Sun et al., "Block Verification Accelerates Speculative Decoding".
        for j in range(depth):
            weights[:, j + 1] = (weights[:, j] * ratios[:, j]).clamp(max=1)
        overlap = torch.minimum(weights[..., None] * p, q).sum(-1)
        spare = (weights - overlap).clamp(min=0)
        stop = (spare / (spare + (1 - weights))).where(weights < 1, 1)
        passed = drafted & (uniforms <= stop[:, 1:])
        accepted = (passed * torch.arange(1, depth + 1, device=p.device)).amax(-1)
    else:
        accepted = leading(uniforms <= ratios)
    if forced is not None:
        accepted = forced
    at = torch.arange(count, device=p.device), accepted
    have = weights[at][:, None] * p[at]
    return accepted, (1 - q[at] / have).clamp(min=MIN_RESIDUAL.value).where(have > 0, 1)


def read_drafts(
    batch: Batch, depth: int, vocab_size: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns rows [requests, K + 1], drafts [requests, K] and anchor positions."""
    starts, ends = batch.row_starts[:-1, None].long(), batch.row_starts[1:, None]
    wanted = starts + torch.arange(depth + 1, device=starts.device)
    rows = torch.minimum(wanted, ends - 1).clamp(min=0)
    tokens = rows if batch.row_tokens is None else batch.row_tokens[rows]
    anchors = batch.positions[tokens[:, 0]]
    drafts = batch.input_ids[tokens[:, 1:]].long()
    real = (wanted[:, 1:] < ends) & (drafts >= 0) & (drafts < vocab_size)
    if batch.prefill_lens is not None:
        # A step that starts inside the prefill has placeholders for drafts.
        real &= (anchors >= batch.prefill_lens[batch.slots])[:, None]
    return rows, drafts.where(real.int().cumprod(-1) > 0, -1), anchors


def verify(
    logits: torch.Tensor,
    batch: Batch,
    settings: SamplingTensors,
    proposals: Proposals | None,
    rule: VerifyConfig,
    kinds: BatchKinds,
) -> Verdict:
    """Accept a prefix of each request's drafts, and add one token of the target's.

    Without `proposals`, the drafts are taken to have been chosen greedily.
    """
    device, vocab_size, depth = logits.device, logits.shape[1], rule.num_drafts
    rows, drafts, anchors = read_drafts(batch, depth, vocab_size)
    requests = torch.arange(len(rows), device=device)
    depths = torch.arange(depth + 1, device=device)
    params = SamplingTensors(*(values[batch.slots, None, None] for values in settings))
    greedy = params.temperature == 0
    params = params._replace(
        temperature=params.temperature.where(~greedy & (not kinds.processed), 1)
    )

    x = clean(logits[rows])
    uniforms = noise.acceptance_uniform(
        params.seeds[:, 0], anchors[:, None], depths[:-1], rule.fp64
    )
    forced = None
    if rule.synthetic_rates is not None:
        forced = leading((uniforms <= rule.synthetic_rates) & (drafts >= 0))
    scores, sampled = x, ~greedy.flatten()
    if kinds.filtered or kinds.unfiltered:
        sampling = SamplingTensors(*(values[sampled] for values in params))
        kept = apply_filters(x[sampled], sampling) if kinds.filtered else x[sampled]
        # A row whose top logit would overflow is left unscaled, to keep its order.
        fits = (kept.amax(-1, True) / sampling.temperature).isfinite()
        x[sampled] = kept / sampling.temperature.where(fits, 1)
        # Only tokens that some row has kept need noise.
        ids = (kept > -torch.inf).flatten(0, 1).any(0).nonzero()[:, 0]
        positions = (anchors[sampled, None] + depths)[..., None]
        gumbels = noise.gumbel(sampling.seeds, positions, ids, rule.fp64)
        scores = x.to(gumbels.dtype, copy=True)
        scores[sampled] = scores[sampled].index_add_(2, ids, gumbels)
    picks = scores.argmax(-1)
    # A greedy draft stands if it is the token that the target draws.
    accepted = leading(picks[:, :-1] == drafts) if forced is None else forced
    final = picks[requests, accepted]

    if proposals is not None and not greedy.all():
        candidates = proposals.tokens[batch.slots].long()
        q = proposals.probs[batch.slots].where(candidates >= 0, 0)
        p = x[:, :-1].softmax(-1).nan_to_num().gather(-1, candidates.clamp(min=0))
        num_passed, residual = decide(
            p, q, candidates == drafts[..., None], uniforms, rule.block, forced
        )
        nearest = num_passed.clamp(max=depth - 1)
        ids, shrink = candidates[requests, nearest].clamp(min=0), residual.log()
        drawn = scores[requests, num_passed].scatter_add(-1, ids, shrink.to(scores))
        accepted = accepted.where(greedy.flatten(), num_passed)
        final = final.where(greedy.flatten(), drawn.argmax(-1))

    tokens = torch.nn.functional.pad(drafts, (0, 1))
    tokens = tokens.where(depths < accepted[:, None], -1)
    tokens[requests, accepted] = final
    num_rows = batch.row_starts.diff()
    emits = num_rows > 0
    if batch.prefill_lens is not None and batch.seq_lens is not None:
        emits &= batch.seq_lens[: len(rows)] >= batch.prefill_lens[batch.slots]
    return Verdict(
        tokens.where(emits[:, None], -1),
        ((accepted + 1) * emits).int(),
        ((num_rows - accepted - 1) * emits).int(),
    )


def draft_logits(
    logits: torch.Tensor, slots: torch.Tensor, settings: SamplingTensors, width: int
) -> torch.Tensor:
    """Returns the logits that drafts are drawn from. At most `width` are finite."""
    params = SamplingTensors(*(values[slots, None, None] for values in settings))
    greedy = params.temperature == 0
    params = params._replace(
        temperature=params.temperature.where(~greedy, 1),
        top_k=params.top_k.clamp(max=width).where(~greedy, 1),
    )
    x = apply_filters(clean(logits), params)
    scaled = (x - x.amax(-1, True)) / params.temperature
    return scaled.clamp(min=-FP32_MAX.value).where(x > -torch.inf, -torch.inf)


def sample_drafts(
    logits: torch.Tensor,  # [requests * K, vocabulary]
    slots: torch.Tensor,  # [requests] -1 for padding
    anchors: torch.Tensor,  # [requests] position of the token before the drafts
    settings: SamplingTensors,
    proposals: Proposals,
    fp64: bool,
    depth: torch.Tensor | None = None,  # a scalar, on the device
    names: torch.Tensor | None = None,  # like `logits`: the token of each
) -> torch.Tensor:
    """Draw a token from each row, and record in `proposals` what it was drawn from.

    With `depth`, a request has a single row: the one for that draft. With `names`,
    a row has the logits of those token ids only.
    """
    _, length, width = proposals.tokens.shape
    depths = torch.arange(length, device=slots.device) if depth is None else depth[None]
    x = draft_logits(logits.unflatten(0, (-1, len(depths))), slots, settings, width)
    x = torch.nn.functional.pad(x, (0, max(0, width - x.shape[-1])), value=-torch.inf)
    # Candidates are listed by rising id, before the unused places.
    tokens = x.isneginf().int().argsort(dim=-1, stable=True)[..., :width]
    x = x.gather(-1, tokens)
    if names is not None:
        places = tokens.clamp(max=names.shape[1] - 1)
        tokens = names.unflatten(0, (-1, len(depths))).gather(-1, places)
    seeds = settings.seeds[slots, None, None]
    scores = x + noise.draft_gumbel(
        seeds, anchors[:, None, None], depths[:, None], tokens, fp64
    )

    real = slots >= 0
    at = slots[real, None], depths
    proposals.tokens[at] = tokens.where(x > -torch.inf, -1)[real].int()
    proposals.probs[at] = x.softmax(-1).nan_to_num()[real]
    drawn = tokens.gather(-1, scores.argmax(-1, True))
    return drawn.where(real[:, None, None], 0).flatten()
