"""Grows the trees on a GPU, with one program for each request."""

import torch

from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import (
    BINS_PER_OCTAVE,
    CHAIN_RATE,
    CHILDREN,
    EVEN_MATCH,
    NOISE_WEIGHT,
    NUM_BINS,
    SHARPNESS,
    Beams,
    Candidates,
    PlanStats,
    Requests,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.guides import (
    Guides,
    GuideTensors,
    enter_guide,
    guide_children,
    has_guide,
    unpack_child,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import (
    Penalties,
    has_penalty,
    penalize,
)

# The beams that a step's passes read are no more than a tree's nodes.
MAX_LINKS = tl.constexpr(64)


@triton.jit
def count_nodes(
    stats: PlanStats, slot: tl.tensor, probs: tl.tensor, is_draft: tl.tensor
) -> None:
    bins = -tl.log2(tl.maximum(probs, 1e-30)) * BINS_PER_OCTAVE
    bins, bin_index = (
        tl.minimum(bins.to(tl.int32), NUM_BINS - 1),
        tl.arange(0, NUM_BINS),
    )
    within = is_draft[:, None] & (bins[:, None] <= bin_index[None, :])
    counts = tl.sum(within.to(tl.int32), 0)
    tl.store(stats.counts + slot * NUM_BINS + bin_index, counts)
    tl.atomic_add(stats.prob_histogram + bin_index, counts.to(tl.int64), sem="relaxed")


@triton.jit
def target_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Give the Gumbel noise that the target will draw with, closely enough to plan."""
    u = murmur3_uniform32(seed, position, tokens.to(tl.int32))
    return -tl.log(tl.maximum(-tl.log(tl.maximum(1 - u, 1e-7)), u))


@triton.jit
def take_best_edge(
    frontier: tl.tensor, edge: tl.tensor, newest: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give the highest chance among [nodes, children], its edge, and what is left.

    When no candidate is left, the newest node's first edge is taken.
    """
    best = tl.max(frontier)
    taken = tl.min(tl.where(frontier == best, edge, edge.shape[0] * edge.shape[1]))
    taken = tl.where(best >= 0, taken, newest * edge.shape[1])
    return best, taken, tl.where(edge == taken, -1.0, frontier)


@triton.jit
def store_shape(
    trees: Trees,
    slot: tl.tensor,
    node: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    tl.store(trees.parents + slot * NODES + node, parents, node < NODES)
    tl.store(trees.depths + slot * NODES + node, depths, node < NODES)
    tl.store(trees.ancestors + slot * NODES + node, ancestors, node < NODES)


@triton.jit
def _load_links(
    beams: Beams, request: tl.tensor, LENGTH: tl.constexpr, BEAMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Give the parent's row of alternatives and the token, for each beam that was read.

    The beam's own row is its index plus BEAMS. No node's row is -2.
    """
    link = tl.arange(0, MAX_LINKS)
    was_read = link // BEAMS + 1 < tl.load(beams.num_passes + request)
    parents = tl.load(beams.parents + request * LENGTH * BEAMS + link, was_read, -1)
    tokens = tl.load(beams.chosen + request * LENGTH * BEAMS + link, was_read, 0)
    return tl.where(parents >= 0, link // BEAMS * BEAMS + parents, -2), tokens


@triton.jit
def _children(
    candidates: Candidates,  # or Beams
    found_ptr: tl.tensor,
    request: tl.tensor,
    depth: tl.tensor,
    # This is the node's place among its parent's children, or with beams its row of
    # alternatives and -1 for none. The root has 0.
    place: tl.tensor,
    match: tl.tensor,  # 0 off the lookup's path
    temperature: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    penalties: Penalties,  # or None
    slot: tl.tensor,
    is_penalized: tl.tensor,
    path_tokens: tl.tensor,  # of the node and the drafts above it, and -1 for others
    VOCAB: tl.constexpr,
    LENGTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    BY_PARENT: tl.constexpr,
    BEAMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Give a node's children: tokens, and probabilities given it, or -1 for none.

    The third result is whether the lookup's token is another than the draft's first,
    and the fourth is the part of the probability that the lookup has taken.
    """
    child = tl.arange(0, CHILDREN)
    exists, at = (child < COUNT) & (depth < LENGTH), (request * LENGTH + depth) * COUNT
    if BEAMS > 0:
        exists, at = exists & (place >= 0), (request * LENGTH * BEAMS + place) * COUNT
    tokens = tl.load(candidates.tokens + at + child, exists, 0)
    if BY_PARENT:
        at = at * CHILDREN + place * COUNT
    x = tl.load(candidates.scores + at + child, exists, -1e30).to(tl.float32)
    if penalties is not None:  # noqa: SIM102  (decided at compile time)
        if is_penalized:
            ids = tokens.to(tl.int32)
            drafted = tl.sum((path_tokens[:, None] == ids[None, :]).to(tl.int32), 0)
            x = penalize(penalties, slot, x, ids, exists & (ids >= 0), drafted, VOCAB)
    x = tl.clamp(tl.where(x == x, x, -1e30), -1e30, 1e30)
    if temperature > 0:
        x += target_noise(seed, position + depth, tokens) * temperature * NOISE_WEIGHT
    weights = tl.where(exists & (x > -1e30), tl.exp((x - tl.max(x)) * SHARPNESS), 0.0)
    probs = weights / tl.maximum(tl.sum(weights), 1.0)

    goes_on = (match > 0) & (depth < NODES - 1)
    found = tl.load(found_ptr + request * (NODES - 1) + depth, goes_on, -1)
    grown = (match + depth) / EVEN_MATCH
    grown *= tl.sqrt(grown)
    trust = tl.where(goes_on, grown / (grown + 1), 0.0)
    probs *= 1 - trust
    twin, last = exists & (tokens == found), child == CHILDREN - 1
    joint = tl.where(goes_on, trust + tl.sum(tl.where(twin, probs, 0.0)), -1.0)
    probs = tl.where(last, joint, tl.where(exists & ~twin, probs, -1.0))
    differs_from_draft = tl.max(tl.where(twin, weights, 0.0)) < 1
    tokens = tl.where(last, found, tokens).to(tl.int32)
    return tokens, probs, differs_from_draft, trust


@triton.jit
def _grow_tree(
    request: tl.tensor,
    slot: tl.tensor,
    candidates: Candidates,
    found_ptr: tl.tensor,
    matches_ptr: tl.tensor,
    requests: Requests,
    trees: Trees,
    out_ptr: tl.tensor,
    stats: PlanStats,
    penalties: Penalties,  # or None
    guides: GuideTensors,  # or None
    VOCAB: tl.constexpr,
    LENGTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
    BY_PARENT: tl.constexpr,
    BEAMS: tl.constexpr,
) -> None:
    node, child = tl.arange(0, LANES), tl.arange(0, CHILDREN)
    is_draft = (node > 0) & (node < NODES)
    temperature, seed = (
        tl.load(requests.temperature + slot),
        tl.load(requests.seeds + slot),
    )
    position = tl.load(requests.lengths + slot).to(tl.int64) - 1
    match = tl.load(matches_ptr + request).to(tl.int32)
    edge = node[:, None] * CHILDREN + child[None, :]
    frontier = tl.full([LANES, CHILDREN], -1.0, tl.float32)
    edge_tokens = tl.zeros([LANES, CHILDREN], tl.int32)
    parents, depths = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    ancestors = tl.full([LANES], 1, tl.int64)
    depth, prob, following = (
        tl.full([], 0, tl.int32),
        tl.full([], 1, tl.float32),
        match,
    )
    likelihoods, place = tl.zeros([LANES], tl.float32), tl.full([], 0, tl.int32)
    differing, lookup_mask = tl.full([], 0, tl.int64), tl.full([], 0, tl.int64)
    node_tokens = tl.full([LANES], -1, tl.int32)
    path_tokens, is_penalized = node_tokens, slot < 0
    if penalties is not None:
        is_penalized = has_penalty(penalties, slot)
    # These are the newest node's state in its guide, which is 0 once lost, and token.
    state, token = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    if guides is not None:
        num_sampled = tl.load(stats.num_sampled + request)
        state, token = enter_guide(guides, slot, position, num_sampled)
    rows = tl.zeros([LANES], tl.int32)
    if BEAMS > 0:
        link_parents, link_tokens = _load_links(candidates, request, LENGTH, BEAMS)
    for newest in range(NODES - 1):
        tokens, probs, differs_from_draft, trust = _children(
            candidates,
            found_ptr,
            request,
            depth,
            place,
            following,
            temperature,
            seed,
            position,
            penalties,
            slot,
            is_penalized,
            path_tokens,
            VOCAB,
            LENGTH,
            COUNT,
            NODES,
            BY_PARENT,
            BEAMS,
        )
        if guides is not None:  # noqa: SIM102  (decided at compile time)
            if state > 0:
                tokens, probs = guide_children(
                    guides, slot, state, token, tokens, probs, 1 - trust, CHILDREN
                )
        is_newest = node[:, None] == newest
        differing |= differs_from_draft.to(tl.int64) << newest
        probs = tl.where(probs >= 0, probs * prob, -1.0)
        frontier = tl.where(is_newest, probs[None, :], frontier)
        edge_tokens = tl.where(is_newest, tokens[None, :], edge_tokens)

        best, taken, frontier = take_best_edge(frontier, edge, newest)
        parent, is_next = taken // CHILDREN, node == newest + 1
        depth = tl.sum(tl.where(node == parent, depths, 0)) + 1
        prob = tl.maximum(best, 0.0)
        place = taken % CHILDREN
        following = tl.where(place == CHILDREN - 1, match, 0)
        line = tl.sum(tl.where(node == parent, ancestors, 0))
        parents, depths = (
            tl.where(is_next, parent, parents),
            tl.where(is_next, depth, depths),
        )
        ancestors = tl.where(is_next, line | ancestors << node.to(tl.int64), ancestors)
        likelihoods = tl.where(is_next, prob, likelihoods)
        lookup_mask |= tl.where(following > 0, differing >> parent & 1, 0) << (
            newest + 1
        )
        token = tl.sum(tl.where(edge == taken, edge_tokens, 0))
        if guides is not None:
            state, token = unpack_child(token)
        tl.store(out_ptr + request * (NODES - 1) + newest, token)
        if BEAMS > 0:
            above = tl.sum(tl.where(node == parent, rows, 0))
            is_beam = (link_parents == above) & (link_tokens == token)
            place = tl.max(tl.where(is_beam, tl.arange(0, MAX_LINKS) + BEAMS, -1))
            rows = tl.where(is_next, place, rows)
        node_tokens = tl.where(is_next, token, node_tokens)
        on_path = is_next | ((line >> node.to(tl.int64) & 1) != 0)
        path_tokens = tl.where(on_path, node_tokens, -1)
    store_shape(trees, slot, node, parents, depths, ancestors, NODES)
    count_nodes(stats, slot, likelihoods, is_draft)
    tl.store(stats.lookup_masks + slot, lookup_mask)


@triton.jit
def _grow_trees_kernel(
    candidates: Candidates,  # or Beams
    found_ptr: tl.tensor,  # [requests, NODES - 1] the lookup's tokens
    matches_ptr: tl.tensor,  # [requests] the length of its match, 0 for none
    requests: Requests,
    trees: Trees,
    out_ptr: tl.tensor,  # out [requests, NODES - 1]
    stats: PlanStats,
    penalties: Penalties,  # or None
    guides: GuideTensors,  # or None
    VOCAB: tl.constexpr,
    LENGTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
    BY_PARENT: tl.constexpr,
    BEAMS: tl.constexpr,  # 0 for `Candidates`
) -> None:
    request = tl.program_id(0).to(tl.int64)
    slot = tl.load(requests.slots + request).to(tl.int64)
    if slot < 0:
        return
    node = tl.arange(0, LANES)
    is_draft = (node > 0) & (node < NODES)
    if tl.load(stats.num_sampled + request) == 0:
        return
    if tl.load(requests.is_chain + slot):
        rates = tl.exp2(node * tl.log2(tl.full([], CHAIN_RATE, tl.float32)))
        count_nodes(stats, slot, tl.where(node <= LENGTH, rates, 0.0), is_draft)
        above = (tl.full([LANES], 2, tl.int64) << node.to(tl.int64)) - 1
        store_shape(trees, slot, node, tl.maximum(node - 1, 0), node, above, NODES)
        return
    # The loop is compiled twice. Were it shared, the compiler would compute each
    # node's children in the guide's layouts too, for requests that have no guide.
    is_guided = slot < 0
    if guides is not None:
        is_guided = has_guide(guides, slot)
    if is_guided:
        _grow_tree(
            request,
            slot,
            candidates,
            found_ptr,
            matches_ptr,
            requests,
            trees,
            out_ptr,
            stats,
            penalties,
            guides,
            VOCAB,
            LENGTH,
            COUNT,
            NODES,
            LANES,
            BY_PARENT,
            BEAMS,
        )
    else:
        _grow_tree(
            request,
            slot,
            candidates,
            found_ptr,
            matches_ptr,
            requests,
            trees,
            out_ptr,
            stats,
            penalties,
            None,
            VOCAB,
            LENGTH,
            COUNT,
            NODES,
            LANES,
            BY_PARENT,
            BEAMS,
        )


def grow_trees_triton(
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
    nodes, shape = trees.depths.shape[1], candidates.tokens.shape
    num_beams = shape[2] if isinstance(candidates, Beams) else 0
    _grow_trees_kernel[(len(out),)](
        candidates,
        found,
        matches,
        requests,
        trees,
        out,
        stats,
        penalties,
        guides.tensors if guides else None,
        penalties.output_counts.shape[1] if penalties else 0,
        shape[1],
        shape[-1],
        nodes,
        triton.next_power_of_2(nodes),
        candidates.scores.ndim > len(shape),
        num_beams,
        num_warps=1,
    )
