import pytest
import torch

from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.drafting.recent_context import (
    Bound,
    drop_pages_reference,
    drop_pages_triton,
)


@pytest.mark.parametrize("drop", [drop_pages_triton, drop_pages_reference])
def test_the_first_and_the_latest_tokens_stay(drop):
    bound, lengths = Bound(70, 48), [0, 1, 118, 165, 166, 167, 500, 960]
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    tables = [
        (torch.arange(960 // page, device=DEVICE).repeat(len(lengths), 1), page)
        for page in (16, 24)
    ]
    drop(tables, seq_lens, bound)
    for request, (length, kept) in enumerate(
        zip(lengths, seq_lens.tolist(), strict=True)
    ):
        assert kept == length if length <= bound.longest else 118 <= kept <= 165
        first = min(length, 48)
        expected = [*range(first), *range(length - kept + first, length)]
        for table, page in tables:
            pages = table[request].tolist()
            assert [pages[i // page] * page + i % page for i in range(kept)] == expected
