"""Our experts in vLLM's own layers. Without a GPU an oracle plays Humming's kernel."""

import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from benchmarks.kernel_timing import without_cuda
from benchmarks.moe import QUANTIZATIONS, Checkpoint, Shape
from tests.support import DEVICE, relative_error
from tests.support.hopper import hopper  # noqa: F401
from tests.support.host_cuda import cuda_kernels  # noqa: F401
from vllm.config.burst.options import Options
from vllm.forward_context import (
    ForwardContext,
    get_forward_context,
    override_forward_context,
)
from vllm.model_executor.kernels.burst import moe
from vllm.model_executor.layers.burst import experts, measured, use_small_batch_kernels
from vllm.model_executor.layers.burst.experts import SmallBatches, attach
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import reload

pytestmark = pytest.mark.usefixtures("hopper")
quantizations = pytest.mark.parametrize("quantization", QUANTIZATIONS)


def small(quantization):
    return Checkpoint(Shape(quantization, 4, 2, 256, 128, 0.5), DEVICE)


@pytest.fixture
def watch(monkeypatch):
    """Returns the token counts that vLLM's kernel is given from then on."""

    def start(checkpoint):
        counts, real = [], FusedMoEKernel.apply

        def apply(kernel, hidden_states, w1, w2, topk_weights, topk_ids, **named):
            assert get_forward_context().dp_metadata is None  # Humming reads this.
            counts.append(len(hidden_states))
            if DEVICE.type == "cpu":
                return checkpoint.oracle(hidden_states, topk_weights, topk_ids)
            return real(kernel, hidden_states, w1, w2, topk_weights, topk_ids, **named)

        monkeypatch.setattr(FusedMoEKernel, "apply", apply)
        return counts

    return start


def error_of(layer, checkpoint, tokens):
    batch = checkpoint.batch(tokens)
    with override_forward_context(ForwardContext({}, {}, {})):
        return relative_error(layer.forward_modular(*batch), checkpoint.oracle(*batch))


@quantizations
def test_only_small_batches_are_ours(quantization, watch, caplog):
    checkpoint = small(quantization)
    layers, counts = (
        torch.nn.ModuleList(checkpoint.layer() for _ in "ab"),
        watch(checkpoint),
    )
    with caplog.at_level("INFO", experts.logger.name):
        attach(layers)
    assert counts == list(range(1, 17))  # One trial serves both layers.
    assert "2 MoE layer(s) run on vllm-burst's experts" in caplog.text
    assert error_of(layers[0], checkpoint, 1) < 5e-3
    assert error_of(layers[1], checkpoint, 16) < 5e-3
    assert error_of(layers[1], checkpoint, 17) < experts.TOLERANCE_IN_FP8
    assert counts[16:] == [17]


@pytest.mark.parametrize(
    ("option", "is_on_card", "width", "most"),
    [
        (False, True, 128, None),
        (True, False, 64, 16),
        ("auto", True, 128, 4),
        ("auto", True, 64, None),
        ("auto", False, 128, None),
    ],
)
def test_the_option(option, is_on_card, width, most, watch, monkeypatch, caplog):
    monkeypatch.setattr(measured, "_is_on_card", lambda: is_on_card)
    monkeypatch.setattr(measured, "EXPERTS", {("NVFP4", 2, 256, width): (4, 4)})
    counts, layer = watch(checkpoint := small("nvfp4")), checkpoint.layer()
    options = Options(small_batch_experts=option)
    use_small_batch_kernels(layer, Mock(quantization="fp8"), options)
    assert getattr(layer.quant_method.apply, "max_rows", None) == most
    assert "WARNING" not in caplog.text
    counts.clear()
    for tokens in 4, 5:
        error_of(layer, checkpoint, tokens)
    assert counts == [tokens for tokens in (4, 5) if tokens > (most or 0)]


@pytest.mark.usefixtures("cuda_kernels")
def test_fp8_experts_need_the_cuda_kernels(watch, caplog):
    watch(checkpoint := Checkpoint(Shape("fp8", 2, 1, 128, 128), DEVICE))
    with without_cuda():
        assert_kept(layer := checkpoint.layer(), "without the CUDA kernels", caplog)
    attach(layer)
    assert isinstance(layer.quant_method.apply, SmallBatches)
    assert error_of(layer, checkpoint, 3) < 5e-3


@pytest.mark.parametrize("factor", [0.8, torch.nan])
def test_a_disagreement_stops_a_start_that_asked(factor, watch, monkeypatch, caplog):
    watch(checkpoint := small("deepseek"))
    monkeypatch.setattr(
        moe, "run_experts", lambda *args, real=moe.run_experts: real(*args) * factor
    )
    with pytest.raises(RuntimeError, match="Turn small_batch_experts off"):
        attach(layer := checkpoint.layer())
    attach(layer, {experts.shape_of(layer): 16})
    assert not isinstance(layer.quant_method.apply, SmallBatches)
    assert "keep vLLM's kernel. vllm-burst's experts differ" in caplog.text


def test_dummy_weights_pass_the_trial(watch):
    watch(checkpoint := small("mxfp4"))
    for tensor in checkpoint.tensors.values():
        tensor.zero_()
    attach(layer := checkpoint.layer())
    assert isinstance(layer.quant_method.apply, SmallBatches)


@quantizations
def test_reloaded_weights_are_used(quantization, watch):
    old, new = small(quantization), small(quantization)
    counts, layer = watch(old), old.empty_layer()
    with torch.device(DEVICE):  # vLLM reloads the weights onto this one.
        reload.record_metadata_for_reloading(layer)
    attach(old.load(layer))
    addresses = [layer.w13_weight.data_ptr(), layer.w2_weight_scale.data_ptr()]
    reload.initialize_layerwise_reload(layer)
    for name, tensor in new.tensors.items():
        for expert, part in enumerate(tensor):
            pieces = (
                zip(("w1", "w3"), part.chunk(2), strict=True)
                if "w13" in name
                else [("w2", part)]
            )
            for shard, piece in pieces:
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, piece.squeeze(), name, shard, expert)
    reload.finalize_layerwise_reload(layer, None)
    assert error_of(layer, new, 2) < 5e-3 and len(counts) == 16
    assert addresses == [layer.w13_weight.data_ptr(), layer.w2_weight_scale.data_ptr()]


def assert_kept(layer, reason, caplog):
    caplog.clear()
    attach(layer)
    assert not isinstance(layer.quant_method.apply, SmallBatches)
    [line] = caplog.messages
    assert "1 MoE layer(s) keep vLLM's kernel" in line and reason in line


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        ("other than SiLU", dict(activation=MoEActivation.GELU)),
        ("other than bfloat16", dict(in_dtype=torch.float16)),
        ("biases", dict(has_bias=True)),
    ],
)
def test_other_models_keep_the_base(reason, changes, caplog):
    assert_kept(small("mxfp4").layer(**changes), reason, caplog)


def test_other_shapes_and_layouts_keep_the_base(monkeypatch, caplog):
    assert_kept(
        Checkpoint(Shape("nvfp4", 2, 1, 256, 96), DEVICE).layer(), "shape", caplog
    )
    # With one scale for each token, Humming does not pack its weights by 64.
    monkeypatch.setenv("VLLM_HUMMING_INPUT_QUANT_CONFIG", '{"dtype": "float8e4m3"}')
    assert_kept(small("mxfp4").layer(), "format", caplog)


def test_other_settings_keep_the_base(monkeypatch, caplog):
    layer = small("mxfp4").layer()
    kernel, other = layer.quant_method.moe_kernel, Mock(consumes_expert_mask=False)
    for reason, *change in [
        ("between ranks", kernel.impl, "prepare_finalize", Mock()),
        ("the Mock backend", kernel.impl, "fused_experts", other),
        ("the Mxfp4MoEMethod backend", layer.quant_method, "moe_kernel", None),
        ("LoRA", layer.moe_config, "is_lora_enabled", True),
        ("on the input", layer, "apply_router_weight_on_input", True),
        ("rotated", kernel.fused_experts.quant_config, "w2_hadamard_block_size", 32),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert_kept(layer, reason, caplog)
    layer._expert_map = torch.arange(4)
    assert_kept(layer, "expert parallelism", caplog)


def test_a_dense_target_is_told(caplog):
    attach(torch.nn.Linear(1, 1))
    assert "no layer has routed experts" in caplog.text


def test_what_the_hook_assumes_of_the_base():
    """Compilation stops at the layer, and the kernel leaves shared experts alone."""
    forward = MoERunner._select_forward(SimpleNamespace(_shared_experts=None))
    assert forward is torch.ops.vllm.moe_forward
    assert "self.routed_experts.forward_modular(" in inspect.getsource(MoERunner)
    assert not small("mxfp4").layer().quant_method.moe_kernel.can_overlap_shared_experts


@pytest.mark.gpu
@quantizations
def test_padding_is_skipped_as_in_the_base(quantization):
    checkpoint = small(quantization)
    attach(layer := checkpoint.layer())
    x, topk_weights, ids = checkpoint.batch(5)
    ids[1, 0], ids[4], x[4] = -1, -1, torch.nan
    with override_forward_context(ForwardContext({}, {}, {})):
        theirs = layer.quant_method.apply.base(layer, x, topk_weights, ids, None, None)
    ours = layer.forward_modular(x, topk_weights, ids)
    assert relative_error(ours[:4], theirs[:4]) < experts.TOLERANCE_IN_FP8
