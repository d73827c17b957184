"""Holds a draft's projections in 8 bits. That changes acceptance, never the output."""

from typing import Any

import torch
from torch import nn

from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.kernels.burst.activations import FP8, Scaled, quantize
from vllm.model_executor.kernels.burst.scaled_gemm import (
    ALIGNMENT,
    gated_gemm,
    scaled_gemm,
)
from vllm.model_executor.layers.linear import (
    LinearBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

ELEMENTS_PER_PASS = 1 << 24


@torch.library.custom_op("burst::linear_8bit", mutates_args=())
def linear_8bit(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """An op, so that compilation does not freeze the choice of kernel by rows."""
    inputs = quantize(x.contiguous(), FP8 if weight.dtype == FP8 else x.dtype)
    return scaled_gemm(inputs, Scaled(weight, scales), bias, x.dtype)[0]


linear_8bit.register_fake(
    lambda x, weight, scales, bias: x.new_empty(x.shape[0], weight.shape[0])
)


def _quantize(weight: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> None:
    rows = max(ELEMENTS_PER_PASS // weight.shape[1], 1)
    pieces = (tensor.split(rows) for tensor in (weight, values, scales))
    for source, *places in zip(*pieces, strict=True):
        for place, part in zip(places, Scaled.of(source, values.dtype), strict=True):
            place.copy_(part)


class Linear8BitMethod(UnquantizedLinearMethod):
    """Takes over a layer that was loaded unquantized. It has a scale for each row."""

    def __init__(self, dtype: torch.dtype):
        super().__init__()
        self.dtype = dtype

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        wide: Any = layer.weight
        if wide.dtype == self.dtype:
            return
        values = torch.empty_like(wide.data, dtype=self.dtype)
        weight = nn.Parameter(values, requires_grad=False)
        scales = nn.Parameter(wide.new_empty(len(wide)).float(), requires_grad=False)
        _quantize(wide.data, weight.data, scales.data)
        wide.data = wide.data.new_empty(0)

        def load(_: nn.Parameter, *args: Any, **named: Any) -> None:
            """An update may cover a few rows. The others come back as they were."""
            wide.data = Scaled(weight.data, scales.data).dequantize()
            try:
                wide.weight_loader(wide, *args, **named)
                _quantize(wide.data, weight.data, scales.data)
            finally:
                wide.data = wide.data.new_empty(0)

        # vLLM's direct reload refuses a new parameter that lacks `_ckpt`, its record of
        # the layout to restore. There is none to restore, since `load` quantizes.
        vars(weight).update(weight_loader=load, _ckpt=None)
        layer.weight, layer.weight_scale = weight, scales

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        flat = linear_8bit(x.flatten(0, -2), layer.weight, layer.weight_scale, bias)
        return flat.unflatten(0, x.shape[:-1])


def quantize_layers(model: nn.Module, names: set[str], dtype: torch.dtype) -> int:
    """Converts the unquantized projections with these names, and counts them."""
    layers = [
        layer
        for path, layer in model.named_modules()
        if isinstance(layer, LinearBase)
        and path.rpartition(".")[2] in names
        and type(layer.quant_method) is UnquantizedLinearMethod
        and not any(side % ALIGNMENT for side in layer.get_parameter("weight").shape)
    ]
    for layer in layers:
        layer.quant_method = Linear8BitMethod(dtype)
        layer.quant_method.process_weights_after_loading(layer)
    return len(layers)


def input_dtype(layer: Any) -> torch.dtype:
    """What `project` wants, so that the kernel before it can write just that."""
    method = layer.quant_method
    if isinstance(method, Linear8BitMethod) and method.dtype == FP8:
        return FP8
    return layer.params_dtype


def project(layer: Any, x: Scaled, may_split: bool = False) -> torch.Tensor:
    """[parts, rows, outputs] of any linear layer: one part unless `may_split`."""
    if not isinstance(layer.quant_method, Linear8BitMethod):
        out = layer(x.values)
        return (out[0] if layer.return_bias else out)[None]
    reduces = isinstance(layer, RowParallelLinear) and layer.tp_size > 1
    out = scaled_gemm(
        x,
        Scaled(layer.weight, layer.weight_scale),
        None if reduces and layer.tp_rank else layer.bias,
        layer.params_dtype,
        may_split and not reduces,
    )
    return tensor_model_parallel_all_reduce(out[0])[None] if reduces else out


def project_gated(layer: Any, x: Scaled, dtype: torch.dtype) -> Scaled:
    """The activation of an MLP, from its merged gate and up projections."""
    if not isinstance(layer.quant_method, Linear8BitMethod):
        return quantize(project(layer, x)[0], dtype, gated=True)
    weight = Scaled(layer.weight, layer.weight_scale)
    return gated_gemm(x, weight, layer.params_dtype, dtype)
