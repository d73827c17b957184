import pytest
import torch

from tests.kernels.test_tree_attention import last_nodes
from tests.support import DEVICE, relative_error
from tests.support.trees import lineage, random_trees
from vllm.model_executor.kernels.burst import card_of
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.v1.attention.backends.burst import split_kv
from vllm.v1.attention.backends.burst.latent import (
    Latents,
    Queries,
    latent_attention_reference,
    latent_attention_triton,
    latent_geometry,
)

NODES, PAGE, SCALE = 63, 16, 0.1
# Rows, tokens and slot. The first tree lies across the end of a span. The others are a
# tree with no context, a chain, a prefill longer than a tree, a row and padding.
REQUESTS = [
    (63, 540, 2),
    (9, 9, 0),
    (20, 77, -1),
    (70, 290, -1),
    (1, 633, -1),
    (0, 0, -1),
]
HALF, BF16 = torch.float16, torch.bfloat16


def latent_inputs(heads, sizes, query_dtype, cache_dtype, device=DEVICE):
    """Other layers' pages lie between these, and the last three rows are padding."""
    torch.manual_seed(0)
    counts, lengths, slots = zip(*REQUESTS, strict=True)
    q_scale, cache_scale = (torch.tensor(x, device=device) for x in (0.5, 1.5))
    q = torch.randn(sum(counts) + 3, heads, sum(sizes)).to(device, query_dtype)
    latent, rope = q.split(sizes, 2)
    if query_dtype != FP8:  # vLLM joins the two parts only to quantize them.
        latent = latent.contiguous()
    cache = torch.randn(241, 2, PAGE, sum(sizes)).to(device, cache_dtype)[:, 1]
    indices = torch.randperm(240).view(6, 40) + 1, torch.tensor([0, *counts]).cumsum(0)
    indices = (x.to(device, torch.int32) for x in (*indices, torch.tensor(lengths)))
    trees = random_trees(slots, NODES, 0, device)
    return Queries(latent, rope, q_scale), Latents(cache, *indices, cache_scale), trees


def scheduled(queries, latents, programs):
    shape = latent_geometry(*queries.latent.shape[1:], card_of(DEVICE))
    shape = shape._replace(tiling=shape.tiling._replace(programs=programs))
    splits = split_kv.SplitKVSchedule.allocate(shape, len(REQUESTS), DEVICE)
    starts, lengths = latents.query_starts, latents.seq_lens
    split_kv.schedule_splits(starts, lengths, 128, shape, splits.table)
    return shape, splits


def attend(run, queries, latents, trees, dtype, schedule):
    out = torch.full(queries.latent.shape, torch.nan, dtype=dtype, device=DEVICE)
    run(queries, latents, trees, SCALE, out, *schedule)
    assert out[-3:].isnan().all()
    return out[:-3]


@pytest.mark.parametrize(
    ("heads", "sizes", "dtypes", "programs"),
    [
        (3, (32, 16), [torch.float32] * 3, 1),
        (3, (32, 16), [torch.float32] * 3, 64),
        (2, (16, 16), (HALF, FP8, HALF), 64),
        (2, (16, 32), (FP8, FP8, HALF), 1),
        *(
            pytest.param(heads, (512, 64), dtypes, programs, marks=pytest.mark.gpu)
            for heads, dtypes, programs in [
                (16, (BF16, BF16, BF16), 1),
                (128, (BF16, BF16, BF16), 2048),
                (8, (FP8, FP8, BF16), 132),
            ]
        ),
    ],
)
def test_kernel_equals_reference(heads, sizes, dtypes, programs):
    *stored, dtype = dtypes
    inputs = latent_inputs(heads, sizes, *stored)
    schedule = scheduled(*inputs[:2], programs)
    is_split = schedule[1].table[split_kv.SPANS.value].max() > 1
    assert is_split == (programs > 1)
    expected = attend(latent_attention_reference, *inputs, torch.float32, schedule)
    ours = attend(latent_attention_triton, *inputs, dtype, schedule)
    assert relative_error(ours, expected) < {HALF: 2e-3, BF16: 1e-2}.get(dtype, 1e-5)


def test_a_node_sees_what_it_would_at_the_end_of_its_own_text():
    queries, latents, trees = inputs = latent_inputs(3, (32, 16), *[torch.float32] * 2)
    out = attend(latent_attention_reference, *inputs, torch.float32, (None, None))
    count, length, slot = REQUESTS[0]
    text = latents.cache[latents.table[0]].flatten(0, 1)
    for node in range(count):
        line = [length - count + n for n in lineage(trees.parents[slot].tolist(), node)]
        latent, rope = text[[*range(length - count), *line]].split([32, 16], 1)
        scores = queries.latent[node] @ latent.T + queries.rope[node] @ rope.T
        assert relative_error(out[node], (SCALE * scores).softmax(1) @ latent) < 1e-5


@pytest.mark.parametrize("run", [latent_attention_triton, latent_attention_reference])
@pytest.mark.parametrize("first_node", [1, 56])
def test_rows_whose_ancestors_are_already_cached(run, first_node):
    queries, latents, trees = inputs = latent_inputs(3, (32, 16), *[torch.float32] * 2)
    whole = attend(latent_attention_reference, *inputs, torch.float32, (None, None))
    rows = slice(first_node, first_node + 4 + 3)
    queries = Queries(queries.latent[rows], queries.rope[rows], queries.scale)
    latents, trees = last_nodes(latents, trees, first_node, 4)
    schedule = scheduled(queries, latents, 64)
    out = attend(run, queries, latents, trees, torch.float32, schedule)
    assert relative_error(out, whole[rows][:4]) < 1e-5
