import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst.activations import FP8, Scaled
from vllm.model_executor.kernels.burst.scaled_gemm import (
    scaled_gemm,
    scaled_gemm_reference,
    scaled_gemm_triton,
)

HALF = torch.float16
formats = pytest.mark.parametrize("dtype", [FP8, torch.int8])


def operands(rows, outputs, depth, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, depth).to(DEVICE), torch.randn(outputs, depth)
    weight = (weight * torch.rand(outputs, 1)).to(DEVICE)
    inputs = Scaled.of(x, FP8 if dtype == FP8 else HALF)
    return inputs, Scaled.of(weight, dtype), x @ weight.T


def some_rows_of_each(weight):
    return Scaled(*(part.unflatten(0, (3, -1))[:, 16:] for part in weight))


@formats
@pytest.mark.parametrize(
    ("rows", "outputs", "depth", "parts"),
    [(1, 80, 576, 1), (17, 64, 1024, 2), (128, 16, 48, 1)],
)
def test_kernel_equals_reference(rows, outputs, depth, parts, dtype):
    x, weight, exact = operands(rows, outputs, depth, dtype)
    bias = 10 * torch.randn(outputs).to(DEVICE, HALF)
    ours = scaled_gemm_triton(x, weight, bias, HALF, True)
    expected = scaled_gemm_reference(x, weight, bias, HALF)[0]
    assert len(ours) == parts
    assert relative_error(ours.sum(0), expected) < 4e-3
    assert relative_error(expected - bias, exact) < 0.05


@formats
@pytest.mark.parametrize("rows", [5, 131])
def test_a_stack_gives_a_part_for_each_weight(rows, dtype):
    x, weight, exact = operands(rows, 3 * 96, 512, dtype)
    ours = scaled_gemm_triton(x, some_rows_of_each(weight), None, HALF, True)
    expected = scaled_gemm_reference(x, some_rows_of_each(weight), None, HALF)
    assert relative_error(ours, expected) < 4e-3
    assert (
        relative_error(ours, exact.view(rows, 3, 96)[..., 16:].transpose(0, 1)) < 0.05
    )


@formats
@pytest.mark.parametrize(("rows", "outputs"), [(3, 80), (70, 208)])
def test_gated(rows, outputs, dtype):
    x, weight, _ = operands(rows, outputs, 96, dtype)
    ours = scaled_gemm_triton(x, weight, None, HALF, False, gated=True)
    gates, values = scaled_gemm_reference(x, weight, None, torch.float32).chunk(2, 2)
    assert relative_error(ours, gates * gates.sigmoid() * values) < 4e-3


@pytest.mark.gpu
def test_many_rows_in_fp32():
    x, weight, exact = operands(200, 96, 64, FP8)
    ours = scaled_gemm(x, weight, exact[0], torch.float32)
    assert ours.dtype == torch.float32 and relative_error(ours, exact + exact[0]) < 0.05


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("stacked", [False, True])
def test_many_rows(stacked, dtype):
    x, weight, _ = operands(601, 3 * 96, 576, dtype)
    bias = None if stacked else 10 * torch.randn(3 * 96).to(DEVICE, HALF)
    arguments = x, some_rows_of_each(weight) if stacked else weight, bias, HALF
    expected = scaled_gemm_reference(*arguments)
    assert relative_error(scaled_gemm(*arguments), expected) < 4e-3
