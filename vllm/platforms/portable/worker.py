"""The portable platform's worker: the GPU's, with its device work taken out."""

import vllm.v1.worker.cpu.shm  # noqa: F401  Stubs streams and events, so it goes first.

# isort: split
from contextlib import AbstractContextManager, nullcontext

import torch

from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.platforms.portable import delta_net, experts, interpreter, linear  # noqa: F401
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

DEFAULT_CACHE_BYTES = 1 << 30


def replace_gpu_only_parts() -> None:
    """Those that have no hook. The others register as their modules are imported."""
    vars(qwen_gdn_linear_attn).update(
        gather_initial_states=delta_net.read_states,
        scatter_states=delta_net.write_states,
    )
    # MiMo asks for this backend by name, when its values are narrower than its keys.
    register_backend(
        AttentionBackendEnum.TRITON_ATTN_DIFFKV,
        "vllm.platforms.portable.attention.PortableAttention",
    )


def refuse_gpu_only_features(config: VllmConfig) -> None:
    """vLLM would fail later, with an error that does not name the feature."""
    prefetch = config.offload_config.prefetch
    features = {
        "LoRA": config.lora_config,
        "Offloading weights by offload_group_size": prefetch.offload_group_size,
    }
    for name, is_on in features.items():
        if is_on:
            raise NotImplementedError(f"{name} needs a GPU.")


class PortableWorker(Worker):
    def init_device(self) -> None:
        refuse_gpu_only_features(self.vllm_config)
        interpreter.install()
        replace_gpu_only_parts()
        # Some of vLLM's helpers are compiled, and tracing them would gain nothing here.
        torch.compiler.set_stance("force_eager")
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
        # vLLM drops to one thread after loading, but here threads do the work.
        torch.set_num_threads(self.threads)
        return CompilationTimes(0.0, 0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
