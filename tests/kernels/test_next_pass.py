import pytest
import torch

from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.drafting import next_pass


def pass_inputs(device=DEVICE):
    """A request, one at the length limit, padding, and a row outside the batch."""

    def tensor(values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=device)

    out = next_pass.NextPass(
        tensor([[-7] * 3] * 4),
        tensor([-7] * 4, torch.int32),
        tensor([10, 99, 0, 5]),
        tensor([-7] * 4),
        tensor([14, 100, 0, 6], torch.int32),
        torch.full((4, 1100), torch.nan, device=device),
        tensor(100, torch.int32),
        tensor([0, 32, 0, 0], torch.int32),
    )
    tokens, hidden = tensor([[5, 0], [6, 0], [7, 0]]), torch.randn(3, 1200).to(device)
    return next_pass.Drawn(
        tokens[:, 0], out.positions[:3], hidden[:, :1100], tensor(1)
    ), out


@pytest.mark.parametrize("run", [next_pass.advance_triton, next_pass.advance_reference])
def test_the_next_pass(run):
    drawn, out = pass_inputs()
    run(drawn, out)
    assert out.drafts.T.tolist() == [[-7] * 4, [5, 6, 7, -7], [-7] * 4]
    assert [part.tolist() for part in out[1:5]] == [
        [5, 6, 7, -7],
        [11, 99, 1, 5],
        [12, 100, 2, -7],
        [12, 68, 0, 6],
    ]
    assert out.hidden[:3].equal(drawn.hidden) and out.hidden[3].isnan().all()
