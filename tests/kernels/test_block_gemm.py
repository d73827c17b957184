import pytest
import torch

from tests.support import DEVICE, relative_error
from tests.support.host_cuda import cuda_kernels  # noqa: F401
from vllm.model_executor.kernels.burst import block_gemm
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.kernels.burst.block_gemm import (
    block_gemm_reference,
    block_gemm_triton,
    can_read,
)


def operands(rows, outputs, depth, packed, device=DEVICE, dtype=torch.bfloat16):
    """With the values that the weight stands for. The rows are slices of wider ones."""
    torch.manual_seed(0)
    x = torch.randn(rows, depth + 64, dtype=dtype, device=device)[:, 32:-32]
    weight, blocks = torch.randn(outputs, depth).to(FP8), depth // 128
    if packed:
        exponents = torch.randint(122, 128, (outputs, -(-blocks // 4), 4))
        # DeepGEMM keeps them by column.
        scales = (exponents << torch.arange(0, 32, 8)).sum(2).int().T.contiguous().T
        factors = 2.0 ** (exponents.flatten(1) - 127)
    else:
        scales = torch.rand(-(-outputs // 128), blocks)
        factors = scales[torch.arange(outputs) // 128]
    values = weight.float() * factors[:, torch.arange(depth) // 128]
    return x, weight.to(device), scales.to(device), values.to(device)


@pytest.mark.parametrize("packed", [False, True], ids=["fp32", "packed"])
@pytest.mark.parametrize(
    ("rows", "outputs", "depth", "processors"),
    [(1, 144, 128, 132), (16, 264, 640, 4), (19, 200, 1152, 1)],
)
def test_kernel_equals_reference(rows, outputs, depth, processors, packed, monkeypatch):
    monkeypatch.setattr(block_gemm, "card_limits", lambda _: (processors, 99 << 10))
    x, weight, scales, values = operands(rows, outputs, depth, packed)
    assert can_read(weight, scales)
    for run in (block_gemm_triton, block_gemm_reference):
        assert relative_error(run(x, weight, scales), x.float() @ values.T) < 3e-3


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("rows", [1, 8, 13])
@pytest.mark.parametrize(
    ("outputs", "depth", "processors"),
    [
        pytest.param(24, 128, 132, id="one warp"),
        pytest.param(16, 9344, 132, id="far ahead"),
        pytest.param(40, 2176, 2, id="the most warps"),
        pytest.param(136, 1152, 4, id="two tiles a processor"),
        pytest.param(120, 1152, 2, id="nearly four"),
        pytest.param(136, 1152, 2, id="four"),
        pytest.param(136, 1152, 1, id="eight"),
    ],
)
def test_cuda_equals_reference(rows, outputs, depth, processors, monkeypatch):
    monkeypatch.setattr(block_gemm, "card_limits", lambda _: (processors, 99 << 10))
    monkeypatch.setattr(block_gemm, "block_gemm_reference", None)
    monkeypatch.setattr(block_gemm, "block_gemm_triton", None)
    x, *weight, values = operands(rows, outputs, depth, False, dtype=torch.bfloat16)
    result = block_gemm.block_gemm(x, *weight)
    assert relative_error(result, x.float() @ values.T) < 3e-3
    misaligned = torch.cat([x[:, :1], x], 1)[:, 1:]
    assert torch.equal(block_gemm.block_gemm(misaligned, *weight), result)


@pytest.mark.usefixtures("cuda_kernels")
def test_cuda_widens_every_fp8_number_exactly():
    codes = torch.arange(256, device=DEVICE).byte()
    weight = codes.new_zeros(256, 128)
    weight[:, 5] = codes.where(codes % 128 < 127, 0)  # Which leaves out the NaNs.
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=DEVICE)
    result = block_gemm.block_gemm_cuda(x, weight.view(FP8), x.new_ones(2, 1).float())
    assert torch.equal(result[0], weight.view(FP8)[:, 5].bfloat16())


def test_rows_stored_by_column():
    x, weight, scales, _ = operands(3, 16, 256, False)
    by_column = block_gemm_triton(x.T.contiguous().T, weight, scales)
    assert torch.equal(by_column, block_gemm_triton(x, weight, scales))


def test_other_layouts_are_refused():
    _, weight, scales, _ = operands(1, 256, 384, False)
    assert not can_read(weight, scales.T)
    assert not can_read(weight, scales.to(torch.float8_e8m0fnu))
    assert not can_read(weight[:, :320].contiguous(), scales)
    assert not can_read(weight.T.contiguous().T, scales)
    assert not can_read(weight[None], scales[None])
