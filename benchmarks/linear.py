"""Times linear layers in FP8 blocks, with stock's kernel and with ours, on a GPU."""

import argparse
import tempfile
from contextlib import contextmanager

import torch
from transformers import Qwen3Config

from benchmarks.kernel_timing import cosine, require_cuda, without_cuda
from benchmarks.report import Report
from benchmarks.verify import Clock
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.kernels.burst.block_gemm import block_gemm_reference
from vllm.model_executor.layers.burst import linear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.utils.torch_utils import set_default_torch_dtype

# Outputs and depth, on one rank: of one for Qwen, four for DeepSeek and eight for MiMo.
SHAPES = {
    "Qwen3.6-35B-A3B, delta net in": (12_288, 2048),
    "Qwen3.6-35B-A3B, attention in": (9216, 2048),
    "Qwen3.6-35B-A3B, attention out": (2048, 4096),
    "Qwen3.6-35B-A3B, shared expert in": (1024, 2048),
    "Qwen3.6-35B-A3B, shared expert out": (2048, 512),
    "DeepSeek-V4-Flash, latents": (1536, 4096),
    "DeepSeek-V4-Flash, queries": (8192, 1024),
    "DeepSeek-V4-Flash, attention out": (4096, 2048),
    "DeepSeek-V4-Flash, shared expert in": (1024, 4096),
    "MiMo-V2.5-Pro, attention in": (3392, 6144),
    "MiMo-V2.5-Pro, dense MLP out": (6144, 2048),
}
FEW_ROWS, MANY_ROWS = (1, 4, 8, 16, 32, 64), (2048, 8192)
# The copies of a layer that take turns, several times any card's L2 cache.
ROTATED_BYTES = 256 << 20
QUANTIZED = dict(quant_method="fp8", activation_scheme="dynamic")
QUANTIZED["weight_block_size"] = [128, 128]


@contextmanager
def one_rank():
    """Sets up the config and process groups that vLLM's layers need."""
    with tempfile.TemporaryDirectory() as folder:
        Qwen3Config(
            architectures=["Qwen3ForCausalLM"], quantization_config=QUANTIZED
        ).save_pretrained(folder)
        model = ModelConfig(folder, dtype="bfloat16", skip_tokenizer_init=True)
        with (
            set_current_vllm_config(VllmConfig(model_config=model)),
            set_default_torch_dtype(torch.bfloat16),
        ):
            init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
            initialize_model_parallel(backend="gloo")
            try:
                yield
            finally:
                cleanup_dist_env_and_memory()


def random_layer(outputs, depth, device, bias=False):
    with torch.device(device):
        config = Fp8Config.from_config(QUANTIZED)
        layer = ReplicatedLinear(depth, outputs, bias, quant_config=config)
        layer.weight.data.copy_(100 * torch.randn(outputs, depth).clamp(-4, 4))
    layer.weight_scale_inv.data.uniform_(1e-4, 4e-4)
    layer.quant_method.process_weights_after_loading(layer)
    layer.return_bias = False
    return layer


def exact_product(layer, x):
    """Returns the product in fp32, from the weights as vLLM has left them."""
    return block_gemm_reference(x.float(), layer.weight, layer.weight_scale_inv)


def measure(clock, layers, rows):
    """Returns microseconds a layer in a graph, and the cosine to the exact product."""
    x = torch.randn(rows, layers[0].input_size, device="cuda")
    ours, exact = layers[0](x).float(), exact_product(layers[0], x)
    layers, graph = layers[: None if rows in FEW_ROWS else 4], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers:
            layer(x)
    return clock.time(graph.replay)[0] / len(layers), cosine(ours, exact)


def compare(report, clock, name, crossover, bandwidth):
    outputs, depth = SHAPES[name]
    copies = range(ROTATED_BYTES // (outputs * depth))
    layers = torch.nn.ModuleList(random_layer(outputs, depth, "cuda") for _ in copies)
    all_rows = *FEW_ROWS, *MANY_ROWS
    stock = [measure(clock, layers, rows) for rows in all_rows]
    linear.attach(layers, crossover)
    for layer in layers:
        kernel = layer.quant_method.fp8_linear
        assert isinstance(kernel.apply_weights, linear.SmallBatchLinear)
    for rows, (baseline, stock_cosine) in zip(all_rows, stock, strict=True):
        time, our_cosine = measure(clock, layers, rows)
        with without_cuda():
            triton = measure(clock, layers, rows)[0] if rows <= crossover else None
        report.add(
            f"{name}, {rows} rows",
            baseline,
            time,
            "us",
            triton=triton,
            floor=(outputs * depth + 2 * rows * (outputs + depth)) / bandwidth,
            cosines=[stock_cosine, our_cosine],
            shape=SHAPES[name],
            rows=rows,
            stock_kernel=type(kernel).__name__,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crossover", type=positive, default=max(FEW_ROWS))
    args = parser.parse_args()
    require_cuda(parser)
    report, clock = Report("linear"), Clock(15)
    bandwidth = clock.bytes_per_microsecond()
    with one_rank(), torch.inference_mode():
        for name in SHAPES:
            compare(report, clock, name, args.crossover, bandwidth)


if __name__ == "__main__":
    main()
