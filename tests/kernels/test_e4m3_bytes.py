"""Before sm_89 our kernels read and write an FP8 cache as bytes."""

import torch

from tests.support import DEVICE
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.kernels.burst.cache_write import _store
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.burst.tree import _load_heads


@triton.jit
def _round_trip(x_ptr, scale_ptr, bytes_ptr, out_ptr):
    lane, row = tl.arange(0, 1024), tl.arange(0, 32)
    _store(bytes_ptr + lane, tl.load(x_ptr + lane), scale_ptr, lane >= 0)
    tl.debug_barrier()
    x = _load_heads(bytes_ptr + row * 32, row >= 0, 32, 32)
    tl.store(out_ptr + row[:, None] * 32 + row[None, :], x)


def test_every_value_and_tie_is_as_in_pytorch():
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    x = torch.cat([exact, ties, ties * 0.999, ties * 1.001, torch.full((7,), 1e4)])
    x = torch.cat([x, -x])
    stored = torch.zeros(1024, dtype=torch.uint8, device=DEVICE)
    out = torch.zeros(1024, device=DEVICE)
    _round_trip[(1,)](x.to(DEVICE), out.new_ones(1), stored, out)
    expected = x.clamp(-448, 448).to(FP8)
    assert stored.cpu().equal(expected.view(torch.uint8))
    assert out.cpu().equal(expected.float())
