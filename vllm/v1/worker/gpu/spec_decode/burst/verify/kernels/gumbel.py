"""This is vLLM's Gumbel draw, without the logarithms of tokens that cannot win.

The fp32 noise of a uniform u is at most -log(u), and the bits of a float bound that.
"""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import (
    gumbel_noised_argmax,
    murmur3_hash32,
    murmur3_uniform32,
    murmur3_uniform64,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import clean

BITS_OF_2_TO_32 = tl.constexpr(0x4F800000)
LOG_PER_BIT = tl.constexpr(0.6931472 / 2**23)
# A thread loads this many logits together (16 bytes of bf16), and they share a bound.
RUN = tl.constexpr(8)


@triton.jit
def surely_above(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns whether `a` exceeds `b` by more than a score's rounding error."""
    return a - 1e-5 * tl.abs(a) - 1e-3 > b


@triton.jit
def score(
    x: tl.tensor,
    token: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    temperature: tl.tensor,
    FP64: tl.constexpr,
) -> tl.tensor:
    """Returns one token's logit after temperature and noise."""
    lane = tl.zeros([1], tl.int32)
    noised, _ = gumbel_noised_argmax(
        x + lane, token + lane, lane == 0, seed, position, temperature, False, FP64
    )
    return noised


@triton.jit
def rough_scores(
    x: tl.tensor,
    tokens: tl.tensor,
    seed: tl.tensor,
    positions: tl.tensor,
    temperature: tl.tensor,
    FP64: tl.constexpr,
) -> tl.tensor:
    """Returns several tokens' `score` in fp32, within the margin of `surely_above`."""
    if FP64:
        u = murmur3_uniform64(seed, positions, tokens)
    else:
        u = 1 - murmur3_uniform32(seed, positions, tokens).to(tl.float64)
        u = tl.maximum(u, 2.0**-24)
    return x / temperature - tl.log(-tl.log(u).to(tl.float32))


@triton.jit
def _upper_bound(x: tl.tensor, hashes: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    bits = (hashes.to(tl.float32) + 0.5).to(tl.int32, bitcast=True)
    noise = (-bits + BITS_OF_2_TO_32).to(tl.float32) * LOG_PER_BIT
    return x * (1 / temperature) + noise


@triton.jit
def best_possible(
    raw: tl.tensor,  # [SIZE]
    ids: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    temperature: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns an upper bound on the fp32 scores of these tokens."""
    hashes = tl.reshape(murmur3_hash32(seed, position, ids), [SIZE // RUN, RUN])
    maxima = clean(tl.max(tl.reshape(raw, [SIZE // RUN, RUN]), 1))
    return tl.max(_upper_bound(maxima, tl.min(hashes, 1), temperature))


@triton.jit
def draw(
    x: tl.tensor,
    ids: tl.tensor,  # consecutive, from `first`
    first: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    temperature: tl.tensor,
    FP64: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the best score and its token."""
    best = tl.full([], float("-inf"), tl.float64 if FP64 else tl.float32)
    index, others = 0, float("inf")
    if not FP64:
        bounds = _upper_bound(x, murmur3_hash32(seed, position, ids), temperature)
        _, index = tl.max(bounds, 0, return_indices=True)
        is_top = ids == first + index
        logit = tl.max(tl.where(is_top, x, float("-inf")))
        others = tl.max(tl.where(is_top, float("-inf"), bounds))
        best = score(logit, first + index, seed, position, temperature, FP64)
    if not surely_above(best, others):
        best, index = gumbel_noised_argmax(
            x, ids, ids >= 0, seed, position, temperature, False, FP64
        )
    return best, first + index
