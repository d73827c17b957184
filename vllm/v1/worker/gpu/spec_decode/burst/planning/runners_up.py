"""Offers the chain of a drafter that makes one token a pass, and its runners-up.

The drafter has scored only what follows its own chain, so a runner-up is a leaf.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.drafters.bigram import Shortlist
from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    CHILDREN,
    NOISE_WEIGHT,
    Candidates,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.kernel import target_noise
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import Texts
from vllm.v1.worker.gpu.spec_decode.burst.planning.sources import CandidateSource
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import gumbel


class Pass(NamedTuple):
    """The best tokens after each request's last row, in rows of any stride."""

    tokens: torch.Tensor  # [requests, at least the alternatives]
    logits: torch.Tensor
    slots: torch.Tensor  # [requests] and -1 for padding
    depth: torch.Tensor  # a scalar


class TargetNoise(NamedTuple):
    """What decides the noise that the target will draw with. Each is [slots]."""

    lengths: torch.Tensor
    temperature: torch.Tensor
    seeds: torch.Tensor


@triton.jit
def _extend_chain_kernel(
    scored: Pass,
    token_stride: tl.tensor,
    logit_stride: tl.tensor,
    noise: TargetNoise,
    out: Candidates,
    chosen_ptr: tl.tensor,  # out [requests]
    LENGTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CHILDREN)
    slot, depth = tl.load(scored.slots + request), tl.load(scored.depth)
    exists, is_real = lane < COUNT, slot >= 0
    tokens = tl.load(scored.tokens + request * token_stride + lane, exists, 0)
    logits = tl.load(scored.logits + request * logit_stride + lane, exists, 0.0)
    logits = logits.to(tl.float32)
    position = tl.load(noise.lengths + slot, is_real, 1).to(tl.int64) - 1 + depth
    seed = tl.load(noise.seeds + slot, is_real, 0)
    drawn = target_noise(seed, position, tokens)
    x = logits + drawn * tl.load(noise.temperature + slot, is_real, 0.0) * NOISE_WEIGHT
    x = tl.where(exists & (x == x), x, float("-inf"))
    best = tl.min(tl.where(x == tl.max(x), lane, CHILDREN))
    place = tl.where(lane == best, 0, tl.where(lane == 0, best, lane))
    at = (request * LENGTH + depth) * COUNT
    tl.store(out.tokens + at + place, tokens, exists)
    tl.store(out.scores + at * CHILDREN + place, logits, exists)
    tl.store(chosen_ptr + request + place, tokens, lane == best)


def extend_chain_triton(
    scored: Pass, noise: TargetNoise, out: Candidates
) -> torch.Tensor:
    assert scored.tokens.stride(1) == scored.logits.stride(1) == 1
    chosen = out.tokens.new_empty(len(scored.tokens))
    _extend_chain_kernel[(len(chosen),)](
        scored,
        scored.tokens.stride(0),
        scored.logits.stride(0),
        noise,
        out,
        chosen,
        *out.tokens.shape[1:],
        num_warps=1,
    )
    return chosen


def extend_chain_reference(
    scored: Pass, noise: TargetNoise, out: Candidates
) -> torch.Tensor:
    """Record a pass's alternatives with the likeliest first, and give that one."""
    slots, depth, count = scored.slots[:, None], int(scored.depth), out.tokens.shape[2]
    tokens, logits = scored.tokens[:, :count], scored.logits[:, :count].float()
    drawn = gumbel(noise.seeds[slots], noise.lengths[slots] - 1 + depth, tokens, False)
    x = logits + drawn * noise.temperature[slots] * (slots >= 0) * NOISE_WEIGHT.value
    best = x.where(~x.isnan(), -torch.inf).argmax(1, keepdim=True)
    lanes = torch.arange(count, device=best.device)
    order = torch.where(lanes == 0, best, lanes.where(lanes != best, 0))
    out.tokens[: len(order), depth] = tokens.gather(1, order)
    out.scores[: len(order), depth, 0] = logits.gather(1, order)
    return tokens.gather(1, best)[:, 0]


extend_chain = by_device(extend_chain_triton, extend_chain_reference)


class RunnersUpSource(CandidateSource):
    """Its scores go by parent, and only the chain's token has any that are finite.

    A parent may be a token of `continuation`, so its source must propose first.
    """

    def __init__(self, depth: int, noise: TargetNoise, continuation: torch.Tensor):
        self.noise, self.continuation = noise, continuation
        shape, count = (len(continuation), depth), CHILDREN.value - 1
        self.candidates = Candidates(
            continuation.new_zeros(*shape, count),
            noise.temperature.new_full((*shape, CHILDREN.value, count), -torch.inf),
        )

    def extend(
        self, scores: torch.Tensor | Shortlist, slots: torch.Tensor, depth: torch.Tensor
    ) -> torch.Tensor:
        """Give the chain's next tokens, which are those that the planner ranks first.

        For a sampled request that is not always the draft's best.
        """
        if isinstance(scores, Shortlist):  # It is sorted.
            logits, tokens = scores.logits, scores.tokens
        else:
            logits, tokens = scores.topk(self.candidates.tokens.shape[2])
        scored = Pass(tokens, logits, slots, depth)
        return extend_chain(scored, self.noise, self.candidates)

    def erase_from(self, depth: int) -> None:
        """Offer nothing from this pass on, until `extend` fills it again."""
        self.candidates.scores[:, depth:].fill_(-torch.inf)

    def propose(self, texts: Texts, drafts: torch.Tensor, longest: int) -> Candidates:
        """The lookup's token has the chain's children, as long as the two agree."""
        count, depth = drafts.shape
        if depth > 1:
            differs = self.continuation[:count, : depth - 1] != drafts[:, :-1]
            has_left = differs.cumsum(1)[:, :, None] > 0
            scores = self.candidates.scores[:count, 1:]
            scores[:, :, -1] = scores[:, :, 0].masked_fill(has_left, -torch.inf)
        return self.candidates
