"""Offers the candidates of a drafter that makes one token a pass, and picks its beams.

A beam is a candidate that the next pass reads, and so the only kind that has children.
The first beam is the drafter's own chain. The others are the likeliest of the rest.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.drafters.bigram import Shortlist
from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    CHILDREN,
    NOISE_WEIGHT,
    SHARPNESS,
    Beams,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.kernel import (
    take_best_edge,
    target_noise,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import Texts
from vllm.v1.worker.gpu.spec_decode.burst.planning.sources import CandidateSource
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import gumbel


class Pass(NamedTuple):
    """The best tokens after each row of a pass, in rows of any stride.

    A request has one row in the first pass, and one for each beam in the others.
    """

    tokens: torch.Tensor  # [rows, at least the alternatives]
    logits: torch.Tensor
    slots: torch.Tensor  # [requests] and -1 for padding
    depth: torch.Tensor  # a scalar


class TargetNoise(NamedTuple):
    """What decides the noise that the target will draw with. Each is [slots]."""

    lengths: torch.Tensor
    temperature: torch.Tensor
    seeds: torch.Tensor


@triton.jit
def _extend_beams_kernel(
    scored: Pass,
    token_stride: tl.tensor,
    logit_stride: tl.tensor,
    noise: TargetNoise,
    out: Beams,
    chain_ptr: tl.tensor,  # out [requests]
    LENGTH: tl.constexpr,
    MAX_BEAMS: tl.constexpr,
    COUNT: tl.constexpr,
    NUM_BEAMS: tl.constexpr,
) -> None:
    request, beams = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_BEAMS)
    beam, lane = beams[:, None], tl.arange(0, CHILDREN)[None, :]
    slot, depth = tl.load(scored.slots + request), tl.load(scored.depth)
    num_rows, is_real = tl.where(depth > 0, NUM_BEAMS, 1), slot >= 0
    row, exists = request * num_rows + beam, (beam < num_rows) & (lane < COUNT)
    tokens = tl.load(scored.tokens + row * token_stride + lane, exists, 0)
    logits = tl.load(scored.logits + row * logit_stride + lane, exists, 0.0)
    logits = logits.to(tl.float32)
    first = (request * LENGTH + depth) * MAX_BEAMS
    tl.store(out.tokens + (first + beam) * COUNT + lane, tokens, exists)
    tl.store(out.scores + (first + beam) * COUNT + lane, logits, exists)

    position = tl.load(noise.lengths + slot, is_real, 1).to(tl.int64) - 1 + depth
    drawn = target_noise(tl.load(noise.seeds + slot, is_real, 0), position, tokens)
    x = tl.clamp(tl.where(exists & (logits == logits), logits, -1e30), -1e30, 1e30)
    x += drawn * tl.load(noise.temperature + slot, is_real, 0.0) * NOISE_WEIGHT
    weights = tl.exp((x - tl.max(x, 1)[:, None]) * SHARPNESS)
    weights = tl.where(x > -1e30, weights, 0.0)
    above = tl.load(out.probs + first - MAX_BEAMS + beam, depth > 0, 1.0)
    probs = above * weights / tl.maximum(tl.sum(weights, 1), 1.0)[:, None]

    edge = beam * CHILDREN + lane
    frontier = tl.where(exists, probs, -1.0)
    parents, chosen = tl.full([MAX_BEAMS], -1, tl.int32), tl.zeros_like(beams)
    chances = tl.zeros([MAX_BEAMS], tl.float32)
    for index in tl.static_range(NUM_BEAMS):
        among = tl.where(beam == 0, weights, -1.0) if index == 0 else frontier
        _, taken, _ = take_best_edge(among, edge, 0)
        is_taken, is_new = edge == taken, beams == index
        token = tl.sum(tl.where(is_taken, tokens, 0))
        if index == 0:
            tl.store(chain_ptr + request, token)
        parents = tl.where(is_new, taken // CHILDREN, parents)
        chosen = tl.where(is_new, token.to(tl.int32), chosen)
        chances = tl.where(is_new, tl.sum(tl.where(is_taken, probs, 0.0)), chances)
        frontier = tl.where(is_taken, -1.0, frontier)
    tl.store(out.parents + first + beams, parents)
    tl.store(out.chosen + first + beams, chosen)
    tl.store(out.probs + first + beams, chances)
    tl.store(out.num_passes + request, depth + 1)


def extend_beams_triton(
    scored: Pass, noise: TargetNoise, out: Beams, num_beams: int
) -> torch.Tensor:
    assert scored.tokens.stride(1) == scored.logits.stride(1) == 1
    chain = out.tokens.new_empty(len(scored.slots))
    _extend_beams_kernel[(len(chain),)](
        scored,
        scored.tokens.stride(0),
        scored.logits.stride(0),
        noise,
        out,
        chain,
        *out.tokens.shape[1:],
        num_beams,
        num_warps=1,
    )
    return chain


def extend_beams_reference(
    scored: Pass, noise: TargetNoise, out: Beams, num_beams: int
) -> torch.Tensor:
    """Record a pass's alternatives and the next beams, and give the chain's tokens."""
    slots, depth = scored.slots[:, None, None], int(scored.depth)
    shape, count = (len(slots), num_beams if depth else 1), out.tokens.shape[3]
    tokens, logits = (
        x[: shape[0] * shape[1], :count].unflatten(0, shape)
        for x in (scored.tokens, scored.logits.float())
    )
    level = slice(shape[0]), depth
    out.tokens[*level, : shape[1]], out.scores[*level, : shape[1]] = tokens, logits

    drawn = gumbel(noise.seeds[slots], noise.lengths[slots] - 1 + depth, tokens, False)
    x = logits.nan_to_num(-1e30).clamp(-1e30, 1e30)
    x = x + drawn * noise.temperature[slots] * (slots >= 0) * NOISE_WEIGHT.value
    probs = (SHARPNESS.value * (x - x.amax(2, keepdim=True))).softmax(2) * (x > -1e30)
    own = probs[:, 0].argmax(1, keepdim=True)
    if depth:
        probs *= out.probs[: shape[0], depth - 1, :num_beams, None]
    probs = probs.flatten(1)
    order = probs.scatter(1, own, 2.0).argsort(stable=True, dim=1, descending=True)
    taken = order[:, :num_beams]
    out.parents[level], out.chosen[level], out.probs[level] = -1, 0, 0
    out.parents[*level, :num_beams] = taken // count
    out.chosen[*level, :num_beams] = tokens.flatten(1).gather(1, taken)
    out.probs[*level, :num_beams] = probs.gather(1, taken)
    out.num_passes[: shape[0]] = depth + 1
    return out.chosen[*level, 0].long()


extend_beams = by_device(extend_beams_triton, extend_beams_reference)


class BeamSource(CandidateSource):
    def __init__(self, depth: int, max_beams: int, noise: TargetNoise):
        self.noise, like = noise, noise.temperature
        shape, count = (len(like), depth, max_beams), CHILDREN.value - 1
        self.beams = Beams(
            like.new_zeros(*shape, count, dtype=torch.int64),
            like.new_zeros(*shape, count),
            like.new_zeros(shape, dtype=torch.int32),
            like.new_zeros(shape, dtype=torch.int32),
            like.new_zeros(shape),
            like.new_zeros(len(like), dtype=torch.int32),
        )

    def extend(
        self,
        scores: torch.Tensor | Shortlist,
        slots: torch.Tensor,
        depth: torch.Tensor,
        num_beams: int = 1,
    ) -> torch.Tensor:
        """Give the chain's next tokens, which are those that the planner ranks first.

        For a sampled request that is not always the draft's best.
        """
        if isinstance(scores, Shortlist):  # It is sorted.
            logits, tokens = scores.logits, scores.tokens
        else:
            logits, tokens = scores.topk(self.beams.tokens.shape[3])
        scored = Pass(tokens, logits, slots, depth)
        return extend_beams(scored, self.noise, self.beams, num_beams)

    def propose(self, texts: Texts, drafts: torch.Tensor, longest: int) -> Beams:
        return self.beams
