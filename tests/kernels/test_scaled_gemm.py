import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst import scaled_gemm as module
from vllm.model_executor.kernels.burst.activations import FP8, Scaled
from vllm.model_executor.kernels.burst.scaled_gemm import (
    gated_gemm,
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


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("processors", "tile"), [(1, 256), (999, 64)])
def test_int8_with_many_rows(processors, tile, gated, monkeypatch):
    """The last group of row tiles is short, and so is the last tile of each side."""
    monkeypatch.setattr(module, "card_limits", lambda _: (processors, 99 << 10))
    x, weight, _ = operands(9 * 128 + 5, tile + 16, 80, torch.int8)
    assert module.choose_tiling(x.values, tile + 16, False).outputs == tile
    bias = None if gated else 10 * torch.randn(tile + 16).to(DEVICE, HALF)
    ours = scaled_gemm_triton(x, weight, bias, HALF, True, gated)
    expected = scaled_gemm_reference(x, weight, bias, torch.float32)
    if gated:
        gates, values = expected.chunk(2, 2)
        expected = gates * gates.sigmoid() * values
    assert ours.shape == expected.shape and relative_error(ours, expected) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [1, 32], ids=["small tile", "large tile"])
def test_every_int8_becomes_bf16_exactly(copies):
    x = torch.eye(512, dtype=torch.bfloat16, device=DEVICE)
    index = torch.arange(512, device=DEVICE)
    values = ((index[:256, None] + 7 * index) % 256 - 128).repeat(copies, 1)
    weight = Scaled(values.to(torch.int8), torch.ones(len(values), device=DEVICE))
    assert scaled_gemm(Scaled(x), weight, None, x.dtype)[0].equal(values.T.to(x))


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
def test_int8_allocates_only_its_result(gated):
    x, weight, _ = operands(200, 4096, 4096, torch.int8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gated_gemm(x, weight, HALF, HALF) if gated else scaled_gemm(x, weight, None, HALF)
    assert torch.cuda.max_memory_allocated() - before < weight.values.nbytes // 2


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "depth"), [(2**17 + 256, 64), (64, 2**17 + 256)])
def test_int8_rows_past_two_to_the_31_elements(outputs, depth):
    last, weight, _ = operands(8, outputs, depth, torch.int8)
    x = last.values.new_zeros(2**14, depth)
    x[-8:] = last.values
    ours = scaled_gemm(Scaled(x), weight, None, HALF)[0, -8:]
    expected = scaled_gemm_reference(last, weight, None, HALF)[0]
    assert relative_error(ours, expected) < 4e-3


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
