"""Fails if vLLM moves something that we use, or override, beyond its public API."""

import inspect

import pytest
import torch
from triton.runtime import Autotuner
from triton.runtime import interpreter as triton_interpreter

from vllm import _custom_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.platforms.interface import Platform
from vllm.platforms.portable import interpreter
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import cudagraph_utils, model_runner, structured_outputs
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import speculator_config
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import (
    AutoRegressiveSpeculator,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.sampler import BurstRejectionSampler
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
    StandaloneARSpeculator,
)
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)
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
        (Scheduler, "self._update_after_schedule(scheduler_output)"),
        (AsyncScheduler, "[-1] * scheduler_output.num_spec_tokens_to_schedule"),
        (model_runner, "= self.gather_batch_req_state("),
        (model_runner, "if not batch_req_state.decode_graph_eligible:"),
        (model_runner, "adaptive_verification.compact_batch("),
        (model_runner, "adaptive_verification.reallocate_drafts(idx_mapping)"),
        (model_runner, "self.structured_outputs_worker = StructuredOutputsWorker("),
        (cudagraph_utils, "descs = self._capture_descs[mode]"),
        (cudagraph_utils, "self._candidates.get((num_tokens, effective_loras), [])"),
        (cudagraph_utils, "(uniform_token_count, effective_loras, num_ubatches), []"),
        (cudagraph_utils, "**model_state.prepare_dummy_inputs("),
        (StructuredOutputManager, "def _get_constraint_bounds("),
        (StructuredOutputManager, "def _masked_reasoning_ends("),
        (structured_outputs, "def _apply_grammar_bitmask_kernel("),
        (PrometheusStatLogger, "_gauge_cls = Gauge\n    _counter_cls = Counter"),
        (Worker, "self._init_workspace_and_model_runner()"),
        (Worker, "self._maybe_get_memory_pool_context("),
        (speculator_config, "_CONFIG_BY_TARGET_MODEL_TYPE.get("),
        (speculator_config, "resolve_obj_by_qualname(_CONFIG_BY_METHOD[method])"),
        (TargetDependentARSpeculator, "need_eager=is_profile"),
        (AutoRegressiveSpeculator, "self._fused_multi_step_decode\n"),
        (AutoRegressiveSpeculator, "self._prepare_decode_inputs("),
        (AutoRegressiveSpeculator, "self._decode("),
        (AutoRegressiveSpeculator, "self._run_fused_multi_step_decode\n"),
        (AutoRegressiveSpeculator, "else self._multi_step_decode\n"),
        (TargetDependentARSpeculator, "self._prefill("),
        (TargetDependentARSpeculator, "self._copy_request_inputs("),
        (TargetDependentARSpeculator, "def _run_model("),
        (StandaloneARSpeculator, "self._sample_prefill_drafts("),
        (StandaloneARSpeculator, "self._run_multi_step_decode("),
        (DraftModelSpeculator, "def _update_draft_decode_metadata("),
        (DraftModelSpeculator, "def _build_uniform_attn_metadata("),
        (DraftModelSpeculator, "min(self.draft_max_seq_len, self.max_model_len)"),
        (DraftModelSpeculator, "def _map_kernel_block_tables("),
        (DraftModelSpeculator, "def _prepare_eplb_forward("),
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
        (triton_mla, "vllm_config = self._vllm_config\n        _reserve_attn_logits"),
        (model_runner, "**self.model_state.prepare_inputs(input_batch, "),
        (attention, "layer._k_scale_float = "),
        (attention, "layer._v_scale_float = "),
        (qwen_gdn_linear_attn, "= gather_initial_states("),
        (qwen_gdn_linear_attn, "scatter_states(ssm_state"),
        (qwen_gdn_linear_attn, "self._forward_core("),
        (qwen_gdn_linear_attn, "self.enable_fused_gdn_spec_decode\n"),
        (MambaMixer2, "def conv_ssm_forward("),
        (Platform, "cls._align_hybrid_block_size("),
        (Autotuner, "self._bench("),
        (topk_topp_sampler, "HAS_TRITON"),
        (layer_utils, "return default_unquantized_gemm"),
        (triton_interpreter, "_patch_lang(self.fn)"),
        (triton_interpreter, "def _get_np_dtype("),
        (triton_interpreter, "class _LangPatchScope"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_vllm_still_uses(owner, use):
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


@pytest.mark.parametrize(
    "name", [*interpreter.BLOCKED_KERNELS, *interpreter.LOOPED_KERNELS]
)
def test_blocked_kernels(name):
    arguments = resolve_obj_by_qualname(name).arg_names
    assert {"vocab_size", "BLOCK_SIZE"} <= set(arguments)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gemm():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 17), torch.randn(5, 17), torch.randn(5)
    ours = interpreter.onednn_gemm(None, x, weight, bias)
    torch.testing.assert_close(ours, x @ weight.T + bias)
