"""Runs vLLM's FlashInfer backend as on a given card, with PyTorch for its kernels.

Like FlashInfer's own, the planned prefill knows only the lengths that the host gave it.
There is no planned decode, and a builder that would wait for the GPU raises.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest.mock import Mock

import torch

from vllm.entrypoints.burst.explain.cards import CARDS
from vllm.model_executor.layers.attention import attention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.platforms.portable.latent import PortableMLAImpl
from vllm.utils import flashinfer as utils
from vllm.v1.attention import selector
from vllm.v1.attention.backends import flashinfer as backend
from vllm.v1.attention.backends.mla import flashinfer_mla as mla

FP8 = torch.float8_e4m3fn
CALLS = Counter()  # By kernel.


def attend(query, cache, layout, requests, scales, window_left, sinks, out):
    """`requests` are the rows, the pages and the length of each."""
    for rows, pages, length in requests:
        if rows.start == rows.stop or not length:
            continue
        k, v = (x[pages[: -(-length // x.shape[layout.index("N") + 1])]] for x in cache)
        k, v = (x.transpose(1, 2) if layout == "HND" else x for x in (k, v))
        k, v = (x.float().flatten(0, 1)[:length] for x in (k, v))
        k, v = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), k) * scales[0]
        keys = torch.arange(length)
        behind = keys[rows.start - rows.stop :, None] - keys
        hidden = (behind < 0) | (behind > (length if window_left < 0 else window_left))
        scores.masked_fill_(hidden, -torch.inf)
        total = scores.logsumexp(2, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None, None])
        v = v.nan_to_num()  # A page outside the window may be another layer's.
        out[rows] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), v) * scales[1]


def spans(starts):
    return [slice(*pair) for pair in pairwise(starts.tolist())]


class PlannedPrefill:
    def __init__(self, workspace, layout, backend):
        self.layout = layout

    def plan(self, qo_indptr, paged_kv_indptr, paged_kv_indices, seq_lens, **named):
        pages = [paged_kv_indices[span].clone() for span in spans(paged_kv_indptr)]
        self.requests = [*zip(spans(qo_indptr), pages, seq_lens.tolist(), strict=True)]
        self._causal, self._logits_soft_cap = True, 0.0
        self._window_left, self._sm_scale = named["window_left"], named["sm_scale"]

    def run(self, query, cache, q_scale, k_scale, v_scale, out, kv_cache_sf):
        CALLS["planned prefill"] += 1
        assert self.requests[-1][0].stop == len(query)
        scales = self._sm_scale * q_scale * k_scale, v_scale
        window = self._window_left
        attend(query, cache, self.layout, self.requests, scales, window, None, out)


def from_device(name, query, kv_cache, block_tables, seq_lens, out, **named):
    CALLS[name] += 1
    starts = named.get("cum_seq_lens_q")
    if starts is None:
        assert named["q_len_per_req"] == 1
        starts = torch.arange(len(seq_lens) + 1)
    requests = zip(spans(starts), block_tables, seq_lens.tolist(), strict=True)
    scales = named["bmm1_scale"], named["bmm2_scale"]
    layout, mask = named.get("kv_layout", "HND"), (named["window_left"], named["sinks"])
    attend(query, kv_cache, layout, requests, scales, *mask, out)


def write_cache(key, value, k_cache, v_cache, slots, dtype, *scales):
    real, page = slots >= 0, k_cache.shape[1]
    for x, cache, scale in zip((key, value), (k_cache, v_cache), scales, strict=True):
        if dtype.startswith("fp8"):
            x = (x / scale).clamp(-448, 448).to(FP8).view(cache.dtype)
        cache[slots[real] // page, slots[real] % page] = x[: len(slots)][real]


def set_scales(layer, register_buffer=False, real=attention.set_default_quant_scales):
    """An FP8 cache gets scales that differ, as from a checkpoint."""
    real(layer, register_buffer)
    if layer.kv_cache_dtype.startswith("fp8"):
        for name, scale in {"q": 0.05, "k": 0.03, "v": 0.2}.items():
            getattr(layer, f"_{name}_scale").fill_(scale)
            setattr(layer, f"_{name}_scale_float", scale)


def forget_choices():
    selector._cached_get_attn_backend.cache_clear()
    utils.supports_trtllm_attention.cache_clear()


@contextmanager
def watched(patch):
    """vLLM would ask NVIDIA's server whether it has TRT-LLM's kernels."""
    patch.setattr(utils, "has_nvidia_artifactory", lambda: True)
    patch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    patch.setattr(attention, "set_default_quant_scales", set_scales)
    patch.setattr(backend, "gpu_sync_allowed", Mock(side_effect=AssertionError("wait")))
    forget_choices()
    try:
        yield
    finally:
        forget_choices()


def latent_decode(query, kv_cache, block_tables, seq_lens, kv_lora_rank, **named):
    """Its query is [requests, 1, heads, latent and rotary part]."""
    CALLS["TRT-LLM MLA"] += 1
    assert query.shape[1] == 1
    out = query.new_zeros(len(query), query.shape[2], kv_lora_rank)
    rows = spans(torch.arange(len(query) + 1))
    requests = zip(rows, block_tables, seq_lens.tolist(), strict=True)
    cache = kv_cache, kv_cache[..., :kv_lora_rank]
    scales = named["bmm1_scale"], named["bmm2_scale"]
    attend(query[:, 0], cache, "HND", requests, scales, -1, None, out)
    return out


def pretend_latent(patch):
    """A prefill is not FLASHINFER_MLA's own, so the portable platform's serves."""
    for name in "forward_mha", "do_kv_cache_update":
        patch.setattr(mla.FlashInferMLAImpl, name, getattr(PortableMLAImpl, name))
    patch.setattr(mla, "trtllm_batch_decode_with_kv_cache_mla", latent_decode)
    patch.setattr(mla, "get_device_sm_count", lambda device: 8)
    for name in "_get_workspace_buffer", "_get_multi_ctas_kv_counter_buffer":
        patch.setattr(mla, name, lambda *_: None)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def pretend(patch, card, only_blocks=False):
    """Only the modules that ask about attention see the card."""

    def choose(_, chosen, attn_selector_config, **named):
        layer = attn_selector_config
        if layer.use_mla:
            return f"{mla.__name__}.FlashInferMLABackend"
        if only_blocks and not layer.use_non_causal:
            return "vllm.platforms.portable.attention.PortableAttention"
        return f"{backend.__name__}.FlashInferBackend"

    capability = classmethod(lambda *_, **__: DeviceCapability(*CARDS[card].capability))
    portable = type(current_platform)
    platform = type("Card", (portable,), {"get_device_capability": capability})()
    for module in backend, utils:
        patch.setattr(module, "current_platform", platform)
    patch.setattr(portable, "get_attn_backend_cls", choose)
    patch.setenv("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", "16")
    patch.setattr(torch.ops._C_cache_ops, "reshape_and_cache_flash", write_cache, False)
    for name, stand_in in {
        "BatchPrefillWithPagedKVCacheWrapper": PlannedPrefill,
        "BatchDecodeWithPagedKVCacheWrapper": None,
        "trtllm_batch_context_with_kv_cache": partial(from_device, "TRT-LLM prefill"),
        "trtllm_batch_decode_with_kv_cache": partial(from_device, "TRT-LLM decode"),
        "flashinfer_xqa_batch_decode_with_kv_cache": partial(from_device, "XQA"),
        "trtllm_workspace_buffer": torch.zeros(16),
        "get_device_sm_count": lambda device: 8,
        "_get_multi_ctas_kv_counter_buffer": lambda *_: None,
    }.items():
        patch.setattr(backend, name, stand_in)
    pretend_latent(patch)
    CALLS.clear()
