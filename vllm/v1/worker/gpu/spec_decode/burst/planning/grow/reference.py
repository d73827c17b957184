"""Grows the trees in PyTorch, which is also the path without a GPU."""

from typing import Any

import torch

from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.spec_decode.burst import messages
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    CHAIN_RATE,
    CHILDREN,
    EVEN_MATCH,
    NOISE_WEIGHT,
    SHARPNESS,
    Beams,
    Candidates,
    PlanStats,
    Requests,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.guides import (
    Child,
    Guides,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import uniform
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import (
    Penalties,
)


def _noise(tokens: torch.Tensor, requests: Requests, slot: int) -> torch.Tensor:
    """Give what sampling adds to the logit of each of [depth, ...]."""
    depths = torch.arange(len(tokens), device=tokens.device)
    depths = depths.view(-1, *[1] * (tokens.ndim - 1))
    u = uniform(
        requests.seeds[slot], requests.lengths[slot] - 1 + depths, tokens, False
    )
    noise = -(-(1 - u).clamp(min=1e-7).log()).maximum(u).log()
    return NOISE_WEIGHT.value * requests.temperature[slot] * noise


def _chances(x: torch.Tensor, noise: torch.Tensor) -> list[float]:
    x = x.nan_to_num(-1e30).clamp(-1e30, 1e30) + noise
    return ((SHARPNESS.value * (x - x.max())).softmax(0) * (x > -1e30)).tolist()


def beam_paths(beams: Beams, request: int) -> dict[tuple[int, ...], int]:
    """Give the path of each beam that a pass read, with its place in that pass."""
    places: dict[tuple[int, ...], int] = {(): 0}
    level = list(places)
    for depth in range(int(beams.num_passes[request]) - 1):
        parents, chosen = (x[request, depth].tolist() for x in beams[2:4])
        level = [(*level[p], t) for p, t in zip(parents, chosen, strict=True) if p >= 0]
        places |= {path: place for place, path in enumerate(level)}
    return places


def count_nodes_reference(stats: PlanStats, slot: int, probs: list[float]) -> None:
    bins = -messages.BINS_PER_OCTAVE * torch.tensor(probs).clamp(min=1e-30).log2()
    bins = bins.long().clamp(0, messages.NUM_BINS - 1)
    stats.counts[slot] = bins.bincount(minlength=messages.NUM_BINS).cumsum(0)
    stats.prob_histogram.add_(stats.counts[slot])


def grow_trees_reference(
    candidates: Candidates | Beams,
    found: torch.Tensor,
    matches: torch.Tensor,
    requests: Requests,
    trees: Trees,
    out: torch.Tensor,
    stats: PlanStats,
    penalties: Penalties | None = None,
    guides: Guides | None = None,
) -> None:
    for request, slot in enumerate(requests.slots.tolist()):
        if slot < 0 or not stats.num_sampled[request]:
            continue
        if requests.is_chain[slot]:
            length, nodes = candidates.tokens.shape[1], range(1, out.shape[1] + 1)
            count_nodes_reference(
                stats, slot, [CHAIN_RATE.value**n * (n <= length) for n in nodes]
            )
            chain = torch.arange(len(nodes) + 1)
            trees.parents[slot], trees.depths[slot] = (chain - 1).clamp(min=0), chain
            trees.ancestors[slot] = (2 << chain) - 1
            continue
        ids, scores = candidates.tokens[request], candidates.scores[request].float()
        match, noise = int(matches[request]), _noise(ids, requests, slot)
        beams = isinstance(candidates, Beams) and beam_paths(candidates, request)
        is_penalized = penalties and penalties.settings[slot].tolist() != [1, 0, 0]
        paths: list[tuple[int, ...]] = [()]
        frontier: list[tuple[int, Child]] = []  # Each is beside its parent.
        prob, following, depths, ancestors = 1.0, match > 0, [0], [1]
        likelihoods, differing, lookup_mask, place = [], [], 0, 0
        state, token, last = 0, 0, CHILDREN.value - 1
        if guides:
            position = int(requests.lengths[slot]) - 1
            state, token = guides.enter(slot, position, int(stats.num_sampled[request]))
        for newest in range(out.shape[1]):
            depth, trust = depths[-1], 0.0
            children: dict[Any, float] = {}
            tokens: list[int] = []
            if paths[-1] in beams if beams else depth < len(ids):
                at = (depth, beams[paths[-1]]) if beams else (depth,)
                # The lookup's token has the last row. The root has the first.
                x = scores[depth, place] if scores.ndim > ids.ndim else scores[at]
                tokens = ids[at].tolist()
                if penalties and is_penalized:
                    drafted = x.new_tensor([paths[-1].count(t) for t in tokens])
                    x = penalties.apply(requests.slots[request], x, ids[at], drafted)
                children = dict(zip(tokens, _chances(x, noise[at]), strict=True))
            looked_up = int(found[request, depth]) if following else None
            first = max(children.values(), default=0.0) or 1.0
            differing.append(children.get(looked_up, 0.0) < first)
            if looked_up is not None:
                trust = 1 - 1 / (1 + ((match + depth) / EVEN_MATCH.value) ** 1.5)
                children = {t: p * (1 - trust) for t, p in children.items()}
                children[looked_up] = children.pop(looked_up, 0.0) + trust
            offered = [
                Child(p, t, last if t == looked_up else tokens.index(t))
                for t, p in children.items()
            ]
            if guides and state:
                offered = guides.children(slot, state, token, offered, 1 - trust, last)
            frontier += [(newest, c._replace(prob=prob * c.prob)) for c in offered]
            frontier = frontier or [(newest, Child(0.0, 0, 0))]
            frontier.remove(best := max(frontier, key=lambda edge: edge[1].prob))
            parent, (prob, token, place, state) = best
            following = place == last
            out[request, newest], trees.parents[slot, newest + 1] = token, parent
            depths.append(depths[parent] + 1)
            ancestors.append(ancestors[parent] | 2 << newest)
            paths.append((*paths[parent], token))
            likelihoods.append(prob)
            lookup_mask |= (following and differing[parent]) << (newest + 1)
        count_nodes_reference(stats, slot, likelihoods)
        stats.lookup_masks[slot] = lookup_mask
        trees.depths[slot], trees.ancestors[slot] = map(
            torch.tensor, (depths, ancestors)
        )
