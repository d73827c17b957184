"""The verifier draws three streams of vLLM's counter-based noise, here in PyTorch.

Noise is a hash of (seed, position, key), so it does not depend on the batch.

| Stream | Seed | Position | Key |
|---|---|---|---|
| target | the request's | of the row | token id |
| draft | mixed with the depth | of the anchor + DRAFT_STREAM | token id |
| acceptance | the request's | of the anchor + ACCEPT_STREAM | depth |

The target's stream is the one that plain decoding uses. The other two go by the anchor,
the token before the drafts, because block verification looks at noise beyond the
accepted prefix, and that noise must not come back in the next step.
"""

import torch

from vllm.triton_utils import tl

DRAFT_STREAM = tl.constexpr(1 << 30)
ACCEPT_STREAM = tl.constexpr(3 << 29)
WORD = 0xFFFFFFFF


def _murmur3(start: int, *words: torch.Tensor) -> torch.Tensor:
    """Returns MurmurHash3 (x86, 32 bits) of whole words, held in int64."""

    def rotate(x: torch.Tensor, bits: int) -> torch.Tensor:
        return (x << bits | x >> 32 - bits) & WORD

    state = torch.tensor(start, device=words[0].device)
    for word in words:
        scrambled = rotate(word * 0xCC9E2D51 & WORD, 15) * 0x1B873593 & WORD
        state = rotate(state ^ scrambled, 13) * 5 + 0xE6546B64 & WORD
    state = state ^ 4 * len(words)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & WORD
    return state ^ state >> 16


def uniform(
    seeds: torch.Tensor, positions: torch.Tensor, keys: torch.Tensor, fp64: bool
) -> torch.Tensor:
    """Returns uniform noise in (0, 1]. The arguments broadcast."""
    words = seeds, seeds >> 32, positions.long(), keys.long()
    low = _murmur3(0, *words)
    if not fp64:
        return (low >> 16) * 2.0**-16 + ((low & 0xFFFF) + 0.5) * 2.0**-32
    bits = _murmur3(0x9E3779B9, *words) << 21 | low >> 11
    return ((bits.double() + 0.5) * 2.0**-53).clamp(max=1 - 2.0**-53)


def gumbel(
    seeds: torch.Tensor, positions: torch.Tensor, keys: torch.Tensor, fp64: bool
) -> torch.Tensor:
    u = uniform(seeds, positions, keys, fp64)
    # In fp32 the winning tail comes from u near 0, where floats are dense.
    logs = u.log() if fp64 else torch.log1p(-u.clamp(max=1 - 2.0**-24))
    return -torch.log(-logs)


def draft_gumbel(
    seeds: torch.Tensor,
    anchors: torch.Tensor,
    depths: torch.Tensor,
    tokens: torch.Tensor,
    fp64: bool,
) -> torch.Tensor:
    return gumbel(seeds ^ depths << 32, anchors + DRAFT_STREAM.value, tokens, fp64)


def acceptance_uniform(
    seeds: torch.Tensor, anchors: torch.Tensor, depths: torch.Tensor, fp64: bool
) -> torch.Tensor:
    return uniform(seeds, anchors + ACCEPT_STREAM.value, depths, fp64)
