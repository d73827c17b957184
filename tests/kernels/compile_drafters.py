"""Launches the kernels that collect candidates for drafters other than blocks."""

import torch

from tests.kernels import test_runners_up
from vllm.v1.worker.gpu.spec_decode.burst.planning import runners_up

CPU = torch.device("cpu")


def compile_drafter_kernels():
    source = test_runners_up.make_source(torch.zeros(3, 9, dtype=torch.int64), CPU)
    for dtype in torch.float32, torch.bfloat16:
        scored = test_runners_up.make_pass(0, dtype, CPU)
        runners_up.extend_chain_triton(scored, source.noise, source.candidates)
