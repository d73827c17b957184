"""Gives a target's block-FP8 linear layers our kernel for small batches."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from vllm.logger import init_logger
from vllm.model_executor.kernels.burst.block_gemm import BLOCK, block_gemm, can_read
from vllm.model_executor.kernels.linear.fp8.block_base import (
    Fp8BlockLinearKernel,
    FP8BlockParams,
)
from vllm.model_executor.layers.burst.startup_check import Disagreement, StartupCheck
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.utils.torch_utils import direct_register_custom_op, eager_bypass_custom_op

logger = init_logger(__name__)

# vLLM rounds its input to FP8, which costs about 3%.
MAX_DIFFERENCE = 0.1
# Where a layer's kernel is kept, which depends on the checkpoint's format.
HOLDERS, NAMES = ("quant_method", "scheme"), ("fp8_linear", "kernel")
# An op takes no objects, and a compiled graph outlives the process that traced it.
_VLLM_KERNELS: dict[str, Fp8BlockLinearKernel] = {}


def _by_vllm(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, base: str
) -> torch.Tensor:
    kernel, dtype, x = _VLLM_KERNELS[base], x.dtype, x.contiguous()
    x_scales = scales  # A kernel that quantizes for itself ignores them.
    if kernel.apply_input_quant:
        x, x_scales = kernel.quant_fp8(x, None, None, use_triton=kernel.use_triton)
    return kernel.apply_block_scaled_mm(x, weight, x_scales, scales).to(dtype)


def _route(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    max_rows: int,
    base: str,
) -> torch.Tensor:
    if len(x) <= max_rows:
        return block_gemm(x, weight, scales)
    return _by_vllm(x, weight, scales, base)


# Traced, the branch on the rows would keep the side that compilation happened to see.
direct_register_custom_op(
    "burst_block_linear",
    _route,
    fake_impl=lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]),
)
route = eager_bypass_custom_op("burst_block_linear", _route)


class SmallBatchLinear:
    """Stands in for `apply_weights` of vLLM's kernel, and reads its weights."""

    def __init__(self, base: Fp8BlockLinearKernel, crossover: int):
        self.base, self.crossover = base, crossover
        self.name = f"{type(base).__name__} {base.config.out_dtype}"
        _VLLM_KERNELS[self.name] = base

    def __call__(
        self, layer: Any, x: Any, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if isinstance(x, QuantizedActivation):  # By its producer, in no extra launch.
            return type(self.base).apply_weights(self.base, layer, x, bias)
        scales = FP8BlockParams.from_layer(layer).block_scale
        rows = x.reshape(-1, x.shape[-1])
        out = route(rows, layer.weight, scales, self.crossover, self.name)
        out = out.view(*x.shape[:-1], layer.weight.shape[0])
        return out if bias is None else out + bias

    def check(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        """vLLM is free to reorder the weights of a layer, and would not say."""
        noise = torch.Generator().manual_seed(0)
        x = torch.randn(4, weight.shape[1], generator=noise)
        x = x.to(weight.device, self.base.config.out_dtype)
        theirs = _by_vllm(x, weight, scales, self.name).float()
        difference = (block_gemm(x, weight, scales) - theirs).norm()
        if theirs.isfinite().all() and not difference <= MAX_DIFFERENCE * theirs.norm():
            raise Disagreement(
                f"small_batch_linear disagrees with {type(self.base).__name__} on a "
                f"weight of {tuple(weight.shape)}. Turn it off."
            )


def kernels_of(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield each layer in FP8 blocks, and the kernel that vLLM chose for it."""
    for layer in model.modules():
        for holder, name in product(HOLDERS, NAMES):
            kernel = getattr(getattr(layer, holder, None), name, None)
            if isinstance(kernel, Fp8BlockLinearKernel):
                yield layer, kernel


def attach(
    model: torch.nn.Module, crossover: int, shapes: dict[tuple, int] | None = None
) -> None:
    """Serve every layer that we can read, or only those of the measured `shapes`."""
    found, served, check = list(kernels_of(model)), [], StartupCheck(shapes is None)
    for layer, base in found:
        params = FP8BlockParams.from_layer(layer)
        tensors, shape = (params.weight, params.block_scale), tuple(params.weight.shape)
        max_rows = crossover if shapes is None else min(crossover, shapes.get(shape, 0))
        is_readable = base.weight_group_shape == (BLOCK.value,) * 2
        is_measured = base.config.out_dtype == torch.bfloat16 or shapes is None
        if max_rows and is_readable and is_measured and can_read(*tensors):
            ours = SmallBatchLinear(base, max_rows)
            if check.passes((ours.name, shape), ours.check, *tensors):
                base.apply_weights = ours
                served.append(max_rows)
    if found or shapes is None:
        (logger.info if served or shapes else logger.warning)(
            "small_batch_linear serves up to %d rows in %d of the target's %d linear "
            "layers that vLLM runs in FP8 blocks.",
            max(served, default=crossover),
            len(served),
            len(found),
        )
