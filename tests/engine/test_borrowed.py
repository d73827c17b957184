"""A draft gets the target's embedding and head at the right scale and precision."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, check, regret
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DFLASH2,
    OUR_DSPARK,
    OURS,
    cheap,
    dflash,
    dspark,
    engine,
    generate,
    greedy,
)
from tests.support.oracle import Oracle
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.burst.drafting import loading

TOKENS = torch.arange(4)


def start(target, spec, expect, options=EXACT, **engine_options):
    spec = spec | SYNTHETIC | {"speculator_options": options}
    return engine(target, spec, expect, skip_tokenizer_init=True, **engine_options)


@pytest.mark.skipif(ON_GPU, reason="Gemma's attention is too sharp to compare in fp16")
def test_gemmas_draft_gets_the_embedding_that_transformers_computes(draft, tmp_path):
    target = tiny.save_gemma(tmp_path)
    with start(target, dflash(draft, 6), OURS) as llm:
        prompts = tiny.prompts(9)
        check(llm, Oracle(target, draft), lambda: generate(llm, prompts, greedy(12)))


def decoder_with(**attributes):
    return SimpleNamespace(embed_tokens=nn.Embedding(4, 2), **attributes)


@pytest.mark.parametrize(
    ("model", "attributes"),
    [
        ("minicpm.MiniCPMModel", {"config": SimpleNamespace(scale_emb=12)}),
        ("ricursive.RicursiveModel", {"embed_scale": 3.0}),
        ("ricursive.RicursiveModel", {"embed_scale": None}),
    ],
)
def test_the_scale_is_the_one_that_vllms_model_applies(model, attributes):
    model = resolve_obj_by_qualname(f"vllm.model_executor.models.{model}")
    decoder = decoder_with(**attributes)
    ours = decoder.embed_tokens(TOKENS) * loading.outer_embedding_scale(decoder)
    assert torch.equal(ours, model.embed_input_ids(decoder, TOKENS))


@pytest.mark.parametrize("scales_itself", [False, True], ids=["vLLM", "Transformers"])
@pytest.mark.parametrize(
    ("given", "table", "scale"),
    [(None, None, 8), (2.0, None, 2), (None, "other", 1), (None, "copy", 1)],
)
def test_an_embedding_is_scaled_once(scales_itself, given, table, scale):
    decoder = decoder_with(normalizer=torch.tensor(8.0))
    if scales_itself:
        decoder.embed_tokens.embed_scale = vars(decoder).pop("normalizer")
    backbone = decoder_with(embedding_scale=given or 1.0)
    if table == "copy":
        backbone.embed_tokens.weight = decoder.embed_tokens.weight
    drafter = SimpleNamespace(
        model=backbone,
        draft=SimpleNamespace(embedding_scale=given),
        has_own_embed_tokens=table is not None,
        borrowed=set(),
    )
    loading._lend_embedding(drafter, decoder)
    inside = getattr(backbone.embed_tokens, "embed_scale", 1)
    assert inside * backbone.embedding_scale == scale


def beyond_fp16(oracle, folder):
    """Saves the oracle's draft in bf16, with two layers whose outputs are huge.

    Returns a list that gets the largest output of each call of those layers.
    """
    peaks, louder = [], {}
    for name, factor in (("fc", 5e4), ("layers.1.mlp.down_proj", 1e5)):
        layer = oracle.draft.get_submodule(name)
        louder[f"{name}.weight"] = layer.weight.data.mul_(factor)
        layer.register_forward_hook(lambda *call: peaks.append(call[2].abs().max()))
    tiny.rewrite(folder, lambda t: {k: x.bfloat16() for k, x in (t | louder).items()})
    tiny.edit(folder, {"dtype": "bfloat16"})
    return peaks


@pytest.mark.parametrize("drafter", ["dflash", "shortlist", "dflash2", "dspark"])
def test_a_bf16_draft_stays_bf16_beside_an_fp16_target(tmp_path, drafter):
    folder, options, vocab_size = tmp_path / "draft", EXACT, tiny.VOCAB
    if drafter == "shortlist":
        options = cheap()
        vocab_size = 2112
    target = tiny.save_target(tmp_path / "target", vocab_size=vocab_size)
    if drafter == "dspark":
        oracle = SpeculatorsOracle(target, folder, "dspark")
        spec, expect = dspark(folder, 8), OUR_DSPARK
    elif drafter == "dflash2":
        tiny.save_dflash2(folder, {"selector_top_k": tiny.VOCAB})
        oracle, spec, expect = Oracle(target, folder), dflash(folder, 6), OUR_DFLASH2
    else:
        oracle = Oracle(target, tiny.save_draft(folder, vocab_size=vocab_size))
        spec, expect = dflash(folder, 6), OURS
    peaks = beyond_fp16(oracle, folder)
    with start(target, spec, expect, options, dtype="float16") as llm:
        [model] = llm.collective_rpc(lambda worker: worker.get_draft_model())
        caches = {each.attn.kv_cache.dtype for each in model.model.attentions}
        assert caches == {torch.bfloat16}
        assert model.lm_head.weight.dtype == torch.float16
        assert (model.head is not None) == (drafter == "shortlist")
        assert regret(llm, oracle) < 0.2
    assert min(max(peaks[::2]), max(peaks[1::2])) > torch.finfo(torch.float16).max
