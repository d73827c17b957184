import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup import kernels, reference
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import (
    MAX_RECORD,
    LookupResult,
    LookupScore,
    Texts,
)

MOST, VOCAB = 2100, 100
RUN = list(range(20, 31))  # Just long enough to take over, with the best record.
paths = pytest.mark.parametrize(
    "path", [kernels, reference], ids=["kernel", "reference"]
)


def lookup_inputs(texts, drafts, width, device=DEVICE):
    """Slots run against the order of requests."""
    count = len(texts)
    tokens = torch.full((count, MOST), 1, dtype=torch.int32)
    for row, text in zip(tokens, texts[::-1], strict=True):
        row[: len(text)] = torch.tensor(text)
    lengths = torch.tensor([len(text) for text in texts[::-1]], dtype=torch.int32)
    parts = tokens, lengths, torch.arange(count).flip(0), torch.ones_like(lengths)
    return (
        Texts(*(part.to(device) for part in parts)),
        torch.tensor(drafts, device=device),
        LookupScore(*torch.zeros(4, count, dtype=torch.int32, device=device)),
        LookupResult(
            *torch.full((2, count, width), -7, device=device), lengths.to(device) * 0
        ),
    )


def masks_of(texts):
    return torch.zeros_like(texts.lengths, dtype=torch.int64)


@paths
@pytest.mark.parametrize(
    ("text", "drafts", "expected"),
    [
        ([*RUN, 5, 6, 7, 8, 9, *RUN], [50, 51, 52], [5, 6, 7, 8, 9]),
        ([*RUN[4:], 5, 6, 7, 8, 9, *RUN[4:]], [50, 51, 52], [50, 51, 52, 8, 9]),
        ([*RUN[4:], 5, 6, 7, 8, 9, *RUN[4:]], [5, 6, 52], [5, 6, 7, 8, 9]),
        ([*RUN, 60, 9, *RUN[-2:], 70, *RUN], [0] * 3, [60, 9, 29, 30, 70]),
        ([*RUN, 60, *RUN, 70, *RUN], [0] * 3, [70, *RUN[:4]]),
        ([8, 9] * 7, [0] * 3, [8, 9, 8, 9, 8]),
        ([*RUN, 999, -5, *RUN], [7] * 3, [99, 0, *RUN[:3]]),
        ([*[0] * 1020, *RUN, 5, 6, 7, *[0] * 1050, *RUN], [9] * 3, [5, 6, 7, 0, 0]),
        ([6], [50, 51, 52], [50, 51, 52, 6, 6]),
    ],
    ids=[
        "a long match takes over",
        "a short one does not",
        "unless the draft began alike",
        "the longest",
        "then the latest",
        "a loop goes on",
        "placeholder ids",
        "across tiles",
        "no match",
    ],
)
def test_what_is_proposed(path, text, drafts, expected):
    inputs = lookup_inputs([text], [drafts], 5)
    inputs[2].records.fill_(MAX_RECORD.value)
    path.look_up(*inputs, len(text), VOCAB, masks_of(inputs[0]))
    assert inputs[3].chain.tolist() == [expected]


@paths
@pytest.mark.parametrize(("right", "record"), [(5, 1), (50, -1), (77, 0)])
def test_the_next_token_settles_a_dispute(path, right, record):
    texts, *rest = lookup_inputs([[4, 5, 6, 4]], [[50, 51]], 2)
    path.look_up(texts, *rest, 4, VOCAB, masks_of(texts))
    texts.tokens[0, 4], texts.lengths[0] = right, 5
    path.look_up(texts, *rest, 5, VOCAB, masks_of(texts))
    assert rest[1].records.tolist() == [record]


@given(st.integers(0, 10**6), st.integers(1, 8), st.integers(0, 9))
def test_kernels_equal_reference(seed, length, extra):
    random = torch.Generator().manual_seed(seed)

    def draw(limit, *shape):
        return torch.randint(limit, shape, generator=random)

    texts = [draw(3, size + 9).tolist() for size in draw(80, 3).tolist()]
    drafts, sampled = draw(3, 3, length).tolist(), draw(length + 2, 3)
    state = torch.stack([draw(length + 1, 3), draw(3, 3), draw(3, 3), draw(7, 3) - 3])
    results = []
    for path in (kernels, reference):
        inputs = lookup_inputs(texts, drafts, length + extra)
        inputs[0].num_sampled.copy_(sampled)
        for ours, drawn in zip(inputs[2], state, strict=True):
            ours.copy_(drawn)
        masks = torch.zeros(3, dtype=torch.int64, device=DEVICE)
        path.look_up(*inputs, 100, VOCAB, masks)
        results.append([part.tolist() for part in (*inputs[2], *inputs[3], masks)])
    assert results[0] == results[1]
