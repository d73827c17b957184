import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst.block_conv import (
    block_conv,
    block_conv_reference,
    block_conv_triton,
)


def make_inputs(blocks, width, taps, channels, groups, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (
        (blocks * width, channels),
        (taps, channels),
        (blocks * width, 2 * taps * groups),
    )
    x, base, dynamic = (torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)
    return x, base, dynamic.chunk(2, 1)[1], width


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "shape", [(2, 8, 2, 576, 36), (3, 5, 3, 21, 7), (2, 2, 4, 8, 1)]
)
def test_the_kernel_equals_the_reference(shape, dtype):
    inputs = make_inputs(*shape, dtype)
    error = relative_error(block_conv_triton(*inputs), block_conv_reference(*inputs))
    assert error < (1e-6 if dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("convolve", [block_conv_triton, block_conv_reference])
def test_a_padded_block_cannot_spoil_the_next(convolve):
    x, *rest = make_inputs(2, 4, 2, 8, 2)
    expected = convolve(x, *rest)[4:]
    x[:4] = torch.nan
    assert torch.equal(convolve(x, *rest)[4:], expected)


def test_the_op_compiles_whole():
    torch.library.opcheck(block_conv, make_inputs(2, 4, 2, 8, 2))
