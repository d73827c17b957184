"""Sends a target's small batches through our experts, on vLLM's own weights.

vLLM runs each MoE layer inside a custom op, so compilation never sees the choice.
"""

from collections import Counter
from typing import Any

import torch

from vllm.forward_context import ForwardContext, override_forward_context
from vllm.logger import init_logger
from vllm.model_executor.kernels.burst import moe, native
from vllm.model_executor.kernels.burst.moe import Experts, Format, Projection
from vllm.model_executor.layers.burst.startup_check import Disagreement, StartupCheck
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import (
    HummingIndexedExperts,
)
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

# The key is Humming's activation and scale types, its group, and its packing by 64.
FORMATS = {
    ("bfloat16", "float8e8m0", 32, False): Format.MXFP4,
    ("bfloat16", "float8e4m3", 16, False): Format.NVFP4,
    ("float8e4m3", "float8e8m0", 32, True): Format.MXFP4_FOR_FP8,
}
BACKENDS = HummingIndexedExperts, TritonExperts
# These are fractions of the result's norm. vLLM's own FP8 activations move it by 0.05.
TOLERANCE, TOLERANCE_IN_FP8 = 0.03, 0.15

logger = init_logger(__name__)


def _format_of(config: Any) -> Format | None:
    key = str(config.a_dtype), str(config.bs_dtype), config.weight_scale_group_size
    is_known = (
        str(config.b_dtype) == "float4e2m1"
        and config.is_group_weight_scale
        and config.use_fused_e8m0_scale == config.use_packed_k_layout
        and not (config.has_zero_point or config.use_native_dequant)
    )
    return FORMATS.get((*key, config.use_packed_k_layout)) if is_known else None


def _formats_of(base: Any) -> list[Format | None]:
    """Give the formats of the gate-and-up and the down projection."""
    if type(base) is HummingIndexedExperts:
        return [_format_of(base.humming_configs[name]) for name in ("w13", "w2")]
    quant = base.quant_config
    is_known = (
        quant.use_fp8_w8a8
        and quant.block_shape == [128, 128]
        and quant.w1_scale.dtype == quant.w2_scale.dtype == torch.float32
    )
    return [Format.FP8_BLOCKS if is_known else None] * 2


def why_not(layer: Any) -> str | None:
    config, kernel = layer.moe_config, layer.quant_method.moe_kernel
    if layer.expert_map is not None:
        return "expert parallelism"
    if kernel is None or type(kernel.fused_experts) not in BACKENDS:
        backend = type(kernel.fused_experts if kernel else layer.quant_method)
        return f"the {backend.__name__} backend"
    quant = kernel.fused_experts.quant_config
    formats = _formats_of(kernel.fused_experts)
    rotated = max(getattr(quant, f"w{n}_hadamard_block_size", 1) for n in (1, 2))
    is_local = type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
    shape = config.hidden_dim, config.intermediate_size_per_partition
    in_fp8 = Format.FP8_BLOCKS in formats
    present = {
        "tokens sent between ranks": not is_local,
        "LoRA": config.is_lora_enabled,
        "a dtype other than bfloat16": config.in_dtype != torch.bfloat16,
        "an activation other than SiLU": layer.activation != MoEActivation.SILU,
        "router weights on the input": layer.apply_router_weight_on_input,
        "biases": quant.w1_bias is not None or quant.w2_bias is not None,
        "rotated weights": rotated > 1,
        "this format of weights": None in formats,
        "this shape": not moe.fits(*shape) or (in_fp8 and shape[1] % 128),
        "FP8 experts, in an install without the CUDA kernels": in_fp8
        and not native.library(layer.w2_weight.device),
        "this many experts a token": in_fp8 and layer.top_k > moe.cuda.MAX_TOP_K,
    }
    return next((reason for reason, is_there in present.items() if is_there), None)


def experts_of(layer: Any) -> Experts:
    """Give what vLLM's kernel would read now. A reload builds that kernel anew."""
    base = layer.quant_method.moe_kernel.fused_experts
    quant = base.quant_config
    first, second = _formats_of(base)
    assert first is not None and second is not None
    return Experts(
        Projection(layer.w13_weight, quant.w1_scale, quant.g1_alphas, first),
        Projection(layer.w2_weight, quant.w2_scale, quant.g2_alphas, second),
        layer.moe_config.intermediate_size_per_partition,
        base.activation_config.clamp_limit,
    )


class SmallBatches:
    """Stands in for a quantization method's `apply`.

    Where no tokens are sent between ranks, its caller runs the shared experts.
    """

    def __init__(self, base: Any, max_rows: int = moe.MAX_TOKENS):
        self.base, self.max_rows = base, max_rows

    def __call__(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *args: Any,
        **named: Any,
    ) -> Any:
        if 0 < len(x) <= self.max_rows:
            return moe.run_experts(x, experts_of(layer), topk_ids, topk_weights)
        return self.base(layer, x, topk_weights, topk_ids, *args, **named)


def _variant_of(layer: Any) -> tuple[Any, ...]:
    """Layers that agree in this run the same code, ours and vLLM's."""
    base = layer.quant_method.moe_kernel.fused_experts
    matrices = [each.to_str() for each in getattr(base, "humming_configs", {}).values()]
    method, shape = type(layer.quant_method), layer.w2_weight.shape
    return method, shape, layer.top_k, base.activation_config, *matrices


def _compare(layer: Any, tokens: int) -> None:
    experts, device = experts_of(layer), layer.w2_weight.device
    random = torch.Generator(device).manual_seed(tokens)
    x, scores = (
        torch.randn(tokens, size, generator=random, device=device)
        for size in (layer.moe_config.hidden_dim, len(layer.w2_weight))
    )
    topk_weights, ids = scores.sigmoid().topk(layer.top_k)
    x, ids = x.bfloat16(), ids.int()
    ours = moe.run_experts(x, experts, ids, topk_weights).double()
    with override_forward_context(ForwardContext({}, {}, {})):
        theirs = layer.quant_method.apply(layer, x, topk_weights, ids, None, None)
    theirs = theirs.double()
    in_fp8 = experts.down.format in (Format.MXFP4_FOR_FP8, Format.FP8_BLOCKS)
    error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))
    if not error <= (TOLERANCE_IN_FP8 if in_fp8 else TOLERANCE):
        raise Disagreement(
            f"vllm-burst's experts differ from vLLM's by {error:.2g} of the result's "
            f"norm, for {tokens} token(s) in {layer.layer_name} "
            f"({experts.down.format.name}). Turn small_batch_experts off, and please "
            "report this."
        )


def _compare_all(layer: Any, max_rows: int) -> None:
    for tokens in range(1, max_rows + 1):  # Their tilings differ.
        _compare(layer, tokens)


def shape_of(layer: Any) -> tuple[str, int, int, int]:
    """Give the layer's key in measured.py."""
    experts, hidden = experts_of(layer), layer.moe_config.hidden_dim
    return experts.down.format.name, layer.top_k, hidden, experts.width


@torch.inference_mode()
def attach(model: torch.nn.Module, shapes: dict[tuple, int] | None = None) -> None:
    """Serve every layer that we can run, or only those of the measured `shapes`."""
    layers: list[Any] = [m for m in model.modules() if isinstance(m, RoutedExperts)]
    if not layers and shapes is None:
        logger.warning(
            "small_batch_experts has no effect: no layer has routed experts."
        )
    reasons, served = Counter[str](), Counter[int]()
    check = StartupCheck(shapes is None)
    for layer in layers:
        if reason := why_not(layer):
            reasons[f"does not work with {reason}"] += 1
            continue
        max_rows = moe.MAX_TOKENS if shapes is None else shapes.get(shape_of(layer))
        if not max_rows:
            reasons["must be set to true for a shape not measured to gain"] += 1
        elif check.passes(_variant_of(layer), _compare_all, layer, max_rows):
            layer.quant_method.apply = SmallBatches(layer.quant_method.apply, max_rows)
            served[max_rows] += 1
    for max_rows, count in served.items():
        logger.info(
            "%d MoE layer(s) run on vllm-burst's experts, up to %d tokens.",
            count,
            max_rows,
        )
    for reason, count in reasons.items():
        (logger.warning if shapes is None else logger.info)(
            "%d MoE layer(s) keep vLLM's kernel: small_batch_experts %s.", count, reason
        )
