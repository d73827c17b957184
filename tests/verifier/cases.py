"""Builds the verifier's inputs from a plain description of each request."""

from dataclasses import dataclass

import torch

from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.verify import (
    MAX_CANDIDATES,
    Batch,
    BatchKinds,
    Proposals,
    SamplingTensors,
)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 2**31 - 1
    top_p: float = 1.0
    min_p: float = 0.0

    def distribution(self, logits):
        """What plain decoding draws from. Written apart from the code under test."""
        x = logits.double()
        if self.temperature == 0:
            return torch.nn.functional.one_hot(x.argmax(-1), x.shape[-1]).double()
        p, order = (x / self.temperature).softmax(-1).sort(descending=True, stable=True)
        p = p * (p >= self.min_p * p[..., :1])
        p[..., self.top_k :] = 0
        p = p / p.sum(-1, True)
        if self.top_p < 1:
            p = p * (p.cumsum(-1) - p < self.top_p)
        return torch.zeros_like(p).scatter(-1, order, p / p.sum(-1, True))


GREEDY = Sampling(0.0)
SAMPLINGS = {
    "greedy": GREEDY,
    "temperature": Sampling(0.8),
    "top-k": Sampling(1.1, top_k=3),
    "top-p": Sampling(0.9, top_p=0.83),
    "min-p": Sampling(1.2, min_p=0.21),
    "all filters": Sampling(0.7, top_k=20, top_p=0.95, min_p=0.01),
}


def tensor(values, dtype):
    return torch.as_tensor(values, dtype=dtype, device=DEVICE)


def settings_of(samplings, seeds):
    """One slot for each seed. A single sampling serves them all."""
    dtypes = torch.float32, torch.int32, torch.float32, torch.float32
    columns = (
        tensor([getattr(s, name) for s in samplings], dtype).expand(len(seeds))
        for name, dtype in zip(SamplingTensors._fields, dtypes, strict=False)
    )
    return SamplingTensors(
        *(c.contiguous() for c in columns), tensor(seeds, torch.int64)
    )


def kinds_of(samplings, vocab):
    filters = [
        s.top_k < vocab or s.top_p < 1 or s.min_p > 0
        for s in samplings
        if s.temperature
    ]
    return BatchKinds(len(filters) < len(samplings), not all(filters), any(filters))


def empty_proposals(slots, depth, width=MAX_CANDIDATES):
    probs = torch.full((slots, depth, width), torch.nan, device=DEVICE)
    return Proposals(torch.full_like(probs, -7, dtype=torch.int32), probs)


def full_batch(drafts, anchors, slots=None):
    """Every request has all its drafts, [requests, K]."""
    count, depth = drafts.shape
    starts = torch.arange(count + 1, dtype=torch.int32, device=DEVICE) * (depth + 1)
    return Batch(
        starts,
        torch.arange(count, device=DEVICE) if slots is None else slots,
        torch.nn.functional.pad(drafts, (1, 0)).int().flatten(),
        (anchors[:, None] + torch.arange(depth + 1, device=DEVICE)).flatten(),
    )


def random_seeds(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator).to(DEVICE)


def peaked_logits(*shape, seed, peaks=12):
    """A few likely tokens over a broad floor."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(*shape, generator=generator) * 1.5
    top = torch.randint(shape[-1], (*shape[:-1], peaks), generator=generator)
    heights = 16 - 0.9 * torch.arange(peaks)
    heights = heights + torch.randn(top.shape, generator=generator)
    return x.scatter(-1, top, heights).to(DEVICE)
