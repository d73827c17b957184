"""The platform. vLLM imports it before it defines any Triton kernel."""

import os
from typing import TYPE_CHECKING, Any

import psutil
import torch

from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
    from vllm.v1.attention.selector import AttentionSelectorConfig

# The runner's kernels run in Triton's interpreter. vLLM disables Triton when it
# finds no driver, unless the list of devices is explicitly empty.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


class PortablePlatform(Platform):
    # Not CPU: vLLM's CPU branches call compiled ops that this wheel lacks.
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    is_portable = True  # The plugin is active on this platform and on CUDA.
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"  # There may be no C++ compiler.

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation, parallel = (
            vllm_config.compilation_config,
            vllm_config.parallel_config,
        )
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        parallel.disable_custom_all_reduce = True
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm.platforms.portable.worker.PortableWorker"

    @classmethod
    def import_kernels(cls) -> None:
        import vllm.platforms.portable.ops  # noqa: F401

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        if not attn_selector_config.use_mla:
            return "vllm.platforms.portable.attention.PortableAttention"
        if attn_selector_config.use_sparse or attn_selector_config.has_sliding_window:
            raise NotImplementedError("Sparse or windowed MLA needs a GPU.")
        return "vllm.platforms.portable.latent.PortableMLA"

    @classmethod
    def get_mla_prefill_backend_cls(
        cls, mla_selector_config: Any
    ) -> type["MLAPrefillBackend"]:
        """vLLM's layer must have one, though `PortableMLAImpl` runs prefills itself."""
        from vllm.v1.attention.backends.mla.prefill import cpu_sdpa

        return cpu_sdpa.CPUSDPAMLAPrefillBackend

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Layers may share an index, as a draft's and its target's can."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded the CPU's generator."""
