"""Lets vLLM and Humming choose a kernel and repack weights as on an H200, with no GPU.

Humming's two CUDA kernels for that are compiled for the host, from its own headers.
"""

import ctypes
import shutil
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import humming
import pytest
import torch
from humming import device as humming_device

from tests.support import DEVICE
from tests.support.host_cuda import BUILDS, build_once
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe, triton_moe
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker import workspace

H200 = SimpleNamespace(is_ppu=False, sm_version=90, sm_major=9)
# The threads of a block run in turn. All run twice, in place of the one barrier: the
# second time they find shared memory full, and overwrite what they first wrote.
SOURCE = """
#include <cassert>
#include <cmath>
#include <cstdint>
#define __global__
#define __shared__ static
#define __syncthreads()
#define CUDA_INLINE inline
#define PRAGMA_UNROLL
#define MAX(x, y) (x < y ? y : x)
#define CEIL_DIV(x, y) (1 + (x - 1) / y)
struct uint4 { uint32_t x, y, z, w; };
static uint4 threadIdx, blockIdx, blockDim{32}, gridDim;
constexpr uint32_t static_next_power_of_2(uint32_t n) {
  return n < 2 ? 1 : 2 * static_next_power_of_2((n + 1) / 2);
}
#include <humming/kernel/process.cuh>
#include <humming/kernel/process_mxfp4.cuh>

extern "C" void repack(uint32_t *in, uint32_t *out, uint32_t experts, uint32_t n,
                       uint32_t k, int bits, int by_64, int mode) {
  auto kernel = bits == 16 ? weight_repack_nk<4, 16, 1, 0, 0, 0, 0, 0>
                : by_64    ? weight_repack_nk<4, 8, 1, 0, 0, 0, 0, 1>
                           : weight_repack_nk<4, 8, 1, 0, 0, 0, 0, 0>;
  gridDim = {n / 64, k / 64, experts};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (int turn = 0; turn < 64; turn++) {
          threadIdx.x = turn % 32;
          kernel(in, out, nullptr, n, k, n, k, mode);
        }
}

extern "C" void rescale(uint4 *in, uint4 *out, uint8_t *shifts, uint32_t groups) {
  blockIdx.x = 0;
  for (threadIdx.x = 0; threadIdx.x < groups; threadIdx.x++)
    process_mxfp4_w4a8(in, out, shifts, groups);
}
"""


@cache
def host_kernels():
    """Empty files hide the headers that only a CUDA compiler can read."""
    hidden = BUILDS / "hidden"
    (hidden / "humming/utils").mkdir(parents=True, exist_ok=True)
    for name in ("all", "base"):
        (hidden / f"humming/utils/{name}.cuh").touch()
    headers = Path(humming.__file__).parent / "include"
    flags = "-std=c++17", "-I", hidden, "-I", headers, "-xc++", "-"
    return ctypes.CDLL(build_once(flags, headers.rglob("*.cuh"), SOURCE))


def addresses(*tensors):
    assert all(tensor.is_contiguous() for tensor in tensors)
    return (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)


def repack_weight(inputs, weight_bits, activation_bits, interleave_mode, **named):
    by_64, (experts, n, words) = named["use_packed_k_layout"], inputs.shape
    assert weight_bits == 4 and not named["use_native_dequant"]
    assert named["use_fused_e8m0_scale"] or not by_64
    run = 64 if by_64 else 256 // activation_bits
    out = inputs.new_empty(experts, 8 * words // run, n * run // 8)
    sizes = experts, n, 8 * words, activation_bits, by_64, interleave_mode
    host_kernels().repack(*addresses(inputs, out), *sizes)
    return out


def rescale(inputs, shifts, inplace):
    out = torch.empty_like(inputs)
    host_kernels().rescale(*addresses(inputs, out, shifts), shifts.numel())
    return out


def pretend(patch):
    patch.setattr(humming.ops, "repack_weight", repack_weight)
    patch.setattr(humming.ops, "process_mxfp4_w4a8_weight", rescale)
    card = humming_device.current_device
    patch.setattr(card, "_value", H200)
    patch.setattr(type(card), "__new__", lambda cls, index=None: card)
    patch.setattr(torch.cuda, "device", nullcontext)
    patch.setattr("vllm.utils.humming.get_heuristics_config", lambda **named: [])
    patch.setattr(fused_humming_moe, "create_humming_locks", lambda device: None)
    for experts in fused_humming_moe.HummingExpertsBase, triton_moe.TritonExperts:
        patch.setattr(experts, "_supports_current_device", staticmethod(lambda: True))
    patch.setattr(type(current_platform), "supports_fp8", lambda platform: True)
    capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    patch.setattr(type(current_platform), "get_device_capability", capability)


@pytest.fixture
def hopper(monkeypatch):
    """Tests get the real card if there is one. Humming multiplies only there."""
    config = VllmConfig()
    if DEVICE.type == "cuda":
        if not current_platform.is_device_capability(90):
            pytest.skip("stock chooses Humming on Hopper only")
        monkeypatch.setattr(workspace, "_manager", None)
        workspace.init_workspace_manager(DEVICE)
    elif shutil.which("g++"):
        pretend(monkeypatch)
    else:
        pytest.skip("needs g++")
    torch.manual_seed(0)
    with set_current_vllm_config(config):
        yield
