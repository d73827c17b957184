import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst import activations
from vllm.model_executor.kernels.burst.activations import FP8

# The interpreter rounds to FP8 its own way.
TOLERANCES = {
    torch.float32: 1e-5,
    torch.float16: 1e-3,
    FP8: 0.01 if DEVICE.type == "cuda" else 0.15,
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("parts", "size", "adds"), [(1, 64, False), (2, 577, True)])
def test_add_norm(parts, size, adds, dtype):
    torch.manual_seed(0)
    update, residual = torch.randn(parts + 1, 5, size).to(DEVICE).split([parts, 1])
    arguments = update, residual[0] if adds else None, update[0, 0] + 2, 1e-6, dtype
    ours, total = activations.add_norm_triton(*arguments)
    expected, expected_total = activations.add_norm_reference(*arguments)
    assert ours.values.dtype == dtype
    assert relative_error(ours.dequantize(), expected.dequantize()) < TOLERANCES[dtype]
    assert relative_error(total, expected_total) < 1e-6


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("gated", [False, True])
def test_narrow_keeps_rows_of_any_size(gated, dtype):
    torch.manual_seed(0)
    x = (torch.randn(4, 230) * torch.tensor([0, 0.1, 1, 30])[:, None]).to(DEVICE)
    ours = activations.quantize_triton(x[:, 4:-2], dtype, gated).dequantize()
    expected = activations.quantize_reference(x[:, 4:-2], dtype, gated).dequantize()
    assert not ours[0].any()
    assert max(map(relative_error, ours[1:], expected[1:])) < TOLERANCES[dtype]
