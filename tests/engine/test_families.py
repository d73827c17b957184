"""Each family of targets gives transformers' text, with drafts accepted and undone."""

import pytest
import torch

from tests.support import families, relative_error, tiny
from tests.support.drafts import SYNTHETIC, check_with_rollback, mean_error, regret
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DFLASH2,
    OURS,
    cheap,
    dflash,
    engine,
    generate,
    mtp,
    our_mtp,
    record,
)
from tests.support.families import DeepSeek, MiMo, Qwen, QwenMoe
from tests.support.oracle import Oracle
from vllm import SamplingParams

pytestmark = pytest.mark.skipif(ON_GPU, reason="these layers have no fp32 on a GPU")
SAMPLED = dict(draft_sample_method="probabilistic", draft_temperature_scale=0.5)


def start(family, spec, expect, **options):
    options |= dict(family.engine_options, skip_tokenizer_init=True)
    return engine(family.served_folder(), spec, expect, **options)


@pytest.mark.parametrize("kind", [Qwen, QwenMoe, MiMo, DeepSeek])
def test_mtp(kind, tmp_path):
    family, spec = kind(tmp_path), mtp(speculator_options=EXACT)
    live = our_mtp(family)
    spec |= {} if kind is Qwen else SAMPLED
    with start(family, spec, live, max_num_batched_tokens=32) as llm:
        check_with_rollback(llm, family, tiny.prompts(40, 3), 16)
        if kind is MiMo:
            check_sampled_drafts(llm, family)


@pytest.mark.parametrize(("kind", "weights"), [(Qwen, "fp8"), (DeepSeek, "original")])
def test_mtp_in_8_bits_with_a_shortlist(kind, weights, tmp_path, monkeypatch):
    for shape in (families.SHAPE, families.QWEN):
        monkeypatch.setitem(shape, "vocab_size", 4100)
    family = kind(tmp_path)
    spec = mtp(speculator_options=cheap())
    live = our_mtp(family)
    with start(family, spec, live) as llm:
        assert llm.collective_rpc("draft_formats") == [(weights, "shortlist")]
        assert regret(llm, family) < 0.1


def check_sampled_drafts(llm, oracle):
    """The verifier is told, for each depth, the filtered row that was drawn from."""
    params = SamplingParams(temperature=0.7, top_k=5, max_tokens=6, ignore_eos=True)
    _, drafted = record(llm, lambda: generate(llm, tiny.prompts(9, 4), params))
    best = 0
    for text, draft in drafted:
        scores = oracle.draft_scores(text, draft.anchor, draft.tokens)
        tokens, probs = (table[:, :5] for table in draft.proposals)
        assert torch.equal(tokens.sort()[0].long(), scores.topk(5)[1].sort()[0])
        expected = (scores.gather(1, tokens.long()) / (0.7 * 0.5)).softmax(1)
        assert relative_error(probs, expected) < 1e-4
        assert (tokens == torch.tensor(draft.tokens)[:, None]).any(1).all()
        best += draft.tokens == scores.argmax(1).tolist()
    assert best < len(drafted) / 2


def test_a_neox_draft_keeps_its_layout_on_an_interleaved_target(tmp_path):
    family, draft = DeepSeek(tmp_path / "target"), tiny.save_draft(tmp_path / "draft")
    with start(family, dflash(draft, speculator_options=EXACT), OURS) as llm:
        check_with_rollback(llm, Oracle(family.folder, draft), tiny.prompts(20, 3))


def test_a_hybrid_with_dflash2_still_hits_its_prefix_cache(tmp_path):
    family, draft = Qwen(tmp_path / "target"), tiny.save_dflash2(tmp_path / "draft")
    oracle, (shared, tail) = Oracle(family.folder, draft), tiny.prompts(120, 12)
    with start(
        family,
        dflash(draft, speculator_options=EXACT),
        OUR_DFLASH2,
        enable_prefix_caching=True,
    ) as llm:
        size = llm.llm_engine.vllm_config.cache_config.block_size
        (first,) = check_with_rollback(llm, oracle, [shared], 20)
        # The next turn reaches past a state that was saved between accepted drafts.
        turn = [*shared, *first.outputs[0].token_ids, *tail]
        later = check_with_rollback(llm, oracle, [shared[:90] + tail, turn], 20)
    assert [output.num_cached_tokens for output in later] == [size, 2 * size]


def test_an_fp8_cache_reaches_the_draft_of_a_hybrid(tmp_path):
    family, draft = QwenMoe(tmp_path / "target"), tiny.save_draft(tmp_path / "draft")
    with start(family, dflash(draft, **SYNTHETIC), OURS, kv_cache_dtype="fp8") as llm:
        assert llm.collective_rpc("draft_cache_dtypes") == [{torch.uint8}]
        assert 0.01 < mean_error(llm, Oracle(family.folder, draft)) < 0.2


def test_mimo_with_a_windowed_draft_on_its_last_layer(tmp_path):
    """The prompt is longer than both windows, and there are three sizes of page."""
    family, window = MiMo(tmp_path / "target"), 24
    taps = dict(mask_token_id=tiny.MASK, target_layer_ids=[0, tiny.DEPTH - 1])
    draft = tiny.save_draft(
        tmp_path / "draft",
        dflash_config=taps,
        use_sliding_window=True,
        sliding_window=window,
        layer_types=["sliding_attention"] * 2,
        is_causal=False,
    )
    oracle = Oracle(family.folder, draft)
    # The same draft, as MiMo's is spelt, with its mask embedding in a file.
    embeddings = oracle.target.get_input_embeddings().weight.data
    embeddings[tiny.MASK] *= -2
    torch.save({"embedding": embeddings[tiny.MASK]}, f"{draft}/mask_embedding.pt")
    for layer in oracle.draft.layers:
        layer.self_attn.v_proj.weight.data *= 0.6
    options = dict(use_swa=True, swa_window_size=window, attention_value_scale=0.6)
    tiny.edit(
        draft, dict(dflash_config=taps | options, layer_types=None, is_causal=None)
    )
    tiny.edit(draft, {"use_sliding_window": False})
    with start(
        family, dflash(draft, speculator_options=EXACT), OURS, max_num_batched_tokens=72
    ) as llm:
        check_with_rollback(llm, oracle, tiny.prompts(100, 3))
