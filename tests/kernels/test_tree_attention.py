import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE, relative_error
from tests.support.trees import lineage, random_trees
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.v1.attention.backends.burst import split_kv
from vllm.v1.attention.backends.burst.tree import (
    Launch,
    Paged,
    tree_attention_reference,
    tree_attention_triton,
)

NODES, PAGE = 63, 16
# Rows, tokens and slot: trees, a cut one, a chain, a long prefill, one row, padding.
REQUESTS = [
    (63, 540, 2),
    (9, 9, 0),
    (20, 77, -1),
    (70, 290, -1),
    (1, 633, -1),
    (0, 0, -1),
]


def attention_inputs(dim, dtype, cache_dtype, device=DEVICE):
    torch.manual_seed(0)
    counts, lengths, slots = zip(*REQUESTS, strict=True)
    cache = torch.randn(241, PAGE, 2, 2 * dim).to(device, cache_dtype).transpose(1, 2)
    indices = torch.randperm(240).view(6, 40) + 1, torch.tensor([0, *counts]).cumsum(0)
    indices = (x.to(device, torch.int32) for x in (*indices, torch.tensor(lengths)))
    paged = Paged(cache, *indices, *torch.tensor([0.5, 1.5, 3], device=device))
    query = torch.randn(sum(counts), 8, dim).to(device, dtype)[:, :6]
    return query, paged, random_trees(slots, NODES, 0, device)


def scheduled(query, paged, max_rows, itemsize, **changes):
    shape = split_kv.Geometry.of(6, 2, query.shape[2], itemsize, DEVICE)
    shape = shape._replace(**changes)
    splits = split_kv.SplitKVSchedule.allocate(shape, len(paged.seq_lens), DEVICE)
    split_kv.schedule_splits(*paged[2:4], max_rows, shape, splits.table)
    return Launch(shape, splits, max_rows, may_start_early=False)


def attend(run, query, paged, trees, window, dtype, launch=None):
    out = torch.full(query.shape, torch.nan, dtype=dtype, device=DEVICE)
    launch = launch or scheduled(query, paged, NODES, dtype.itemsize)
    run(query, paged, trees, 0.2, window, out, launch)
    return out


@pytest.mark.parametrize(
    ("dim", "dtype", "cache_dtype", "window"),
    [
        (64, torch.float32, torch.float32, None),
        (24, torch.float32, torch.float32, 5),
        (32, torch.float16, FP8, 40),
    ],
)
def test_kernel_equals_reference(dim, dtype, cache_dtype, window):
    query, *rest = attention_inputs(dim, dtype, cache_dtype)
    query = query.to(FP8) if cache_dtype == FP8 else query
    ours, expected = (
        attend(run, query, *rest, window, dtype)
        for run in (tree_attention_triton, tree_attention_reference)
    )
    assert ours.isnan().equal(expected.isnan()) and ours.isnan()[:, 0, 0].sum() == 70
    error = relative_error(ours.nan_to_num(), expected.nan_to_num())
    assert error < (1e-5 if dtype == torch.float32 else 3e-3)


@pytest.mark.parametrize("window", [None, 5])
def test_a_node_sees_what_it_would_at_the_end_of_its_own_text(window):
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32)
    out = attend(tree_attention_reference, query, paged, trees, window, query.dtype)
    count, length, slot = REQUESTS[0]
    text = paged.cache[paged.table[0]].transpose(1, 2).flatten(0, 1)
    for node in range(count):
        line = [length - count + n for n in lineage(trees.parents[slot].tolist(), node)]
        seen = [*range(length - count), *line][-(window or length) :]
        k, v = text[seen].repeat_interleave(3, 1).chunk(2, 2)
        weights = (0.2 * (k * query[node]).sum(2, True)).softmax(0)
        assert relative_error(out[node], (weights * v).sum(0)) < 1e-5


@pytest.mark.parametrize("window", [None, 300])
def test_long_rows_and_split_contexts(window):
    query, paged, trees = attention_inputs(16, torch.float32, torch.float32)
    launch = scheduled(query, paged, 70, 4, programs=64)
    assert launch.splits.table[split_kv.FIRST_PART.value, -1] > 30
    runs = tree_attention_reference, tree_attention_triton, tree_attention_triton
    expected, ours, again = (
        attend(run, query, paged, trees, window, query.dtype, launch) for run in runs
    )
    assert relative_error(ours, expected) < 1e-5 and ours.equal(again)


@given(st.lists(st.tuples(st.integers(0, 80), st.integers(0, 10**6)), min_size=1))
def test_splits_fit_their_buffers_and_the_grid(requests):
    counts, contexts = torch.tensor(requests, dtype=torch.int32, device=DEVICE).T
    starts = torch.cat([counts[:1] * 0, counts.cumsum(0).int()])
    lengths, shape = counts + contexts, split_kv.Geometry(2, 5, 64, 32, 264)
    tables = [
        split_kv.SplitKVSchedule.allocate(shape, 64, DEVICE).table for _ in range(2)
    ]
    runs = split_kv.schedule_splits_triton, split_kv.schedule_splits_reference
    for run, table in zip(runs, tables, strict=True):
        run(starts[:64], lengths[:63], 63, shape, table)
    assert tables[0].equal(tables[1])
    programs, _, parts = tables[0][:, -1].tolist()
    assert parts <= 2 * shape.programs
    assert programs <= 2 * (starts[-1] * 5 // 64 + len(counts)) + shape.programs
