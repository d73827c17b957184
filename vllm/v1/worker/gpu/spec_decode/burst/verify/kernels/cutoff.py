"""`find_cutoff` finds where min-p, top-k and top-p cut a row, without sorting it.

The groups' maxima give a floor that every kept logit reaches. The few logits that
reach it are copied to a shortlist, and ranked there, or bisected if it is long. If
they are too many, as in a flat row, the bisection runs over the row itself.
"""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import FP32_MAX
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.work import (
    NO_ID,
    Sizes,
    Summary,
    is_kept,
    load_logits,
)

# A loop takes this many values at once from a shortlist, or a row. Both are guesses.
SHORT_TILE = tl.constexpr(512)
LONG_TILE = tl.constexpr(4096)
# A shortlist up to this long (a guess) is ranked by comparing every pair of values.
MAX_RANKED = tl.constexpr(128)


@triton.jit
def _bisect(
    values: tl.tensor,
    size: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    goal: tl.tensor,
    close: tl.tensor,  # a weight between `goal` and this ends the search early
    inv_temp: tl.tensor,  # 1 / temperature, or None to count
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the largest v >= `low` such that the values >= v weigh `goal` or more."""
    high = top
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        weight = tl.zeros([TILE], tl.float32)
        above, below = weight + high, weight + low
        for start in range(0, size, TILE):
            at = start + tl.arange(0, TILE)
            x = load_logits(values + at, at < size)
            if inv_temp is None:
                weight += tl.where(x >= pivot, 1.0, 0.0)
            else:
                weight += tl.where(x >= pivot, tl.exp((x - top) * inv_temp), 0.0)
            above = tl.where(x >= pivot, tl.minimum(above, x), above)
            below = tl.where(x >= pivot, below, tl.maximum(below, x))
        # Each bound jumps to a value of the row, so the search ends exactly.
        total = tl.sum(weight)
        if total >= goal:
            low = tl.min(above)
            high = tl.where(total <= close, low, high)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _count_above(
    values: tl.tensor,
    size: tl.tensor,
    edge: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the count and weight of values above `edge`, and the count of ties."""
    count = tl.zeros([TILE], tl.float32)
    mass, ties = count, count
    for start in range(0, size, TILE):
        at = start + tl.arange(0, TILE)
        x = load_logits(values + at, at < size)
        count += tl.where(x > edge, 1.0, 0.0)
        mass += tl.where(x > edge, tl.exp((x - top) * inv_temp), 0.0)
        ties += tl.where(x == edge, 1.0, 0.0)
    return tl.sum(count), tl.sum(mass), tl.sum(ties)


@triton.jit
def _nth_tie(
    values: tl.tensor,
    size: tl.tensor,
    edge: tl.tensor,
    n: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    start, found = 0, -1
    while (start < size) & (n > 0):
        at = start + tl.arange(0, TILE)
        tied = (load_logits(values + at, at < size) == edge).to(tl.int32)
        found = tl.max(tl.where((tied > 0) & (tl.cumsum(tied, 0) <= n), at, found))
        n -= tl.sum(tied)
        start += TILE
    return found


@triton.jit
def _solve(
    values: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    top_k: tl.tensor,  # 0 for off
    top_p: tl.tensor,
    whole: tl.tensor,  # the mass that top-p divides, or 0 if it is all above `floor`
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the least value kept, the index of its last kept tie, and the mass."""
    edge = floor
    if top_k > 0:
        edge = _bisect(values, size, floor, top, top_k, top_k, None, TILE)
    count, above, tied = _count_above(values, size, edge, top, inv_temp, TILE)
    ties = tl.where(top_k > 0, tl.minimum(tied, top_k - count), tied)
    tie_mass = tl.exp((edge - top) * inv_temp)
    if top_p < 1:
        goal = top_p * tl.where(whole > 0, whole, above + ties * tie_mass)
        nucleus = _bisect(values, size, edge, top, goal, goal, inv_temp, TILE)
        if nucleus > edge:
            edge, tie_mass = nucleus, tl.exp((nucleus - top) * inv_temp)
            _, above, tied = _count_above(values, size, edge, top, inv_temp, TILE)
            ties = tied
        if above + ties * tie_mass > goal:
            ties = tl.minimum(ties, tl.maximum(tl.ceil((goal - above) / tie_mass), 1.0))
    cut = 0 * size + NO_ID
    if ties < tied:
        cut = _nth_tie(values, size, edge, ties.to(tl.int32), TILE)
    return edge, cut, above + ties * tie_mass


@triton.jit
def _rank(
    values: tl.tensor,
    size: tl.tensor,
    top: tl.tensor,
    inv_temp: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    whole: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns what `_solve` does, in one step, for at most `MAX_RANKED` values."""
    at = tl.arange(0, MAX_RANKED)
    x = load_logits(values + at, at < size)
    weights = tl.exp((x - top) * inv_temp)
    ahead = is_kept(x[None, :], at[None, :], x[:, None], at[:, None] - 1)
    ranks = tl.sum(tl.where(ahead, 1.0, 0.0), 1)
    kept = (at < size) & (ranks < tl.where(top_k > 0, top_k, MAX_RANKED))
    goal = top_p * tl.where(whole > 0, whole, tl.sum(tl.where(kept, weights, 0.0)))
    before = tl.sum(tl.where(ahead, weights[None, :], 0.0), 1)
    kept &= before < tl.where(top_p < 1, goal, float("inf"))
    edge = tl.min(tl.where(kept, x, top))
    cut = tl.max(tl.where(kept & (x == edge), at, 0))
    return edge, cut, tl.sum(tl.where(kept, weights, 0.0))


@triton.jit
def load_maxima(
    summary: Summary, at: tl.tensor, sizes: Sizes
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a row's group maxima and the largest, finite even in an empty row."""
    group = tl.arange(0, sizes.padded_groups)
    maxima = load_logits(
        summary.maxima + at * sizes.groups + group, group < sizes.groups
    )
    return maxima, tl.maximum(tl.max(maxima), -FP32_MAX)


@triton.jit
def load_masses(
    summary: Summary, at: tl.tensor, gaps: tl.tensor, sizes: Sizes
) -> tl.tensor:
    """Returns each group's softmax weight, given its scaled gap to the top."""
    group = tl.arange(0, sizes.padded_groups)
    place = summary.masses + at * sizes.groups + group
    return tl.load(place, group < sizes.groups, 0.0) * tl.exp(gaps)


@triton.jit
def _nucleus_depth(
    gaps: tl.tensor, masses: tl.tensor, goal: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Returns a scaled gap to the top within which the weight surely reaches `goal`."""
    peaks = tl.exp(gaps)
    # Below 32, a whole vocabulary weighs less than fp32 can add to 1.
    enough, step = 32.0, 16.0
    for _ in range(7):
        level = step - enough
        # What a group loses below `level` is at most `level` for each other member.
        surely = tl.maximum(peaks, masses - (GROUP - 1) * tl.exp(level))
        if tl.sum(tl.where(gaps >= level, surely, 0.0)) >= goal * (1 + 1e-5):
            enough -= step
        step *= 0.5
    return enough


@triton.jit
def _fill_shortlist(
    logits: tl.tensor,
    summary: Summary,
    at: tl.tensor,
    maxima: tl.tensor,
    floor: tl.tensor,
    sizes: Sizes,
) -> tl.tensor:
    """Copies the logits from `floor` up, by rising id, until the shortlist is full."""
    group_ids = summary.group_ids + at * sizes.groups
    reaches = (maxima >= floor).to(tl.int32)
    count = tl.sum(reaches)
    tl.store(
        group_ids + tl.cumsum(reaches, 0) - 1,
        tl.arange(0, sizes.padded_groups),
        reaches > 0,
    )
    tl.debug_barrier()

    step: tl.constexpr = LONG_TILE // sizes.group
    start, size = 0, 0
    while (start < count) & (size <= sizes.shortlist):
        entry = start + tl.arange(0, step)
        group = tl.load(group_ids + entry, entry < count, sizes.groups)
        ids = group[:, None] * sizes.group + tl.arange(0, sizes.group)[None, :]
        x = load_logits(logits + ids, ids < sizes.vocab)
        wanted = (x >= floor).to(tl.int32)
        counts = tl.sum(wanted, 1)
        place = (
            (size + tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(wanted, 1) - 1
        )
        fits = (wanted > 0) & (place < sizes.shortlist)
        tl.store(summary.logits + at * sizes.shortlist + place, x, fits)
        tl.store(summary.tokens + at * sizes.shortlist + place, ids, fits)
        size += tl.sum(counts)
        start += step
    tl.debug_barrier()
    return size


@triton.jit
def find_cutoff(
    logits: tl.tensor,  # [vocabulary]
    summary: Summary,
    at: tl.tensor,  # the row's index in `summary`
    temperature: tl.tensor,
    top_k: tl.tensor,  # 0 for off, in which case top-p needs the groups' masses
    top_p: tl.tensor,
    min_p: tl.tensor,
    sizes: Sizes,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns `is_kept`'s edge and cut, the top logit, the kept mass relative to it,
    and the shortlist's size, which exceeds its capacity if it was not used."""
    maxima, top = load_maxima(summary, at, sizes)
    inv_temp, whole = 1 / temperature, 0.0
    top_k = top_k.to(tl.float32)
    floor = tl.maximum(top + temperature * tl.log(min_p), -FP32_MAX)
    if top_k > 0:
        row = summary.maxima + at * sizes.groups
        close = 1.25 * top_k + 16  # The slack is a guess. It affects only speed.
        floor = _bisect(
            row, sizes.groups, floor, top, top_k, close, None, sizes.padded_groups
        )
    elif (top_p < 1) & (min_p == 0):
        gaps = (maxima - top) * inv_temp
        masses = load_masses(summary, at, gaps, sizes)
        whole = tl.sum(masses)
        depth = _nucleus_depth(gaps, masses, top_p * whole, sizes.group)
        floor = tl.maximum(top - depth * temperature, floor)

    size = _fill_shortlist(logits, summary, at, maxima, floor, sizes)
    if size <= sizes.shortlist:
        values = summary.logits + at * sizes.shortlist
        if size <= MAX_RANKED:
            edge, cut, mass = _rank(values, size, top, inv_temp, top_k, top_p, whole)
        else:
            edge, cut, mass = _solve(
                values, size, floor, top, inv_temp, top_k, top_p, whole, SHORT_TILE
            )
        cut = tl.load(summary.tokens + at * sizes.shortlist + cut, cut < size, NO_ID)
    else:
        everything = 0 * size + sizes.vocab
        edge, cut, mass = _solve(
            logits, everything, floor, top, inv_temp, top_k, top_p, whole, LONG_TILE
        )
    return edge, cut, top, mass, size


@triton.jit
def load_kept(
    values: tl.tensor,
    tokens: tl.tensor,  # None if `values` is the row itself
    start: tl.tensor,
    size: tl.tensor,
    edge: tl.tensor,
    cut: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile of logits, with -inf where not kept, and their token ids."""
    ids = start + tl.arange(0, TILE)
    x = load_logits(values + ids, ids < size)
    if tokens is not None:
        ids = tl.load(tokens + ids, ids < size, 0)
    return tl.where(is_kept(x, ids, edge, cut), x, float("-inf")), ids
