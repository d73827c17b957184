"""Lets vLLM's `OffloadingConnector` run without a GPU, and watches what it can read."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import (
    OffloadingConnector,
)
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


def copy_at_once(sources, places, sizes, **unused):
    for source, place, size in zip(sources, places, sizes, strict=True):
        ctypes.memmove(int(place), int(source), int(size))


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu, **unused):
        streams = SimpleNamespace(Stream=torch.cuda.Stream, stream=nullcontext)
        config = TorchEngineConfig(streams, copy_at_once, enable_timing=False)
        return TorchCopyEngine(config, device_to_cpu=device_to_cpu)


class WatchedOffloading(OffloadingConnector):
    """Fails if the target's cache changes after the first hook that follows its pass.

    vLLM's class copies blocks a step later, but another connector could do so there.
    """

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        layers = self._vllm_config.compilation_config.static_forward_context
        self.watched = [
            cache
            for name, cache in kv_caches.items()
            if not layers[name].is_draft_layer
        ]
        assert self.watched

    def get_transfer_results(self, finished_req_ids):
        self.first_seen = [cache.clone() for cache in self.watched]
        return super().get_transfer_results(finished_req_ids)

    def clear_connector_metadata(self):
        """This is a step's last hook."""
        assert all(map(torch.equal, self.watched, self.first_seen))
        super().clear_connector_metadata()
