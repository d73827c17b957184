"""Checkpoints that `speculators` saved draft as its trainer computes, DSpark's too."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import relative_error, tiny
from tests.support.drafts import SYNTHETIC, TOLERANCE, check, staggered
from tests.support.engines import (
    EXACT,
    OUR_DFLASH2,
    OUR_DSPARK,
    OURS,
    dflash,
    dspark,
    engine,
    generate,
    greedy,
    record,
)
from tests.support.speculators_drafts import SpeculatorsOracle

# Longer than the texts: the trainer measures a window from the anchor, and we by row.
MIXED = dict(
    use_sliding_window=True,
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"],
)
CASES = {
    "DFlash, causal windows": ("dflash", dict(layers=MIXED, draft_vocab_size=128)),
    "DFlash2": ("dflash2", dict(layers=MIXED)),
    "DSpark, fill-in": ("dspark", dict(sample_from_anchor=False, shortlist=40)),
    "DSpark, gated": (
        "dspark",
        dict(markov_head_type="gated", draft_vocab_size=128, layers=MIXED),
    ),
    "DSpark, rnn, two-way windows": (
        "dspark",
        dict(markov_head_type="rnn", layers=MIXED, sliding_window_non_causal=True),
    ),
}


def agree(target, oracle, spec, expect, **options):
    prompts = tiny.prompts(40, 7, 3)
    with engine(
        target, spec | SYNTHETIC, expect, skip_tokenizer_init=True, **options
    ) as llm:
        llm.collective_rpc("count_replays")
        check(llm, oracle, lambda: staggered(llm, prompts, 10), "graphs" not in options)
        return llm.collective_rpc("take_replays")[0]


@pytest.mark.parametrize(("method", "options"), CASES.values(), ids=CASES)
def test_drafts_equal_the_trainers(target, tmp_path, method, options):
    oracle = SpeculatorsOracle(target, tmp_path, method, **options)
    if method == "dspark":
        drafts = 7 + options.get("sample_from_anchor", True)
        spec = dspark(tmp_path, drafts, dspark_draft_topk=options.get("shortlist"))
    else:
        spec = dflash(tmp_path)
    expect = dict(dflash=OURS, dflash2=OUR_DFLASH2, dspark=OUR_DSPARK)[method]
    agree(target, oracle, spec, expect)


def as_deepspec(oracle):
    """DeepSpec's format has the same tensors, and the target's embedding and head."""
    file = Path(oracle.folder, "config.json")
    saved = json.loads(file.read_text())
    shared = (
        "block_size mask_token_id markov_rank markov_head_type "
        "enable_confidence_head confidence_head_with_markov"
    )
    fields = {key: saved[key] for key in shared.split()}
    fields |= dict(architectures=["Qwen3DSparkModel"], target_layer_ids=[0, 2])
    file.write_text(json.dumps(saved["transformer_layer_config"] | fields))
    copies = {
        "embed_tokens.weight": oracle.draft.embed_tokens.weight.data,
        "lm_head.weight": oracle.draft.lm_head.weight.data,
    }
    tiny.rewrite(oracle.folder, lambda tensors: tensors | copies)
    return oracle


@pytest.mark.parametrize("rank", [24, 0], ids=["DSpark", "DeepSpec's DFlash"])
def test_deepspecs_format_with_a_mask_embedding(target, tmp_path, rank):
    options = dict(block_size=7, markov_rank=rank, confidence_head_with_markov=rank > 0)
    oracle = as_deepspec(SpeculatorsOracle(target, tmp_path, "dspark", **options))
    mask = oracle.draft.embed_tokens.weight.data[tiny.MASK].normal_()
    torch.save(mask.clone(), tmp_path / "mask_embedding.pt")
    agree(target, oracle, dspark(tmp_path), OUR_DSPARK)


def test_the_confidence_head_runs_only_when_it_is_read(target, tmp_path):
    oracle, prompts = SpeculatorsOracle(target, tmp_path, "dspark"), tiny.prompts(9)
    with engine(
        target,
        dspark(tmp_path, 8, speculator_options=EXACT),
        OUR_DSPARK,
        skip_tokenizer_init=True,
    ) as llm:
        [speculator] = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
        confidences = speculator.draft_token_confidence_probs.fill_(-1)
        record(llm, lambda: generate(llm, prompts, greedy(3)))
        assert (confidences == -1).all()
        # Adaptive verification would set this, but it needs CUDA graphs.
        speculator.reads_confidence_head = True
        _, drafted = record(llm, lambda: generate(llm, prompts, greedy(4)))
    assert len(drafted) >= 3
    for text, draft in drafted:
        expected = oracle.confidence(text, draft.anchor, draft.tokens)
        assert relative_error(draft.confidences, expected) < TOLERANCE


def test_our_head_over_vllms_layers(target, tmp_path, monkeypatch):
    """DeepSeek-V4's DSpark needs a GPU. Stock's Qwen3 one has the same interface."""
    from vllm.config.burst.methods import BurstDSparkConfig

    monkeypatch.setattr(BurstDSparkConfig, "describe", staticmethod(lambda spec: None))
    oracle = SpeculatorsOracle(target, tmp_path, "dspark", shortlist=40)
    expect = ["EmbeddedDSparkSpeculator", "BurstRejectionSampler", "StockDSparkModel"]
    spec = dspark(tmp_path, 8, draft_sample_method="probabilistic")
    monkeypatch.setattr("vllm.model_executor.drafters.description.MARKOV_SHORTLIST", 40)
    spec["enforce_eager"] = True
    replays = agree(target, as_deepspec(oracle), spec, expect, graphs=True)
    assert replays["target"] > 0 == replays["draft"]


@pytest.mark.gpu
def test_compiled_graphs_draft_like_eager(target, tmp_path):
    oracle = SpeculatorsOracle(target, tmp_path, "dspark", markov_head_type="rnn")
    spec, prompts = dspark(tmp_path, 8, **SYNTHETIC), tiny.prompts(5, 70, 32, 2, 9)
    options = dict(compilation_config={}, skip_tokenizer_init=True)
    with engine(target, spec, OUR_DSPARK, **options) as llm:
        llm.collective_rpc("forbid_synchronization")
        for eager in (False, True):
            _, drafts = check(llm, oracle, lambda: staggered(llm, prompts, 32), eager)
            assert all((draft.logits is not None) == eager for draft in drafts)
