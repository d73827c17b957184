import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE, relative_error
from tests.support.trees import lineage, random_trees
from vllm.model_executor.kernels.burst import card_of
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.v1.attention.backends.burst import split_kv, tree
from vllm.v1.attention.backends.burst.tree import (
    Launch,
    Paged,
    Softmax,
    tree_attention_reference,
    tree_attention_triton,
)

NODES, PAGE, BF16 = 63, 16, torch.bfloat16
# Rows, tokens and slot: trees, a cut one, a chain, a long prefill, one row, padding.
REQUESTS = [
    (63, 540, 2),
    (9, 9, 0),
    (20, 77, -1),
    (70, 290, -1),
    (1, 633, -1),
    (0, 0, -1),
]


def attention_inputs(dim, dtype, cache_dtype, device=DEVICE, value_dim=None):
    torch.manual_seed(0)
    counts, lengths, slots = zip(*REQUESTS, strict=True)
    cache = torch.randn(241, PAGE, 2, dim + (value_dim or dim))
    cache = cache.to(device, cache_dtype).transpose(1, 2)
    indices = torch.randperm(240).view(6, 40) + 1, torch.tensor([0, *counts]).cumsum(0)
    indices = (x.to(device, torch.int32) for x in (*indices, torch.tensor(lengths)))
    paged = Paged(cache, *indices, *torch.tensor([0.5, 1.5, 3], device=device))
    query = torch.randn(sum(counts), 8, dim).to(device, dtype)[:, :6]
    return query, paged, random_trees(slots, NODES, 0, device)


def scheduled(query, paged, window, dtype, max_rows=NODES, **changes):
    dim, device = query.shape[2], query.device
    tiling = split_kv.choose_tiling(dim, dtype.itemsize, card_of(device))
    tiling = tiling._replace(**changes)
    shape = split_kv.Geometry(2, 3, paged.cache.shape[3] - dim, window, tiling)
    splits = split_kv.SplitKVSchedule.allocate(shape, len(paged.seq_lens), device)
    split_kv.schedule_splits(*paged[2:4], max_rows, shape, splits.table)
    return Launch(shape, splits, max_rows, may_start_early=False)


def softmax_of(has_cap, has_sinks, device=DEVICE):
    """One sink outweighs every key, and one is absent."""
    sinks = torch.tensor([0, 2, 5, -3, 60, -torch.inf], device=device)
    return Softmax(0.2, 1.5 if has_cap else None, sinks if has_sinks else None)


def attend(run, query, paged, trees, softmax, dtype, launch):
    shape = *query.shape[:2], launch.shape.value_dim
    out = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
    run(query, paged, trees, softmax, out, launch)
    return out


@pytest.mark.parametrize(
    ("dims", "dtype", "cache_dtype", "window", "has_cap", "has_sinks"),
    [
        ((64, 64), torch.float32, torch.float32, None, False, False),
        ((24, 24), torch.float32, torch.float32, 5, True, False),
        ((32, 32), torch.float16, FP8, 40, False, False),
        ((48, 32), torch.float32, torch.float32, None, False, True),
        pytest.param((192, 128), BF16, BF16, 128, False, True, marks=pytest.mark.gpu),
        pytest.param((128, 128), BF16, BF16, None, True, False, marks=pytest.mark.gpu),
        pytest.param((256, 256), BF16, FP8, None, False, False, marks=pytest.mark.gpu),
    ],
)
def test_kernel_equals_reference(dims, dtype, cache_dtype, window, has_cap, has_sinks):
    query, paged, trees = attention_inputs(dims[0], dtype, cache_dtype, DEVICE, dims[1])
    query = query.to(FP8) if cache_dtype == FP8 else query
    softmax = softmax_of(has_cap, has_sinks)
    launch = scheduled(query, paged, window, dtype, wide_keys=500)
    ours, expected = (
        attend(run, query, paged, trees, softmax, dtype, launch)
        for run in (tree_attention_triton, tree_attention_reference)
    )
    assert ours.isnan().equal(expected.isnan()) and ours.isnan()[:, 0, 0].sum() == 70
    error = relative_error(ours.nan_to_num(), expected.nan_to_num())
    assert error < {torch.float32: 1e-5, torch.float16: 3e-3, BF16: 2e-2}[dtype]


@pytest.mark.parametrize(("window", "has_all"), [(None, False), (5, False), (9, True)])
def test_a_node_sees_what_it_would_at_the_end_of_its_own_text(window, has_all):
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32, DEVICE, 8)
    launch = scheduled(query, paged, window, query.dtype)
    softmax = softmax_of(has_all, has_all)
    inputs = query, paged, trees, softmax
    out = attend(tree_attention_reference, *inputs, query.dtype, launch)
    count, length, slot = REQUESTS[0]
    text = paged.cache[paged.table[0]].transpose(1, 2).flatten(0, 1)
    for node in range(count):
        line = [length - count + n for n in lineage(trees.parents[slot].tolist(), node)]
        seen = [*range(length - count), *line][-(window or length) :]
        k, v = text[seen].repeat_interleave(3, 1).split(16, 2)
        scores = 0.2 * (k * query[node]).sum(2)
        if has_all:
            scores = torch.cat([1.5 * (scores / 1.5).tanh(), softmax.sinks[None]])
        weights = scores.softmax(0)[: len(v), :, None]
        assert relative_error(out[node], (weights * v).sum(0)) < 1e-5


def last_nodes(paged, trees, first_node, count):
    """Give the first request alone, with only so many nodes as its rows."""
    rows, length, _ = REQUESTS[0]
    lengths = paged.seq_lens.new_tensor([length - rows + first_node + count])
    paged = paged._replace(
        query_starts=lengths.new_tensor([0, count]), seq_lens=lengths
    )
    return paged, trees._replace(first_node=lengths.new_tensor(first_node))


@pytest.mark.parametrize("run", [tree_attention_triton, tree_attention_reference])
@pytest.mark.parametrize(("window", "first_node"), [(None, 1), (None, 59), (5, 30)])
def test_rows_whose_ancestors_are_already_cached(run, window, first_node):
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32)
    softmax, rows = softmax_of(False, False), slice(first_node, first_node + 4)
    rest = softmax, query.dtype, scheduled(query, paged, window, query.dtype)
    whole = attend(tree_attention_reference, query, paged, trees, *rest)
    paged, trees = last_nodes(paged, trees, first_node, 4)
    launch = scheduled(query, paged, window, query.dtype)
    out = attend(run, query[rows], paged, trees, softmax, query.dtype, launch)
    assert relative_error(out, whole[rows]) < 1e-5


@pytest.mark.parametrize(("window", "most_spans"), [(None, 19), (300, 11)])
def test_long_rows_wide_tiles_and_split_contexts(window, most_spans):
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32)
    tiling = dict(programs=512, min_span=32, keys=32, wide_queries=128, wide_keys=300)
    launch = scheduled(query, paged, window, query.dtype, 70, **tiling)
    _, queries, spans, *_ = launch.splits.table.tolist()
    assert queries[:4] == [128, 64, 64, 64] and max(spans) == most_spans
    launch.splits.parts.fill_(torch.nan)
    runs = tree_attention_reference, tree_attention_triton
    expected, ours = (
        attend(run, query, paged, trees, softmax_of(False, True), query.dtype, launch)
        for run in runs
    )
    assert relative_error(ours, expected) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_late_keys_that_outweigh_the_first_beyond_fp32s_range():
    """The first tile's highest score is then no use as the softmax's reference."""
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32)
    paged.cache[paged.table[:, 5:].long(), :, :, :16] *= 200
    launch = scheduled(query, paged, None, query.dtype, 70)
    expected, ours = (
        attend(run, query, paged, trees, softmax_of(False, True), query.dtype, launch)
        for run in (tree_attention_reference, tree_attention_triton)
    )
    assert relative_error(ours, expected) < 1e-4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_long_context_whose_old_keys_vanish_beside_the_latest():
    """Their scores are the reference, and one head puts them far below the rest."""
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32)
    num_pages = 2 * tree.MIN_ANCHORED_SPAN.value // PAGE + 16
    table = torch.arange(num_pages, dtype=torch.int32, device=DEVICE)[None]
    lengths = table.new_tensor([num_pages * PAGE])
    paged = paged._replace(
        table=table, query_starts=table.new_tensor([0, 9]), seq_lens=lengths
    )
    paged.cache[: num_pages - 3, :, :, 0] = -1000
    query = query[:9]
    query[:, :, 0] = query.new_tensor([1, 1, 0, 1, -1, 0.01])
    launch = scheduled(query, paged, None, query.dtype, programs=4)
    assert launch.splits.table[split_kv.SPANS.value, 0] == 2
    expected, ours = (
        attend(run, query, paged, trees, softmax_of(False, True), query.dtype, launch)
        for run in (tree_attention_reference, tree_attention_triton)
    )
    assert relative_error(ours, expected) < 1e-4


@given(
    st.lists(st.tuples(st.integers(0, 80), st.integers(0, 10**6)), min_size=1),
    st.sampled_from([None, 4096]),
)
def test_splits_fit_their_buffers_and_the_grid(requests, window):
    counts, contexts = torch.tensor(requests[:63], dtype=torch.int32, device=DEVICE).T
    starts = torch.cat([counts[:1] * 0, counts.cumsum(0).int()])
    tiling = split_kv.Tiling(64, 128, 32, 4, 3, programs=264)
    shape = split_kv.Geometry(2, 5, 32, window, tiling)
    ours, expected = (
        split_kv.SplitKVSchedule.allocate(shape, 64, DEVICE) for _ in range(2)
    )
    split_kv.schedule_splits_triton(starts, counts + contexts, 63, shape, ours.table)
    split_kv.schedule_splits_reference(
        starts, counts + contexts, 63, shape, expected[0]
    )
    assert ours.table.equal(expected.table)
    programs, _, _, parts, _ = ours.table[:, -1].tolist()
    assert parts <= len(ours.parts)
    assert programs <= 2 * (starts[-1] * 5 // 64 + len(counts)) + tiling.programs
