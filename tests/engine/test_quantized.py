"""Quantized targets and drafts compute what their stored values stand for."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import relative_error, tiny
from tests.support.drafts import SYNTHETIC, mean_error
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DSPARK,
    configure,
    dflash,
    dspark,
    engine,
)
from tests.support.oracle import Oracle
from tests.support.quantized import fp8_block, fp8_tensor, mxfp4, nvfp4, quantize
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.model_executor.drafters.head import ShortlistHead
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT, is_deep_gemm_e8m0_used

SHAPE = dict(hidden_size=128, intermediate_size=256)
KEYS = "layers.1.self_attn.k_proj"
MLP = ["layers.1.mlp.gate_proj", "layers.1.mlp.up_proj"]


@pytest.fixture
def pair(tmp_path):
    target = tiny.save_target(tmp_path / "target", **SHAPE)
    return target, tiny.save_draft(tmp_path / "draft", **SHAPE)


def error_of(oracle, target, spec):
    options = dict(dtype="bfloat16", skip_tokenizer_init=True)
    spec = SYNTHETIC | spec
    with engine(target, spec, **options) as llm:
        return mean_error(llm, oracle)


# What is left is the rounding of activations, which MXFP4 does without on a CPU.
@pytest.mark.parametrize(
    ("scheme", "kept", "bound"),
    [
        (fp8_tensor, [], 0.15),
        (fp8_block, ["fc", *MLP], 0.15),
        (mxfp4, MLP, 0.15 if ON_GPU else 0.04),
        (nvfp4, [], 0.35),
    ],
    ids=["FP8", "FP8 in blocks", "MXFP4", "NVFP4"],
)
def test_as_target_and_draft(pair, scheme, kept, bound):
    target, draft = quantize(pair[0], scheme), quantize(pair[1], scheme, kept)
    assert error_of(Oracle(*pair), target, dflash(draft)) < bound


@pytest.fixture
def original_scales(monkeypatch):
    """DeepGEMM would requantize weights, and a process remembers that it does."""
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    monkeypatch.setattr(DeepGemmQuantScaleFMT, "_oracle_cache", None, raising=False)
    is_deep_gemm_e8m0_used.cache_clear()
    yield
    is_deep_gemm_e8m0_used.cache_clear()


def test_small_batches_keep_their_activations_precision(pair, original_scales):
    target = quantize(pair[0], fp8_block)
    options = EXACT | dict(small_batch_linear=True, linear_crossover=64)
    spec = dflash(pair[1], speculator_options=options)
    assert error_of(Oracle(*pair), target, spec) < 0.03  # 0.06 with vLLM's kernel.


def test_a_draft_quantized_as_it_loads(pair):
    spec = dflash(pair[1], quantization="fp8")
    assert 0.03 < error_of(Oracle(*pair), pair[0], spec) < 0.2


# Under these scales, an input of 1 would become 0.45 in FP8 and 0.27 in NVFP4.
@pytest.mark.parametrize(
    ("scheme", "algorithm", "input_scale"),
    [(fp8_tensor, "FP8", 1e-3), (nvfp4, "NVFP4", 1e-4)],
)
def test_a_markov_table_is_read_whatever_its_input_scale(
    target, tmp_path, scheme, algorithm, input_scale
):
    if ON_GPU and scheme is nvfp4:
        pytest.skip("Hopper has no FP4 activations, and so reads no input scale")
    oracle = SpeculatorsOracle(target, tmp_path, "dspark", markov_rank=128)
    stored, expected = scheme(oracle.draft.markov_head.markov_w2.weight.data)
    stored["input_scale"] = torch.tensor(input_scale)
    stored = {f"markov_head.markov_w2.{k}": x.contiguous() for k, x in stored.items()}
    tiny.rewrite(tmp_path, lambda tensors: tensors | stored)
    config = dict(
        quant_method="modelopt",
        quant_algo=algorithm,
        group_size=16,
        ignore=["fc", "layers*", "lm_head"],
    )
    tiny.edit(tmp_path, {"transformer_layer_config.quantization_config": config})
    spec = dspark(tmp_path, speculator_options=EXACT)
    options = dict(dtype="bfloat16", skip_tokenizer_init=True)
    with engine(target, spec, OUR_DSPARK, **options) as llm:
        [model] = llm.collective_rpc(lambda worker: worker.get_draft_model())
        table = model.compute_bigram(model.model.norm.weight[None]).following
    assert relative_error(table, expected) < 0.01


def test_a_head_that_its_method_transforms_gets_no_shortlist():
    """compressed-tensors can store a head in 16 bits, and rotate its input."""
    full = SimpleNamespace(scale=1.0, soft_cap=None, org_vocab_size=4096)
    head = SimpleNamespace(weight=torch.ones(4096, 8), quant_method=object(), tp_size=1)
    assert ShortlistHead(full, 4096, 1).why_not(head) == "it is quantized already"


def without(draft, lost):
    tiny.rewrite(draft, lambda t: {name: t[name] for name in t if name != lost})
    return draft


@pytest.mark.parametrize(
    ("scheme", "scale"), [(fp8_block, "weight_scale_inv"), (mxfp4, "weight_scale")]
)
def test_a_weight_with_no_scale_is_refused_before_any_worker(pair, scheme, scale):
    draft = without(quantize(pair[1], scheme), f"{KEYS}.{scale}")
    with pytest.raises(ValueError, match=f"lacks the scale of {KEYS}"):
        configure(pair[0], draft, dtype="bfloat16")


def test_one_missing_scale_of_two_is_named_as_it_loads(pair):
    draft = without(quantize(pair[1], nvfp4), f"{KEYS}.weight_scale_2")
    with pytest.raises(ValueError, match=f"lacks {KEYS}.weight_scale_2"):
        error_of(None, pair[0], dflash(draft))
