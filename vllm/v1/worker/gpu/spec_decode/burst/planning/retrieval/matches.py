"""Finds several earlier matches of each text's end, in that text and in the corpus.

Places fall into classes by their remainder, and each class gives its longest match.
Of equals it gives the request's own, and then the last. So the best is always found.
"""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import Texts
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.corpus import (
    GROUP,
    TILE,
    Corpus,
)

# With one class for each place in a group, the classes of a reply's tokens do not
# depend on what other tenants have added before it.
MATCHES = GROUP
# A match is one number: its length, this bit, and the place of the token after it.
IS_OWN, LENGTH_SHIFT = tl.constexpr(1 << 31), tl.constexpr(32)


class MatchLengths(NamedTuple):
    shortest: int
    longest: int  # Longer matches count as this long.


@triton.jit
def _find_matches_kernel(
    texts: Texts,
    text_stride: tl.tensor,
    corpus: Corpus,  # or None, to search the request's own text
    capacity: tl.tensor,
    matches_ptr: tl.tensor,  # in and out [requests, MATCHES]
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, MATCHES)
    slot = tl.load(texts.slots + request).to(tl.int64)
    text, count = texts.tokens + slot * text_stride, tl.load(texts.lengths + slot)
    group = tl.program_id(1) * (TILE // GROUP) + tl.arange(0, TILE // GROUP)[:, None]
    place = group * GROUP + lane[None, :]
    if corpus is None:
        searched, matching = text, place < count
    else:
        searched, matching = corpus.tokens, place < capacity
        owners = tl.load(corpus.owners + group, group * GROUP < capacity, 0)
        matching &= owners == tl.load(corpus.tenants + slot)
        matching &= tl.load(searched + place, matching, -1) >= 0
    size, back = tl.zeros([TILE // GROUP, MATCHES], tl.int32), 0
    while (back < tl.minimum(count, LONGEST)) & (tl.max(matching.to(tl.int32)) > 0):
        back += 1
        matching &= place >= back
        wanted = tl.load(text + count - back)
        matching &= tl.load(searched + place - back, matching, -1) == wanted
        size += matching.to(tl.int32)
    found = size.to(tl.int64) << LENGTH_SHIFT | place.to(tl.int64)
    if corpus is None:
        found |= IS_OWN
    best = tl.max(tl.where(size >= SHORTEST, found, 0), 0)
    tl.atomic_max(matches_ptr + request * MATCHES + lane, best, best > 0, "relaxed")


def find_matches_triton(
    texts: Texts, corpus: Corpus | None, lengths: MatchLengths, longest_text: int
) -> torch.Tensor:
    matches = texts.slots.new_zeros(len(texts.slots), MATCHES.value, dtype=torch.int64)
    sizes: list[tuple[Corpus | None, int]] = [(None, longest_text)]
    sizes += [(corpus, len(corpus.tokens))] if corpus else []
    for searched, size in sizes:
        _find_matches_kernel[len(matches), triton.cdiv(size, TILE.value)](
            texts,
            texts.tokens.stride(0),
            searched,
            size if searched else 0,
            matches,
            *lengths,
        )
    return matches


def _search(
    text: torch.Tensor,
    searched: torch.Tensor,
    places: torch.Tensor,
    lengths: MatchLengths,
) -> torch.Tensor:
    """Give the matches that end before one of `places`, once for each length."""
    found = [places[:0]]
    for size in range(1, min(lengths.longest, len(text)) + 1):
        places = places[places >= size]
        places = places[searched[places - size] == text[-size]]
        if not len(places):
            break
        if size >= lengths.shortest:
            found.append(size << LENGTH_SHIFT.value | places)
    return torch.cat(found)


def find_matches_reference(
    texts: Texts, corpus: Corpus | None, lengths: MatchLengths, longest_text: int
) -> torch.Tensor:
    """Give [requests, MATCHES], with 0 where a class has no match."""
    matches = texts.slots.new_zeros(len(texts.slots), MATCHES.value, dtype=torch.int64)
    for row, slot in zip(matches, texts.slots.tolist(), strict=True):
        text = texts.tokens[slot, : texts.lengths[slot]]
        places = torch.arange(len(text), device=text.device)
        found = _search(text, text, places, lengths) | IS_OWN.value
        if corpus:
            owned = corpus.owners[:, None] == corpus.tenants[slot]
            owned = owned & (corpus.tokens.view(-1, GROUP.value) >= 0)
            places = owned.flatten().nonzero()[:, 0]
            found = torch.cat([found, _search(text, corpus.tokens, places, lengths)])
        row.scatter_reduce_(0, found % MATCHES.value, found, "amax")
    return matches


find_matches = by_device(find_matches_triton, find_matches_reference)
