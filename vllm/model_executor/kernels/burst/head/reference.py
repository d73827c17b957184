"""This is the shortlisting head in plain PyTorch."""

import torch
import torch.nn.functional as F

from vllm.model_executor.kernels.burst.head.sketch import GROUP, Sketch, rotate

# Group g is in bucket g % buckets. This many of a bucket's best are scored exactly.
# The number is a guess.
PICKS_PER_BUCKET = 4


def candidates(
    hidden: torch.Tensor, sketch: Sketch, head: torch.Tensor, buckets: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows of `head` that each bucket picks, and their exact logits."""
    assert buckets * PICKS_PER_BUCKET <= sketch.groups <= sketch.tokens
    x = rotate(hidden, sketch.width)
    x = (x * (127 / x.abs().amax(1, keepdim=True).clamp(min=1e-20))).round()
    codes = torch.cat([sketch.codes & 15, sketch.codes >> 4 & 15], 1)
    scores = x @ (codes.float() - 7.5).T * sketch.steps
    tokens = sketch.token_of(torch.arange(len(sketch.codes), device=head.device))
    scores[:, tokens >= sketch.tokens] = -torch.inf

    maxima, places = scores.unflatten(1, (-1, GROUP.value)).max(2)
    maxima = F.pad(maxima, (0, -sketch.groups % buckets), value=-torch.inf)
    best = maxima.unflatten(1, (-1, buckets)).mT.topk(PICKS_PER_BUCKET).indices
    bucket = torch.arange(buckets, device=head.device)[:, None]
    groups = (best * buckets + bucket).flatten(1)
    rows = places.gather(1, groups) * sketch.groups + groups
    return rows, (head[rows].float() @ hidden.float()[..., None])[..., 0]


def keep_best(
    rows: torch.Tensor, logits: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each position's `count` best candidates, best first and NaN last."""
    logits = logits.where(~logits.isnan(), -torch.inf)
    order = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
    return rows.gather(1, order), logits.gather(1, order)
