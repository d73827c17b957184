"""Launches the experts' kernels in each format, tile and kind of second scale."""

import torch

from vllm.model_executor.kernels.burst.moe import Experts, Format, Projection, kernels


def zeros(outputs, depth, factors, format):
    words = torch.zeros(2, outputs * depth // 8, dtype=torch.int32)
    scales = torch.zeros(2, depth // format.group, outputs, dtype=torch.uint8)
    return Projection(words, scales, factors, format)


def compile_moe_kernels():
    for format, tokens, top, hidden, width, factors, limit in [
        (Format.MXFP4, 1, 8, 6144, 256, None, None),
        (Format.NVFP4, 16, 2, 2048, 512, torch.ones(2), None),
        (Format.MXFP4_FOR_FP8, 6, 6, 4096, 1024, torch.ones(2, 4096).bfloat16(), 10.0),
    ]:
        gate_up = zeros(2 * width, hidden, factors, format)
        experts = Experts(gate_up, zeros(hidden, width, factors, format), width, limit)
        x, topk_weights = (
            torch.zeros(tokens, hidden).bfloat16(),
            torch.zeros(tokens, top),
        )
        ids = topk_weights.long() if limit else topk_weights.int()
        kernels.run_experts(x, experts, ids, topk_weights)
