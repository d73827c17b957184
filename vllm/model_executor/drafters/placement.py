"""Where a checkpoint's tensors go in a drafter, quantized or not."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.model_executor.drafters.checkpoint import ALIASES
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.utils import WeightsMapper, get_draft_quant_config

# A checkpoint's projection: the fused one that holds it, and where.
FUSED: dict[str, tuple[str, str | int]] = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
PARTS = {
    fused: [part for part, (owner, _) in FUSED.items() if owner == fused]
    for fused, _ in FUSED.values()
}


def draft_quantization(config: VllmConfig) -> QuantizationConfig | None:
    """The draft's own, never the target's, with rules by the checkpoint's names."""
    quantization = copy.deepcopy(get_draft_quant_config(config))
    if quantization is not None:
        quantization.packed_modules_mapping = dict(PARTS)
        aliases = {old.rstrip("."): new.rstrip(".") for old, new in ALIASES.items()}
        quantization.apply_vllm_mapper(
            WeightsMapper(orig_to_new_prefix={"model.": "", **aliases})
        )
    return quantization


def place(drafter: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Copy this rank's share of a tensor into its parameter."""
    parts, shard = name.split("."), []
    if parts[0] == "layers" and parts[-2] in FUSED:
        parts[-2], where = FUSED[parts[-2]]
        shard.append(where)
    if not hasattr(drafter, parts[0]):
        parts.insert(0, "model")
    try:
        parameter = drafter.get_parameter(".".join(parts))
    except AttributeError as error:
        raise ValueError(
            f"The draft's config has no place for tensor {name!r}."
        ) from error
    load = getattr(parameter, "weight_loader", default_weight_loader)
    try:
        load(parameter, tensor, *shard)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"The draft's tensor {name!r}, of shape {list(tensor.shape)}, "
            f"does not load: {error}"
        ) from error


def missing_scales(drafter: nn.Module, stored: set[str]) -> Iterator[str]:
    """What its quantized projections need beside `stored`, by checkpoint name.

    Some schemes declare an input scale or a shape that they then do without.
    """
    usual = {name.rpartition(".")[2] for name in stored}
    for path, module in drafter.named_modules():
        if not isinstance(module, LinearBase | ParallelLMHead):
            continue
        stem, dot, last = path.removeprefix("model.").rpartition(".")
        for leaf, _ in module.named_parameters(recurse=False):
            scales_weights = "scale" in leaf and not leaf.startswith("input")
            if leaf != "weight" and (scales_weights or leaf in usual):
                names = (f"{stem}{dot}{p}.{leaf}" for p in PARTS.get(last, [last]))
                yield from (name for name in names if name not in stored)
