"""Rewrites a checkpoint's projections in the public quantized formats.

Each scheme takes a weight, and gives its stored tensors and the values they stand for.
"""

import shutil

import torch

from tests.support import tiny

FP8, FP8_MAX = torch.float8_e4m3fn, 448
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# So that a projection read with its neighbour's scale is far off.
SIZES = {"q_proj": 4, "k_proj": 0.25, "v_proj": 1.5, "up_proj": 0.4}


def fp8_tensor(weight):
    scale = weight.abs().max() / FP8_MAX
    values = (weight / scale).to(FP8)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def fp8_block(weight):
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    values = (blocks / scales).to(FP8)
    stored = {"weight": values.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0]}
    return stored, (values.float() * scales).view_as(weight)


def fp4(groups, scales):
    """Two codes a byte, the first in its low half."""
    codes = ((groups / scales).abs()[..., None] - FP4_VALUES).abs().argmin(-1)
    nibbles = (codes + 8 * (groups < 0)).flatten(1).byte()
    values = FP4_VALUES[codes].copysign(groups) * scales
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, values.flatten(1)


def mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, True) / 6).log2().ceil()
    packed, values = fp4(groups, exponents.exp2())
    scales = (exponents[..., 0] + 127).byte()
    return {"weight_packed": packed, "weight_scale": scales}, values


def nvfp4(weight):
    groups, overall = weight.unflatten(1, (-1, 16)), torch.tensor(2 / 6 / FP8_MAX)
    scales = (groups.abs().amax(2, True) / 6 / overall).clamp(max=FP8_MAX).to(FP8)
    packed, values = fp4(groups, scales.float() * overall)
    stored = {"weight": packed, "weight_scale": scales[..., 0]}
    return stored | {"weight_scale_2": overall, "input_scale": overall * 16}, values


DYNAMIC_FP8 = dict(quant_method="fp8", activation_scheme="dynamic")
MX_WEIGHTS = dict(num_bits=4, type="float", strategy="group", group_size=32)
CONFIGS = {
    fp8_tensor: lambda kept: dict(DYNAMIC_FP8, ignored_layers=kept),
    fp8_block: lambda kept: dict(
        DYNAMIC_FP8, weight_block_size=[128, 128], ignored_layers=kept
    ),
    mxfp4: lambda kept: dict(
        quant_method="compressed-tensors",
        format="mxfp4-pack-quantized",
        config_groups={"group_0": dict(targets=["Linear"], weights=MX_WEIGHTS)},
        ignore=kept,
    ),
    nvfp4: lambda kept: dict(
        quant_method="modelopt", quant_algo="NVFP4", group_size=16, ignore=kept
    ),
}


def quantize(folder, scheme, kept=()):
    """Returns the quantized copy. `folder` is left with the values it stands for."""
    copy = shutil.copytree(folder, f"{folder}-quantized")

    def convert(tensors, stored):
        result = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if module in kept or not module.endswith(("_proj", "fc")):
                result[name] = tensor
                continue
            parts, values = scheme(tensor * SIZES.get(module.rpartition(".")[2], 1))
            parts = parts if stored else {"weight": values}
            result |= {f"{module}.{leaf}": x.contiguous() for leaf, x in parts.items()}
        return result

    tiny.rewrite(copy, lambda tensors: convert(tensors, True))
    tiny.rewrite(folder, lambda tensors: convert(tensors, False))
    tiny.edit(copy, {"quantization_config": CONFIGS[scheme](["lm_head", *kept])})
    return copy
