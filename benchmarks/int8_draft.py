"""Times a draft's int8 projections against PyTorch's bf16 linear, on a GPU.

The rows are those of a large batch or a prefill, where the product is compute bound.
"""

import argparse
from functools import partial
from itertools import product

import torch
from torch.nn.functional import linear
from triton.testing import do_bench

from benchmarks.kernel_timing import cosine
from benchmarks.report import Report
from vllm.model_executor.kernels.burst.activations import Scaled
from vllm.model_executor.kernels.burst.scaled_gemm import scaled_gemm

# The outputs and depth of Qwen3-8B's projections.
SHAPES = {
    "qkv_proj": (6144, 4096),
    "o_proj": (4096, 4096),
    "gate_up_proj": (24_576, 4096),
    "down_proj": (4096, 12_288),
}
ROWS = 256, 1024, 8192


def microseconds(call):
    """Returns the median device time of a call, from a cold L2 cache."""
    return 1e3 * do_bench(call, warmup=10, rep=40, return_mode="median")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs a GPU.")
    torch.manual_seed(0)
    report = Report("int8_draft")
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    for (name, (outputs, depth)), rows in product(SHAPES.items(), ROWS):
        x, weight = random(rows, depth), random(outputs, depth) * depth**-0.5
        stock = partial(linear, x, weight)
        quantized = Scaled.of(weight, torch.int8)
        ours = partial(scaled_gemm, Scaled(x), quantized, None, x.dtype)
        report.add(
            f"Qwen3-8B {name}, {rows} rows",
            microseconds(stock),
            microseconds(ours),
            "us",
            cosine=cosine(ours(), stock()),
            shape=(outputs, depth),
            rows=rows,
        )


if __name__ == "__main__":
    main()
