"""Time quantized experts under CUDA graphs, stock's default kernel and ours, on Hopper.

Each row is one rank's whole op, from the router's choices to the weighted sum.
"""

import argparse
from statistics import mean, median
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn.functional import silu

from benchmarks.kernel_timing import cosine, require_cuda, without_cuda
from benchmarks.report import Report
from benchmarks.verify import Clock
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.burst.moe import MAX_TOKENS
from vllm.model_executor.layers.burst.experts import SmallBatches, attach, shape_of
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config
from vllm.v1.worker.workspace import init_workspace_manager

FP8_BLOCKS = dict(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
QUANTIZATIONS = {
    "deepseek": lambda: DeepseekV4FP8Config(**FP8_BLOCKS),
    "mxfp4": lambda: Fp8Config(**FP8_BLOCKS, store_dtype="mxfp4"),
    "nvfp4": lambda: ModelOptNvFp4Config("W4A16_NVFP4", True),
}
ALL_QUANTIZATIONS = QUANTIZATIONS | {"fp8": lambda: Fp8Config(**FP8_BLOCKS)}
# Calls take the copies in turn. Between two visits to one, at least 95 MB are read.
COPIES, CALLS = 8, 32


class Shape(NamedTuple):
    quantization: str
    experts: int
    top: int
    hidden: int
    width: int
    limit: float | None = None


SHAPES = {
    "DeepSeek-V4-Flash, TP2": Shape("deepseek", 256, 6, 4096, 1024, 10.0),
    "MiMo-V2.5-Pro, TP8": Shape("mxfp4", 384, 8, 6144, 256),
    "Qwen3.6-35B-A3B NVFP4": Shape("nvfp4", 256, 8, 2048, 512),
    "Qwen3.6-35B-A3B FP8": Shape("fp8", 256, 8, 2048, 512),
}


class Checkpoint:
    """One layer's random weights, as a checkpoint stores them."""

    def __init__(self, shape, device):
        self.shape, self.device, self.tensors = shape, device, {}
        hidden, width = shape.hidden, shape.width
        for name, outputs, depth in ("w13", 2 * width, hidden), ("w2", hidden, width):
            size, typical = (shape.experts, outputs), 0.25 * depth**-0.5
            if shape.quantization == "fp8":
                values = torch.randn(*size, depth, device=device).clamp_(-4, 4) * 100
                blocks = shape.experts, outputs // 128, depth // 128
                scales = (0.5 + torch.rand(blocks, device=device)) * typical / 30
                self.tensors[f"{name}_weight"] = values.to(torch.float8_e4m3fn)
                self.tensors[f"{name}_weight_scale_inv"] = scales
                continue
            codes = torch.randint(
                256, (*size, depth // 2), dtype=torch.uint8, device=device
            )
            if shape.quantization == "nvfp4":
                scales = 16 + 432 * torch.rand(*size, depth // 16, device=device)
                scales = scales.to(torch.float8_e4m3fn)
                factors = (1 + torch.rand(shape.experts, device=device)) * typical / 300
                stored = factors[:, None].repeat(1, 2) if name == "w13" else factors
                self.tensors[f"{name}_weight_scale_2"] = stored
            else:
                scales = (0.5 + torch.rand(*size, depth // 32, device=device)) * typical
                scales = (scales.log2().round() + 127).byte()
            self.tensors |= {f"{name}_weight": codes, f"{name}_weight_scale": scales}

    def matrix(self, name, expert):
        """Returns [outputs, depth] in fp32, from the formats' definitions."""
        packed = self.tensors[f"{name}_weight"][expert]
        if self.shape.quantization == "fp8":
            scales = self.tensors[f"{name}_weight_scale_inv"][expert]
            return packed.float() * scales.kron(scales.new_ones(128, 128))
        scales = self.tensors[f"{name}_weight_scale"][expert].float()
        codes = torch.stack([packed & 15, packed >> 4], 2).view(*scales.shape, -1)
        exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
        values = torch.where(exponent > 0, (1 + half) * (exponent - 1).exp2(), half)
        if self.shape.quantization == "nvfp4":
            factors = self.tensors[f"{name}_weight_scale_2"][expert].view(-1, 1)
            scales *= factors.repeat_interleave(len(scales) // len(factors), 0)
        else:
            scales = (scales - 127).exp2()
        return (values.where(codes < 8, -values) * scales[..., None]).flatten(1)

    def oracle(self, x, topk_weights, ids):
        """Returns the layer's output, computed in fp32 throughout."""
        total, limit = torch.zeros_like(x).float(), self.shape.limit or torch.inf
        for token, choice in (
            ((ids >= 0) & (ids < self.shape.experts)).nonzero().tolist()
        ):
            expert = int(ids[token, choice])
            gates, values = (self.matrix("w13", expert) @ x[token].float()).chunk(2)
            gated = silu(gates.clamp(max=limit)) * values.clamp(-limit, limit)
            total[token] += topk_weights[token, choice] * (
                self.matrix("w2", expert) @ gated
            )
        return total

    def load(self, layer):
        for name, tensor in self.tensors.items():
            getattr(layer, name).data.copy_(tensor)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def layer(self, **changes):
        return self.load(self.empty_layer(**changes))

    def empty_layer(self, **changes):
        """Returns vLLM's own layer, with the kernel that it chooses for this card."""
        shape, parallel = self.shape, FusedMoEParallelConfig.make_no_parallel()
        fields = dict(activation=MoEActivation.SILU, in_dtype=torch.bfloat16) | changes
        config = FusedMoEConfig(
            num_experts=shape.experts,
            num_local_experts=shape.experts,
            num_logical_experts=shape.experts,
            experts_per_token=shape.top,
            hidden_dim=shape.hidden,
            intermediate_size=shape.width,
            swiglu_limit=shape.limit,
            device=self.device,
            routing_method=RoutingMethodType.Renormalize,
            moe_parallel_config=parallel,
            **fields,
        )
        places = ExpertMapManager(
            MAX_TOKENS, shape.top, shape.experts, 0, None, parallel, "linear", False
        )
        quantization = ALL_QUANTIZATIONS[shape.quantization]()
        # Parameters ask for their rank, and there is no process group.
        one_rank = patch.multiple(
            "vllm.model_executor.parameter",
            get_tensor_model_parallel_rank=lambda: 0,
            get_tensor_model_parallel_world_size=lambda: 1,
        )
        ranks = "vllm.distributed.get_tensor_model_parallel_world_size"
        with self.device, one_rank, patch(ranks, lambda: 1):
            return RoutedExperts(
                "experts",
                config.in_dtype,
                config,
                quantization,
                places,
                swiglu_limit=shape.limit,
            )

    def batch(self, tokens):
        """The tokens of a batch favour the same experts, as a request's do."""
        shape, device = self.shape, self.device
        scores = torch.randn(1 + tokens, shape.experts, device=device)
        best, ids = (scores[0] + scores[1:]).topk(shape.top)
        x = torch.randn(tokens, shape.hidden, device=device).bfloat16()
        return x, best.softmax(1), ids.int()

    def bytes_read(self, ids):
        each = sum(tensor[0].nbytes for tensor in self.tensors.values())
        return each * len(ids.unique())


def run_stock(layer, *batch):
    return layer.quant_method.apply.base(layer, *batch, None, None)


def capture(run, layers, batches):
    """Returns a graph of one call for each batch, and the results that it writes."""
    jobs = [(layers[i % len(layers)], *batch) for i, batch in enumerate(batches)]
    for job in jobs[: len(layers)]:
        run(*job)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [run(*job) for job in jobs]
    return graph, results


def compare(report, name, counts, clock, bandwidth):
    checkpoint = Checkpoint(SHAPES[name], clock.ballast.device)
    layers = torch.nn.ModuleList(checkpoint.layer() for _ in range(COPIES))
    attach(layers)
    assert all(isinstance(each.quant_method.apply, SmallBatches) for each in layers)
    for tokens in counts:
        batches = [checkpoint.batch(tokens) for _ in range(CALLS)]
        ours = RoutedExperts.forward_modular, layers, batches
        sides = [capture(run_stock, layers, batches), capture(*ours)]
        if checkpoint.shape.quantization in QUANTIZATIONS:
            with without_cuda():
                sides.append(capture(*ours))
        graphs, results = zip(*sides, strict=True)
        rounds = [[clock.time(graph.replay)[0] for graph in graphs] for _ in range(3)]
        stock, cuda, *triton = (median(t) / CALLS for t in zip(*rounds, strict=True))
        exact = checkpoint.oracle(*batches[-1])
        report.add(
            f"{name}, {tokens} token{'s' * (tokens > 1)}",
            stock,
            cuda,
            "us",
            triton=next(iter(triton), None),
            floor=mean(checkpoint.bytes_read(ids) for *_, ids in batches) / bandwidth,
            cosines=[cosine(each[-1], exact) for each in results],
            shape=shape_of(layers[0]),
            rows=tokens,
        )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens",
        type=int,
        nargs="+",
        choices=range(1, MAX_TOKENS + 1),
        default=[1, 2, 4, 6, 8, 16],
    )
    counts = parser.parse_args().tokens
    require_cuda(parser)
    torch.manual_seed(0)
    report, clock, config = Report("moe"), Clock(repeats=9), VllmConfig()
    bandwidth = clock.bytes_per_microsecond()
    init_workspace_manager(clock.ballast.device)
    with set_current_vllm_config(config), set_forward_context(None, config):
        for name in SHAPES:
            compare(report, name, counts, clock, bandwidth)


if __name__ == "__main__":
    main()
