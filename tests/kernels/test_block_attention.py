"""Our kernel runs a block draft's attention, with a block's rows as heads."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.v1.attention.backends.burst import split_kv, tree
from vllm.v1.worker.gpu.spec_decode.burst.drafting import attention
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import launcher

WIDTH, PAGE, DIM, LENGTHS = 5, 16, 32, (530, 5, 40, 0)


class Impl:
    def __init__(self, sinks):
        self.scale, self.logits_soft_cap, self.sinks = 0.2, None, sinks


def written_out(layer, query, entries, is_causal):
    """Both ways, the whole block has the window of its first row."""
    k, v = entries.repeat_interleave(6 // layer.num_kv_heads, 1).chunk(2, 2)
    scores = torch.einsum("qhd,khd->hqk", query, k) * layer.impl.scale
    keys = torch.arange(len(k), device=DEVICE)
    behind = keys[-WIDTH:, None] - keys
    hidden = behind < 0 if is_causal else torch.zeros_like(behind).bool()
    hidden |= behind[: WIDTH if is_causal else 1] >= (layer.sliding_window or len(k))
    sinks = layer.impl.sinks[:, None, None].expand(-1, WIDTH, 1)
    weights = torch.cat([scores.masked_fill(hidden, -torch.inf), sinks], 2).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


@pytest.mark.parametrize(
    ("is_causal", "window", "kv_heads"), [(False, None, 2), (False, 9, 1), (True, 9, 2)]
)
def test_equals_attention_written_out(is_causal, window, kv_heads, monkeypatch):
    monkeypatch.setattr(launcher, "get_forward_context", object)
    monkeypatch.setattr(launcher, "tree_attention", tree.tree_attention_triton)
    monkeypatch.setattr(launcher, "schedule_splits", split_kv.schedule_splits_triton)
    torch.manual_seed(0)
    with DEVICE:
        layer = SimpleNamespace(
            layer_name="draft",
            impl=Impl(3 * torch.randn(6)),
            kv_cache=torch.randn(4 * 34, kv_heads, PAGE, 2 * DIM),
            dtype=torch.float32,
            num_heads=6,
            num_kv_heads=kv_heads,
            sliding_window=window,
            **dict.fromkeys(["head_size", "head_size_v"], DIM),
            **dict.fromkeys(["_q_scale", "_k_scale", "_v_scale"], torch.ones(())),
        )
        table, starts = (
            torch.randperm(4 * 34).view(4, -1),
            torch.tensor([0, 1, 2, 3, 3]),
        )
        parts = table, WIDTH * starts, torch.tensor(LENGTHS)
        query, out = torch.randn(2, 4 * WIDTH, 6, DIM)
    layers = attention.BlockAttentionLayers([], WIDTH, DEVICE)
    layers.layers = [layer]
    layers.bind({"draft": is_causal}, 4)
    blocks = attention.Blocks(*(part.int() for part in parts))
    layer.impl.forward(layer, query, None, None, layer.kv_cache, blocks, output=out)
    for request, length in enumerate(LENGTHS[:-1]):
        rows = slice(request * WIDTH, (request + 1) * WIDTH)
        entries = layer.kv_cache[table[request]].transpose(1, 2).flatten(0, 1)[:length]
        expected = written_out(layer, query[rows], entries, is_causal)
        assert relative_error(out[rows], expected) < 1e-4
