"""Quantized targets and drafts compute what their stored values stand for."""

import pytest

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, mean_error
from tests.support.engines import EXACT, ON_GPU, configure, dflash, engine
from tests.support.oracle import Oracle
from tests.support.quantized import fp8_block, fp8_tensor, mxfp4, nvfp4, quantize

SHAPE = dict(hidden_size=128, intermediate_size=256)
KEYS = "layers.1.self_attn.k_proj"
MLP = ["layers.1.mlp.gate_proj", "layers.1.mlp.up_proj"]


@pytest.fixture
def pair(tmp_path):
    target = tiny.save_target(tmp_path / "target", **SHAPE)
    return target, tiny.save_draft(tmp_path / "draft", **SHAPE)


def error_of(oracle, target, spec):
    options = dict(dtype="bfloat16", skip_tokenizer_init=True)
    with engine(target, spec | SYNTHETIC, **options) as llm:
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


def test_small_batches_keep_their_activations_precision(pair):
    target = quantize(pair[0], fp8_block)
    options = EXACT | dict(small_batch_linear=True, linear_crossover=64)
    spec = dflash(pair[1], speculator_options=options)
    assert error_of(Oracle(*pair), target, spec) < 0.03  # 0.06 with the base's kernel.


def test_a_draft_quantized_as_it_loads(pair):
    spec = dflash(pair[1], quantization="fp8")
    assert 0.03 < error_of(Oracle(*pair), pair[0], spec) < 0.2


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
