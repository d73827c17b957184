"""Fails if the base moves something that we use, or override, beyond its public API."""

import inspect

import pytest
import torch
from triton.runtime import interpreter as triton_interpreter

from vllm import _custom_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.plugins.burst import interpreter
from vllm.plugins.burst.sampler import BurstRejectionSampler
from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils, speculator_config
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu_worker import Worker


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    ("owner", "use"),
    [
        (model_runner, "self.rejection_sampler = RejectionSampler("),
        (RejectionSampler, "= self._verify("),
        (Sampler, "may_mask = self.sampling_states.masks_logits("),
        (Scheduler, "= self.make_spec_decoding_stats("),
        (Worker, "self._init_workspace_and_model_runner()"),
        (Worker, "self._maybe_get_memory_pool_context("),
        (speculator_config, "_CONFIG_BY_TARGET_MODEL_TYPE.get("),
        (DSparkSpeculator, "self._sample_sequential(num_reqs, head_hidden)"),
        (DSparkSpeculator, "self._try_enable_sharded_sequential_sampling()"),
        (DraftModelSpeculator, "def _maybe_predict_acceptance("),
        (attention, "self.query_quant(query, self._q_scale)"),
        (flash_attn, "layer._k_scale,\n            layer._v_scale,"),
        (flash_attn, "kv_cache.transpose(1, 2).split(self.head_size, dim=-1)"),
        (triton_attn, "kv_cache.transpose(1, 2).split(self.head_size, dim=-1)"),
        (_custom_ops, "_C.cutlass_scaled_mm(out, a, b, scale_a, scale_b, bias)"),
        (model_runner, 'getattr(draft_model, "refresh_derived_weights", None)'),
        (attention, "self.impl.forward("),
        (model_runner, "**self.model_state.prepare_inputs(input_batch, "),
        (attention, "layer._k_scale_float = "),
        (attention, "layer._v_scale_float = "),
        (qwen_gdn_linear_attn, "= gather_initial_states("),
        (qwen_gdn_linear_attn, "scatter_states(ssm_state"),
        (topk_topp_sampler, "HAS_TRITON"),
        (layer_utils, "return default_unquantized_gemm"),
        (triton_interpreter, "_patch_lang(self.fn)"),
        (triton_interpreter, "class _LangPatchScope"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_base_still_uses(owner, use):
    assert use in inspect.getsource(owner)


def test_rejection_sampler_signatures():
    assert parameters(RejectionSampler._verify) == parameters(
        BurstRejectionSampler._verify
    )
    assert parameters(RejectionSampler._get_logprobs_tensors)[1:] == [
        "sampled",
        "num_sampled",
        "logits",
        "cu_num_logits",
        "cu_num_logits_np",
        "expanded_idx_mapping",
        "logprobs_dims",
    ]


@pytest.mark.parametrize("name", interpreter.BLOCKED_KERNELS)
def test_blocked_kernels(name):
    module, _, kernel = name.rpartition(".")
    [owner] = [m for m in (gumbel, rejection_sampler_utils) if m.__name__ == module]
    assert {"vocab_size", "BLOCK_SIZE"} <= set(getattr(owner, kernel).arg_names)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gemm():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 17), torch.randn(5, 17), torch.randn(5)
    ours = interpreter.onednn_gemm(None, x, weight, bias)
    torch.testing.assert_close(ours, x @ weight.T + bias)
