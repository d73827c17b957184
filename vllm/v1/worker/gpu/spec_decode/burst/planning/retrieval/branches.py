"""Grows each request's tree from its matches and successors, best first.

A node's children are the next tokens of the matches that still agree with its path,
the successors of its own token, and the tokens that are common after any. Unlike a
draft's candidates they are guesses, so their chances add up to less than 1.
"""

from collections import Counter
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    PlanStats,
    Requests,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.kernel import (
    count_nodes,
    store_shape,
    take_best_edge,
    target_noise,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.reference import (
    count_nodes_reference,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.matches import (
    IS_OWN,
    LENGTH_SHIFT,
    MATCHES,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.retrieval.successors import (
    ENTRIES,
    SUCCESSORS,
    SuccessorTable,
    read_entry,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import gumbel

OFFERS = tl.constexpr(MATCHES.value + 2 * SUCCESSORS.value)
# The numbers below were chosen on SmolLM2-135M-Instruct's replies to eight prompts.
# A lone match of this many tokens goes on half of the time, and its odds grow with its
# length to this power.
EVEN_MATCH, MATCH_POWER = tl.constexpr(4.5), tl.constexpr(1.5)
# A match has this much of a vote for each token by which it is short of the longest.
SHORTER_VOTE = tl.constexpr(0.5)
# The odds that one of several matches goes on grow with their votes to this power.
VOTE_POWER = tl.constexpr(0.5)
# Of the chance that the matches leave, these parts go to the successors and to the
# common tokens.
SUCCESSOR_SHARE, COMMON_SHARE = tl.constexpr(0.7), tl.constexpr(0.1)
# At a temperature of 1 or more, a token's log odds move by this much of its noise.
NOISE_WEIGHT = tl.constexpr(0.5)
MEAN_NOISE = tl.constexpr(0.5772)


class Findings(NamedTuple):
    matches: torch.Tensor  # [requests, MATCHES] from `find_matches`
    texts: torch.Tensor  # [slots, max_model_len]
    replies: torch.Tensor | None  # the corpus's tokens
    table: SuccessorTable


@triton.jit
def _offers(
    findings: Findings,
    text: tl.tensor,
    count: tl.tensor,
    first_entry: tl.tensor,
    matches: tl.tensor,  # [OFFERS] with 0 for those that have left the node's path
    token: tl.tensor,
    depth: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Give each lane's token, or -1, and its part of that token's chance."""
    lane = tl.arange(0, OFFERS)
    is_own, place = matches & IS_OWN != 0, (matches & IS_OWN - 1).to(tl.int32)
    # A match that reaches the end of its own text repeats itself.
    tokens = tl.load(text + place + depth % tl.maximum(count - place, 1), is_own, -1)
    if findings.replies is not None:
        shared = (matches > 0) & ~is_own
        tokens = tl.maximum(
            tokens, tl.load(findings.replies + place + depth, shared, -1)
        )
    goes_on = (tokens >= 0) & (tokens < VOCAB)
    sizes = tl.where(goes_on, (matches >> LENGTH_SHIFT).to(tl.float32) + depth, 0.0)
    longest = tl.maximum(tl.max(sizes), 1.0)
    shortfall = (longest - sizes) * tl.log2(tl.full([], SHORTER_VOTE, tl.float32))
    votes = tl.where(goes_on, tl.exp2(shortfall), 0.0)
    total = tl.sum(votes)
    odds = MATCH_POWER * tl.log2(longest / EVEN_MATCH)
    odds = tl.exp2(odds + VOTE_POWER * tl.log2(tl.maximum(total, 1.0)))
    trust = tl.where(total > 0, odds / (odds + 1), 0.0)

    is_common = lane >= MATCHES + SUCCESSORS
    entry = first_entry + tl.where(is_common, ENTRIES, tl.maximum(token, 0) % ENTRIES)
    at, table = entry * SUCCESSORS + lane % SUCCESSORS, findings.table
    learned, chances = tl.load(table.tokens + at), tl.load(table.probs + at)
    is_known = tl.load(table.keys + entry) == tl.where(
        is_common, 0, tl.maximum(token, 0)
    )
    is_known &= lane >= MATCHES
    share = tl.where(is_common, COMMON_SHARE, SUCCESSOR_SHARE) * (1 - trust)
    probs = tl.where(is_known, share * chances.to(tl.float32), 0.0)
    probs += trust * votes / tl.maximum(total, 1.0)
    return tl.where(is_known, learned, tl.where(goes_on, tokens, -1)), probs


@triton.jit
def _grow_branches_kernel(
    findings: Findings,
    text_stride: tl.tensor,
    requests: Requests,
    trees: Trees,
    out_ptr: tl.tensor,  # out [requests, NODES - 1]
    stats: PlanStats,
    VOCAB: tl.constexpr,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    if tl.load(stats.num_sampled + request) == 0:
        return
    slot = tl.load(requests.slots + request).to(tl.int64)
    node, lane = tl.arange(0, LANES), tl.arange(0, OFFERS)
    text, count = findings.texts + slot * text_stride, tl.load(requests.lengths + slot)
    matches = tl.load(findings.matches + request * MATCHES + lane, lane < MATCHES, 0)
    is_chain, seed = tl.load(requests.is_chain + slot), tl.load(requests.seeds + slot)
    noise_weight = tl.minimum(tl.load(requests.temperature + slot), 1.0) * NOISE_WEIGHT

    edge = node[:, None] * OFFERS + lane[None, :]
    frontier = tl.full([LANES, OFFERS], -1.0, tl.float32)
    edge_tokens = tl.full([LANES, OFFERS], -1, tl.int32)
    parents, depths = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    ancestors, likelihoods = (
        tl.full([LANES], 1, tl.int64),
        tl.zeros([LANES], tl.float32),
    )
    # These describe the newest node.
    token, following = tl.load(text + count - 1), matches
    depth, prob = tl.full([], 0, tl.int32), tl.full([], 1, tl.float32)
    lookup_mask = tl.full([], 0, tl.int64)
    for newest in range(NODES - 1):
        tokens, parts = _offers(
            findings, text, count, slot * (ENTRIES + 1), following, token, depth, VOCAB
        )
        # The first lane that offers a token gets all of its chance.
        same = tokens[:, None] == tokens[None, :]
        first = tl.min(tl.where(same, lane[None, :], OFFERS), 1)
        is_child = (tokens >= 0) & (first == lane)
        probs = tl.where(is_child, tl.sum(tl.where(same, parts[None, :], 0.0), 1), 0.0)
        noise = target_noise(seed, (count - 1 + depth).to(tl.int64), tokens)
        unoffered = tl.maximum(1 - tl.sum(probs), 1e-6)
        probs *= tl.exp(noise_weight * (noise - MEAN_NOISE))
        probs = tl.where(is_child, prob * probs / (tl.sum(probs) + unoffered), -1.0)
        is_newest = node[:, None] == newest
        frontier = tl.where(is_chain, -1.0, frontier)
        frontier = tl.where(is_newest, probs[None, :], frontier)
        edge_tokens = tl.where(is_newest, tokens[None, :], edge_tokens)

        best, taken, frontier = take_best_edge(frontier, edge, newest)
        parent, is_next = taken // OFFERS, node == newest + 1
        siblings = tl.sum(tl.where(node[:, None] == parent, edge_tokens, 0), 0)
        token = tl.maximum(tl.sum(tl.where(lane == taken % OFFERS, siblings, 0)), 0)
        following = tl.where(siblings == token, matches, 0)
        depth = tl.sum(tl.where(node == parent, depths, 0)) + 1
        line, prob = (
            tl.sum(tl.where(node == parent, ancestors, 0)),
            tl.maximum(best, 0.0),
        )
        parents = tl.where(is_next, parent, parents)
        depths = tl.where(is_next, depth, depths)
        ancestors = tl.where(is_next, line | ancestors << node.to(tl.int64), ancestors)
        likelihoods = tl.where(is_next, prob, likelihoods)
        is_matched = (best >= 0) & (taken % OFFERS < MATCHES)
        lookup_mask |= is_matched.to(tl.int64) << (newest + 1)
        tl.store(out_ptr + request * (NODES - 1) + newest, token)
    store_shape(trees, slot, node, parents, depths, ancestors, NODES)
    count_nodes(stats, slot, likelihoods, (node > 0) & (node < NODES))
    tl.store(stats.lookup_masks + slot, lookup_mask)


def grow_branches_triton(
    findings: Findings,
    requests: Requests,
    trees: Trees,
    out: torch.Tensor,
    stats: PlanStats,
    vocab_size: int,
) -> None:
    nodes = trees.depths.shape[1]
    _grow_branches_kernel[(len(out),)](
        findings,
        findings.texts.stride(0),
        requests,
        trees,
        out,
        stats,
        vocab_size,
        nodes,
        triton.next_power_of_2(nodes),
    )


class Match(NamedTuple):
    length: int
    tokens: list[int]  # that follow it, from the node on


class Child(NamedTuple):
    prob: float
    parent: int
    token: int
    matches: list[Match]  # that still agree with the path


def _read_matches(
    findings: Findings, request: int, text: torch.Tensor, count: int
) -> list[Match]:
    matches, steps = [], torch.arange(count, device=text.device)
    for match in filter(None, findings.matches[request].tolist()):
        place = match & IS_OWN.value - 1
        if match & IS_OWN.value:
            tokens = text[place + steps % (len(text) - place)]
        else:
            assert findings.replies is not None
            tokens = findings.replies[place : place + count]
        matches.append(Match(match >> LENGTH_SHIFT.value, tokens.tolist()))
    return matches


def _chances(
    table: SuccessorTable, slot: int, token: int, matches: list[Match]
) -> dict[int, float]:
    chances: dict[int, float] = Counter()  # type: ignore[assignment]
    trust = 0.0
    if matches:
        longest = max(match.length for match in matches)
        votes = [SHORTER_VOTE.value ** (longest - match.length) for match in matches]
        odds = (longest / EVEN_MATCH.value) ** MATCH_POWER.value
        trust = 1 - 1 / (1 + odds * sum(votes) ** VOTE_POWER.value)
        for match, vote in zip(matches, votes, strict=True):
            chances[match.tokens[0]] += trust * vote / sum(votes)
    entries = (token % ENTRIES.value, token), (ENTRIES.value, 0)
    for entry, share in zip(entries, (SUCCESSOR_SHARE, COMMON_SHARE), strict=True):
        for successor, prob in (read_entry(table, slot, *entry) or {}).items():
            chances[successor] += share.value * (1 - trust) * prob
    return chances


def _under_noise(
    chances: dict[int, float], requests: Requests, slot: int, depth: int
) -> dict[int, float]:
    if not (chances and (temperature := min(float(requests.temperature[slot]), 1))):
        return chances
    tokens, position = requests.seeds.new_tensor([*chances]), requests.lengths[slot] - 1
    noise = gumbel(requests.seeds[slot], position + depth, tokens, False).cpu()
    factors = (temperature * NOISE_WEIGHT.value * (noise - MEAN_NOISE.value)).exp()
    odds = torch.tensor([*chances.values()]) * factors
    odds /= odds.sum() + max(1 - sum(chances.values()), 1e-6)
    return dict(zip(chances, odds.tolist(), strict=True))


def grow_branches_reference(
    findings: Findings,
    requests: Requests,
    trees: Trees,
    out: torch.Tensor,
    stats: PlanStats,
    vocab_size: int,
) -> None:
    """Write `trees` and their tokens. A request that needs a chain gets one branch."""
    for request, slot in enumerate(requests.slots.tolist()):
        if not stats.num_sampled[request]:
            continue
        text = findings.texts[slot, : requests.lengths[slot]]
        found = _read_matches(findings, request, text, out.shape[1])
        nodes, depths, ancestors = [Child(1.0, 0, int(text[-1]), found)], [0], [1]
        frontier: list[Child] = []
        for newest in range(out.shape[1]):
            prob, _, token, matches = nodes[newest]
            matches = [match for match in matches if 0 <= match.tokens[0] < vocab_size]
            chances = _chances(findings.table, slot, max(token, 0), matches)
            if requests.is_chain[slot]:
                frontier.clear()
            for child, p in _under_noise(chances, requests, slot, depths[-1]).items():
                agreed = [
                    Match(n + 1, rest[1:]) for n, rest in matches if rest[0] == child
                ]
                frontier.append(Child(prob * p, newest, child, agreed))
            frontier = frontier or [Child(0.0, newest, 0, [])]
            frontier.remove(best := max(frontier, key=lambda child: child.prob))
            nodes.append(best)
            depths.append(depths[best.parent] + 1)
            ancestors.append(ancestors[best.parent] | 2 << newest)
        probs, parents, tokens, followed = zip(*nodes, strict=True)
        out[request], trees.parents[slot] = map(torch.tensor, (tokens[1:], parents))
        trees.depths[slot] = torch.tensor(depths)
        trees.ancestors[slot] = torch.tensor(ancestors)
        count_nodes_reference(stats, slot, list(probs[1:]))
        stats.lookup_masks[slot] = sum(2 << n for n, x in enumerate(followed[1:]) if x)


grow_branches = by_device(grow_branches_triton, grow_branches_reference)
