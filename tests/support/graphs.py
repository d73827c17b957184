"""Stands in for CUDA graphs, so that capture and replay run without a GPU.

A graph here is the function that vLLM gave to be captured. Like a real one, it keeps
the tensors and sizes of its capture, and sees a later step only through their contents.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from tests.support.probe import Probe
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms.portable.attention import PortableAttentionBuilder
from vllm.platforms.portable.platform import PortablePlatform
from vllm.platforms.portable.worker import PortableWorker
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.warmup import (
    preserve_serving_state,
    run_kv_cache_sizing_warmup,
    warmup_kernels,
)

FULL = CUDAGraphMode.FULL


class Graph:
    def __init__(self, create_forward, descriptor):
        self.built, self.replays, build = [], 0, PortableAttentionBuilder.build

        def remember(builder, *args, **named):
            self.built.append((builder, build(builder, *args, **named)))
            return self.built[-1][1]

        with patch.object(PortableAttentionBuilder, "build", remember):
            self.forward = create_forward(descriptor)

    def replay(self):
        """A GPU's attention reads its lengths at each replay, and so must this one."""
        for builder, metadata in self.built:
            builder.update_draft_decode_metadata(metadata)
        self.replays += 1
        self.forward(FULL)


@torch.inference_mode()
def capture(manager, create_forward, *unused):
    for index, descriptor in enumerate(manager._capture_descs.get(FULL, ())):
        manager.graphs[descriptor] = graph = Graph(create_forward, descriptor)
        if index == 0:  # The largest shows a buffer that is too short.
            graph.forward(FULL)
    manager._graphs_captured = True


class GraphWorker(PortableWorker, Probe):
    """Makes the calls of a GPU worker's start-up, which the portable one skips."""

    def compile_or_warm_up_model(self):
        runner, scheduler = self.model_runner, self.scheduler_config
        if self.vllm_config.kernel_config.enable_jit_warmup:
            warmup_kernels(runner, self.execute_model, self.sample_tokens)
            with preserve_serving_state(runner):
                run_kv_cache_sizing_warmup(
                    runner, self.execute_model, self.sample_tokens
                )
        runner.capture_model()
        runner._dummy_run(min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens))
        return super().compile_or_warm_up_model()


def keep_graphs(config):
    config.compilation_config.mode = CompilationMode.NONE
    config.parallel_config.worker_cls = f"{__name__}.GraphWorker"


@contextmanager
def stand_in_graphs():
    with ExitStack() as stack:
        for change in [
            (PortablePlatform, "check_and_update_config", staticmethod(keep_graphs)),
            (PortablePlatform, "support_static_graph_mode", lambda *_: True),
            (PortablePlatform, "get_global_graph_pool", lambda _: None),
            (PortableAttentionBuilder, "_cudagraph_support", AttentionCGSupport.ALWAYS),
            (CudaGraphManager, "capture", capture),
            (torch.accelerator, "get_memory_info", lambda *_: (0, 0)),
            (torch.accelerator, "synchronize", lambda *_: None),
            (torch.accelerator, "empty_cache", lambda: None),
        ]:
            stack.enter_context(patch.object(*change))
        yield
