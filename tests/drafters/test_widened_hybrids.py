"""The widened hybrids compute what the small pair does, at a public model's cost."""

import shutil
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import serving, serving_load, widened_hybrid
from benchmarks.plain_steps import plain_step_ms
from benchmarks.serving_sides import Case
from benchmarks.widened_hybrid import QWEN3_6_35B_A3B, QWEN3_8_27B
from tests.support import hopper, relative_error, tiny
from tests.support.drafts import check
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DFLASH2,
    STOCK,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.oracle import Oracle
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms.portable.linear import widen
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

pytestmark = pytest.mark.skipif(ON_GPU, reason="these layers have no fp32 on a GPU")
DEPTH, TAPS, CACHE_BYTES = 3, [0, 1], 1 << 24
SMOLLM2 = dict(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    rms_norm_eps=1e-5,
    rope_theta=1e5,
)
SIZES = dict(
    vocab_size=640,
    hidden_size=128,
    linear_num_key_heads=1,
    linear_num_value_heads=1,
    max_position_embeddings=512,
    dtype="float32",
)
HEADS = dict(num_attention_heads=12, num_key_value_heads=4)
DRAFT = dict(intermediate_size=128, num_attention_heads=8)
# Each of its two attention layers becomes two, of which the last is silent.
HYBRID = QWEN3_8_27B._replace(
    public=QWEN3_8_27B.public
    | SIZES
    | dict(num_hidden_layers=8, intermediate_size=256),
    heads=QWEN3_8_27B.heads | HEADS,
    draft=QWEN3_8_27B.draft | DRAFT | dict(layer_types=["sliding_attention"] * 2),
    draft_options=dict(conv_group_size=8, selector_rank=32),
)
# Its one attention layer becomes three, and its draft gains a silent layer.
MOE = QWEN3_6_35B_A3B._replace(
    public=QWEN3_6_35B_A3B.public
    | SIZES
    | dict(num_hidden_layers=4, num_experts=64, moe_intermediate_size=128),
    heads=QWEN3_6_35B_A3B.heads | HEADS,
    draft=DRAFT | dict(num_hidden_layers=3, layer_types=["full_attention"] * 3),
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The mask token is unlikely, and so are the added tokens that copy it."""

    def without_the_mask(tensors):
        tensors["lm_head.weight"][tiny.MASK] = 0
        return tensors

    torch.manual_seed(0)
    shape = tiny.SHAPE | dict(intermediate_size=128, num_hidden_layers=DEPTH)
    folder = tmp_path_factory.mktemp("small")
    tiny.save(LlamaForCausalLM(LlamaConfig(**shape)), folder)
    tiny.rewrite(folder, without_the_mask)
    return folder


@pytest.fixture(scope="module")
def small_draft(tmp_path_factory):
    options = dict(mask_token_id=tiny.MASK, target_layer_ids=TAPS)
    return tiny.save_draft(tmp_path_factory.mktemp("draft"), dflash_config=options)


@pytest.fixture(autouse=True)
def widened_classes(monkeypatch):
    """vLLM's own come back after the test."""
    for shapes in (HYBRID, MOE):
        [name] = shapes.public["architectures"]
        monkeypatch.setitem(ModelRegistry.models, name, ModelRegistry.models[name])
    serving.register_widened_hybrids()


def start(home, expect, **options):
    options |= dict(skip_tokenizer_init=True, enable_prefix_caching=False)
    spec = dflash(home / "draft", 3, speculator_options=EXACT)
    options["kv_cache_memory_bytes"] = CACHE_BYTES
    return engine(str(home / "target"), spec, expect, **options)


def build(folder, device):
    """Give a model with no engine, and what its layers ask of the KV cache."""
    arguments = EngineArgs(str(folder), dtype="bfloat16", skip_tokenizer_init=True)
    config = arguments.create_engine_config()
    with ExitStack() as stack:
        hopper.pretend(stack.enter_context(pytest.MonkeyPatch.context()))  # FP8 experts
        stack.enter_context(set_current_vllm_config(config))
        stack.callback(distributed.cleanup_dist_env_and_memory)
        ranks = f"file://{folder}/ranks"
        distributed.init_distributed_environment(1, 0, ranks, 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        # vLLM would share rotary tables on the meta device with later engines.
        stack.enter_context(patch.dict(rotary_embedding._ROPE_DICT, clear=True))
        with set_default_torch_dtype(torch.bfloat16), torch.device(device):
            model = initialize_model(config)
        layers = get_kv_cache_layer_configs(config).values()
        return model, [layer.spec for layer in layers]


class PaddedOracle(Oracle):
    """It is the small pair's, and has the added tokens as no candidates."""

    def draft_scores(self, *args):
        added = 0, SIZES["vocab_size"] - tiny.VOCAB
        scores = super().draft_scores(*args)
        return torch.nn.functional.pad(scores, added, value=-torch.inf)


@pytest.mark.slow
def test_the_hybrid_pair_writes_and_drafts_as_the_small_one(
    small, tmp_path, monkeypatch
):
    monkeypatch.setattr(serving_load, "MAX_TOKENS", 4)
    draft = tiny.save_dflash2(tmp_path / "small", {"target_layer_ids": TAPS})
    widened_hybrid.save_pair(small, draft, tmp_path, HYBRID, "cpu", in_fp8=False)
    oracle, prompts = PaddedOracle(small, draft), tiny.prompts(20)
    with start(tmp_path, OUR_DFLASH2) as llm:
        outputs, _ = check(llm, oracle, lambda: generate(llm, prompts, greedy(6)))
        cache = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
        # No group of the target's is padded.
        assert {len(group.layer_names) for group in cache.kv_cache_groups} == {2}
        short = [prompts[0], prompts[0][:9]]
        run = serving_load.serve(llm, short, Case(2, "greedy", 2, "long", 40), stop=-1)
    assert prompts[0] + replies(outputs)[0] == oracle.continued(prompts[0], 6)
    # Filler changes no reply.
    for index, prompt in enumerate(short):
        assert prompt + run.replies[index] == oracle.continued(prompt, 4)
    assert run.tokens_a_second > 0 and run.acceptance_length >= 1


@pytest.mark.slow
def test_the_moe_pair_writes_as_the_small_one_on_stock_with_replay(
    small, small_draft, tmp_path
):
    widened_hybrid.save_pair(small, small_draft, tmp_path, MOE, "cpu", in_fp8=False)
    oracle, [prompt] = Oracle(small), tiny.prompts(20)
    with start(tmp_path, STOCK, burst="0", use_replayssm=True) as llm:
        [reply] = replies(generate(llm, [prompt], greedy(6)))
        assert plain_step_ms(llm, [prompt], 3) > 0
    assert prompt + reply == oracle.continued(prompt, 6)


def test_fp8_blocks_hold_the_same_model(small, small_draft, tmp_path):
    weights = []
    for in_fp8 in (True, False):
        home = tmp_path / str(in_fp8)
        widened_hybrid.save_pair(small, small_draft, home, MOE, "cpu", in_fp8)
        model, _ = build(home / "target", "cpu")
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.data.fill_(torch.nan)
        model.load_weights(load_file(home / "target/model.safetensors").items())
        weights.append(dict(model.named_parameters()))
    in_fp8, plain = weights
    assert all(weight.float().isfinite().all() for weight in in_fp8.values())
    checked = 0
    for name in (name for name in plain if f"{name}_scale_inv" in in_fp8):
        blocks = (in_fp8[each].flatten(0, -2) for each in (name, f"{name}_scale_inv"))
        ours, expected = widen(*blocks, (128, 128)), plain[name].data.flatten(0, -2)
        assert float(ours.std() / expected.float().std()) == pytest.approx(1, abs=0.05)
        # Of a weight that holds the small model's, these entries are not random.
        if "self_attn" in name or ("shared_expert" in name and ".0." not in name):
            assert relative_error(ours[:64, :64], expected[:64, :64]) < 0.04, name
            checked += 1
    assert checked == 4 * DEPTH


def test_a_channel_that_is_always_large_does_not_choose_the_experts(
    small, small_draft, tmp_path
):
    def with_outlier(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 10
        return tensors

    tiny.rewrite(source := shutil.copytree(small, tmp_path / "small"), with_outlier)
    widened_hybrid.save_pair(source, small_draft, tmp_path, MOE, "cpu", in_fp8=False)
    model, _ = build(tmp_path / "target", "cpu")
    model.load_weights(load_file(tmp_path / "target/model.safetensors").items())
    stream = model.model.embed_tokens.weight[:32]
    chosen = (stream @ model.model.layers[0].mlp.gate.weight.T).topk(8).indices
    assert len(chosen.unique()) > 0.9 * MOE.public["num_experts"]


def bytes_of(folder, config):
    widened_hybrid.save_config(folder, config, in_fp8=True)
    (model, specs), sizes = build(folder, "meta"), Counter()
    for name, weight in model.named_parameters():
        sizes["weights"] += weight.nbytes
        if name.endswith(("w13_weight", "w2_weight")):
            sizes["read for a token"] += weight[: config["num_experts_per_tok"]].nbytes
        elif "embed_tokens" not in name:
            sizes["read for a token"] += weight.nbytes
    for spec in specs:
        if isinstance(spec, MambaSpec):
            sizes["states"] += spec.page_size_bytes
        else:
            sizes["KV"] += spec.page_size_bytes // spec.block_size
    return sizes


def kv_bytes_of_draft(shapes):
    draft = widened_hybrid.draft_shape(shapes)
    return (
        4 * len(draft["layer_types"]) * draft["num_key_value_heads"] * draft["head_dim"]
    )


@pytest.mark.parametrize("shapes", [QWEN3_8_27B, QWEN3_6_35B_A3B], ids=["27B", "35B"])
def test_the_real_shapes_have_the_public_models_bytes(shapes, tmp_path):
    from vllm.models import qwen3_5

    wide = bytes_of(
        tmp_path / "wide", widened_hybrid.widened_config(shapes, SMOLLM2, 0)
    )
    [name] = shapes.public["architectures"]
    ModelRegistry.register_model(name, getattr(qwen3_5, name))
    public = bytes_of(tmp_path / "public", widened_hybrid.public_config(shapes))
    for part in ("weights", "read for a token"):
        assert wide[part] == pytest.approx(public[part], rel=0.04)
    assert wide["states"] == public["states"] > 0
    if shapes is QWEN3_8_27B:
        assert wide["KV"] == public["KV"] > 0
    else:  # SmolLM2 alone has more KV than this target, and the draft makes up for it.
        public_draft = 4 * 8 * 4 * 128  # K and V in bf16, of 8 layers with 4 heads.
        both = wide["KV"] + kv_bytes_of_draft(shapes)
        assert both == pytest.approx(public["KV"] + public_draft, rel=0.06)
