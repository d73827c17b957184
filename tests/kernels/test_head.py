import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst.head import Sketch, kernels, reference


def make_head(tokens, size, dtype=torch.float32):
    """With a large mean row and a few loud channels, as trained ones have."""
    torch.manual_seed(0)
    head = torch.randn(tokens, size) + 5 * torch.randn(size)
    head[:, :3] *= 6
    return head.to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("tokens", "size", "rows", "hands", "dtype"),
    [
        (1000, 72, 1, 3, torch.float32),
        (512, 576, 17, 2, torch.bfloat16),
        (300, 1100, 130, 1, torch.float16),
    ],
)
def test_kernels_equal_reference(tokens, size, rows, hands, dtype):
    head = make_head(tokens, size, dtype)
    hidden = torch.randn(rows, size + 8).to(head)[:, :size]
    found, logits = kernels.candidates(hidden, Sketch.of(head), head, hands)
    expected, _ = reference.candidates(hidden, Sketch.of(head), head, hands)
    assert (found == expected).float().mean() > 0.97  # Near ties round differently.
    assert (
        relative_error(logits, (hidden.float() @ head.float().T).gather(1, found))
        < 1e-5
    )


def test_the_best_token_is_found_among_neighbours_that_rival_it():
    head = make_head(8200, 256)
    head[40:72] = head[40] + 0.1 * torch.randn(32, 256).to(head)
    hidden = torch.randn(200, 256).to(head)
    hidden[:100] += head[40] - head.mean(0)
    found, _ = reference.candidates(hidden, Sketch.of(head), head, 8)
    hits = (found == (hidden @ head.T).argmax(1, True)).any(1)
    assert hits.float().mean() >= 0.98


@pytest.mark.parametrize("path", [kernels, reference])
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_any_hidden_state_gives_different_real_tokens(path, value):
    head = make_head(257, 64)
    found, _ = path.candidates(
        torch.full_like(head[:1], value), Sketch.of(head), head, 1
    )
    assert len(set(found[0].tolist()) & set(range(257))) == 4


def test_a_refresh_is_in_place():
    head = make_head(300, 64)
    sketch, other = Sketch.of(head), Sketch.of(head.flip(0))
    assert not sketch.codes.equal(other.codes)
    sketch.refresh(head.flip(0))
    assert sketch.codes.equal(other.codes) and sketch.steps.equal(other.steps)


@pytest.mark.parametrize(("size", "count"), [(32, 1), (72, 16), (12, 11)])
def test_keep_best_with_ties_and_nan(size, count):
    torch.manual_seed(0)
    logits = torch.randn(4, size).round().to(DEVICE)
    logits[0], logits[1, ::2] = torch.nan, torch.nan
    rows = torch.randperm(4 * size).view(4, size).to(DEVICE)
    ours, expected = (
        path.keep_best(rows, logits, count) for path in (kernels, reference)
    )
    assert all(map(torch.equal, ours, expected))
    assert ours[1][2:].equal(logits[2:].topk(count).values)
