"""DFlash2's and DSpark's checkpoints are refused with the cause, or left to stock."""

import pytest
import torch

from tests.support import tiny
from tests.support.engines import configure
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.config.burst.plan import get_plan
from vllm.model_executor.drafters.description import DraftDescription, UnsupportedDraft


def save(target, folder, method, **options):
    return SpeculatorsOracle(target, folder, method, **options).folder


def start(target, folder, method, drafts=3):
    return configure(target, folder, drafts, method.removesuffix("2"))


@pytest.mark.parametrize(
    ("method", "options", "name"),
    [
        ("dflash2", {}, "candidate_selector.successor_codebook"),
        ("dflash2", {}, "layers.1.mlp_conv.base_kernel"),
        ("dspark", {}, "markov_head.markov_w2.weight"),
        ("dspark", {}, "confidence_head.proj.weight"),
        ("dspark", {"markov_head_type": "gated"}, "markov_head.gate_proj.bias"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head.joint_proj.weight"),
    ],
)
def test_a_misshapen_or_missing_tensor_is_named(
    target, tmp_path, method, options, name
):
    folder = save(target, tmp_path, method, **options)
    tiny.rewrite(folder, lambda tensors: tensors | {name: torch.ones(3)})
    with pytest.raises(ValueError, match=rf"'{name}' has shape \[3\]"):
        start(target, folder, method)
    tiny.rewrite(folder, lambda t: {key: t[key] for key in t if key != name})
    with pytest.raises(ValueError, match=f"lacks {name}"):
        start(target, folder, method)


def test_a_gated_head_is_not_served_as_a_vanilla_one(target, tmp_path):
    folder = save(target, tmp_path, "dspark", markov_head_type="gated")
    tiny.edit(folder, {"markov_head_type": "vanilla"})
    with pytest.raises(
        ValueError, match=r"no place for tensor 'markov_head\.gate_proj"
    ):
        start(target, folder, "dspark")


@pytest.mark.parametrize(
    "offsets",
    [torch.full((128,), 400), torch.full((128,), -1), -torch.arange(128)],
    ids=["past the end", "below zero", "one token twice"],
)
def test_a_wrong_vocabulary_map_is_named(target, tmp_path, offsets):
    folder = save(target, tmp_path, "dspark", draft_vocab_size=128)
    tiny.rewrite(folder, lambda tensors: tensors | {"d2t": offsets})
    with pytest.raises(ValueError, match="'d2t' must hold offsets"):
        start(target, folder, "dspark")


@pytest.mark.parametrize(("from_anchor", "trained"), [(True, 8), (False, 7)])
@pytest.mark.parametrize("asked", [None, 12])
def test_dsparks_k_is_at_most_what_it_was_trained_for(
    target, tmp_path, from_anchor, trained, asked
):
    folder = save(target, tmp_path, "dspark", sample_from_anchor=from_anchor)
    assert get_plan(start(target, folder, "dspark", asked)).depth == trained


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conv_group_size": 48}, "conv_group_size 48 does not divide"),
        ({"selector_top_k": 0}, "top-k of 0"),
        ({"selector_rank": None}, "has no 'selector_rank'"),
    ],
)
def test_a_wrong_dflash2_key_is_named(target, tmp_path, options, message):
    folder = tiny.save_dflash2(tmp_path)
    base = dict(tiny.DFLASH2, mask_token_id=tiny.MASK, target_layer_ids=[0, 2])
    tiny.edit(folder, {"dflash_config": base | options})
    with pytest.raises(ValueError, match=message):
        configure(target, folder)


def test_too_many_candidates_are_left_to_stock(target, tmp_path):
    folder = tiny.save_dflash2(tmp_path, {"selector_top_k": 2000})
    config = configure(target, folder).draft_model_config.hf_config
    with pytest.raises(UnsupportedDraft, match="more than 1024 candidates"):
        DraftDescription.parse(config)
