"""The portable platform's worker: the GPU's, with its device work taken out."""

import vllm.v1.worker.cpu.shm  # noqa: F401  Stubs streams and events, so it goes first.

# isort: split
from contextlib import AbstractContextManager, nullcontext

import torch

from vllm.plugins.burst import interpreter
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

DEFAULT_CACHE_BYTES = 1 << 30


class PortableWorker(Worker):
    def init_device(self) -> None:
        interpreter.install()
        self.threads = torch.get_num_threads()
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            backend="gloo",
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # The base drops to one thread after loading, but here threads do the work.
        torch.set_num_threads(self.threads)
        return CompilationTimes(0.0, 0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
