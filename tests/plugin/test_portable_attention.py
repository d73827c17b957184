import pytest
import torch

from tests.support import relative_error
from vllm.platforms.portable.attention import PortableAttentionImpl, Sequence

LENGTH, QUERIES, PAGE, DIM = 11, 3, 4, 8


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("window", "cap", "has_sinks"),
    [(None, None, False), (2, None, False), (None, 0.7, False), (5, None, True)],
)
def test_equals_attention_written_out(causal, window, cap, has_sinks):
    torch.manual_seed(0)
    q, k, v = torch.randn(QUERIES, 4, DIM), *torch.randn(2, LENGTH, 2, DIM)
    sinks = torch.randn(4) if has_sinks else None
    attention = PortableAttentionImpl(
        4, DIM, 0.3, 2, None, window, "auto", cap, sinks=sinks
    )
    cache, pages = torch.full((6, 2, PAGE, 2 * DIM), torch.nan), torch.tensor([5, 1, 3])
    slots = (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:LENGTH]
    attention.do_kv_cache_update(None, k, v, cache, slots)
    attention.do_kv_cache_update(None, -k, -v, cache, torch.full_like(slots, -1))
    sequences = [Sequence(slice(0, QUERIES), LENGTH, pages, causal)]
    ours = attention.forward(None, q, k, v, cache, sequences, torch.empty_like(q))

    for row in range(QUERIES):
        place = LENGTH - QUERIES + row
        keys = range(place + 1 if causal else LENGTH)
        seen = [key for key in keys if abs(key - place) < (window or LENGTH)]
        for head in range(4):
            scores = k[seen, head // 2] @ q[row, head] * 0.3
            weights = ((scores / cap).tanh() * cap if cap else scores).exp()
            total = weights.sum() + (sinks[head].exp() if has_sinks else 0)
            expected = weights @ v[seen, head // 2] / total
            assert relative_error(ours[row, head], expected) < 1e-5
