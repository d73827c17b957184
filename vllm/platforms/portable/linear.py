"""Quantized linear layers in PyTorch. They widen their weights at every call."""

from typing import Any

import torch

from vllm.model_executor.kernels.linear import (
    EmulationNvFp4LinearKernel,
    Fp8LinearKernel,
    MxFp4LinearKernel,
    register_linear_kernel,
)
from vllm.model_executor.kernels.linear.fp8.block_base import (
    Fp8BlockLinearKernel,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    break_fp4_bytes,
)
from vllm.platforms.interface import PlatformEnum

MX_GROUP, MX_EXPONENT_BIAS = 32, 127


def widen(
    values: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]
) -> torch.Tensor:
    """One scale covers a block of values. The last blocks may be partial."""
    rows, columns = (
        torch.arange(size) // step
        for size, step in zip(values.shape, block, strict=True)
    )
    return values.float() * scales.float()[rows[:, None], columns]


class _Anywhere:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None


class PortableFp8(_Anywhere, Fp8LinearKernel):
    def apply_scaled_mm(
        self,
        *,
        A: torch.Tensor,
        B: torch.Tensor,
        out_dtype: torch.dtype,
        As: torch.Tensor,
        Bs: torch.Tensor,
        bias: torch.Tensor | None,
        output_shape: list[int],
    ) -> torch.Tensor:
        out = (A.float() @ B.float()) * As.reshape(-1, 1) * Bs.flatten()
        return (out if bias is None else out + bias).to(out_dtype).view(output_shape)


class PortableBlockFp8(_Anywhere, Fp8BlockLinearKernel):
    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        rows, columns = self.weight_group_shape
        return widen(A, As, (1, columns)) @ widen(B, Bs, (rows, columns)).T


class PortableMxFp4(_Anywhere, MxFp4LinearKernel):
    """Activations keep their precision, as on a card with no FP4 arithmetic."""

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return True

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """The checkpoint's layout serves."""

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        scales = (layer.weight_scale.float() - MX_EXPONENT_BIAS).exp2()
        weight = widen(break_fp4_bytes(layer.weight, x.dtype), scales, (1, MX_GROUP))
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


for kind, kernel in (
    ("fp8", PortableFp8),
    ("fp8_block", PortableBlockFp8),
    ("mxfp4", PortableMxFp4),
    ("nvfp4", EmulationNvFp4LinearKernel),
):
    register_linear_kernel(kernel, PlatformEnum.OOT, kind)
