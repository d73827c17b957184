"""A checkpoint is read as it was meant, or refused with the cause."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen3Config

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.drafters import checkpoint
from vllm.model_executor.drafters.description import (
    DraftDescription,
    LayerMask,
    UnsupportedDraft,
)


@pytest.fixture
def describe(draft):
    def parse(**changes):
        fields = json.loads(Path(draft, "config.json").read_text()) | changes
        return DraftDescription.parse(Qwen3Config(**fields))

    return parse


@pytest.fixture
def tensors(draft):
    return load_file(Path(draft, "model.safetensors"))


def test_both_spellings_of_the_taps_mean_the_same_layers(describe):
    other = describe(
        dflash_config={"mask_token_id": 1}, eagle_aux_hidden_state_layer_ids=[1, 3]
    )
    assert describe().tapped_layers == other.tapped_layers == (1, 3)


def test_sliding_layers_are_causal_unless_the_config_says_otherwise(describe):
    mixed = dict(
        use_sliding_window=True,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
    )
    assert describe(**mixed).layers == (LayerMask(8, True), LayerMask(None, False))
    assert describe(**mixed, is_causal=False).layers[0] == LayerMask(8, False)


def test_a_draft_without_taps_is_left_to_stock(describe):
    with pytest.raises(UnsupportedDraft, match="target_layer_ids"):
        describe(dflash_config={"mask_token_id": 1})


def test_a_missing_mask_token_is_named(describe):
    with pytest.raises(ValueError, match="has no 'mask_token_id'"):
        describe(dflash_config={"target_layer_ids": [0]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "hidden_size 128, but the target's hidden_size is 64"),
        (
            {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 9]}},
            r"are \[0, 9\], but the target's layers are 0 to 3",
        ),
        (
            {"dflash_config": {"mask_token_id": 999, "target_layer_ids": [0]}},
            "mask_token_id 999 is outside its vocabulary of 512",
        ),
    ],
)
def test_a_draft_for_another_target_is_refused_before_any_weight_is_read(
    target, draft, tmp_path, changes, message
):
    fields = json.loads(Path(draft, "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(fields))
    spec = dict(method="dflash", model=str(tmp_path), num_speculative_tokens=3)
    with pytest.raises(ValueError, match=message):
        EngineArgs(target, speculative_config=spec).create_engine_config()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            "fc.weight",
            torch.ones(64, 64),
            r"\[64, 64\], but its config implies \[64, 128",
        ),
        ("selector.weight", torch.ones(1), "no place for tensor 'selector.weight'"),
        ("norm.weight", None, "lacks norm.weight"),
    ],
)
def test_a_wrong_or_missing_tensor_is_named(describe, tensors, name, tensor, message):
    stored = {k: v for k, v in (tensors | {name: tensor}).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        names = {
            name for name, _ in checkpoint.read_tensors(stored.items(), describe())
        }
        checkpoint.check_complete(names, describe())


def test_a_reduced_vocabulary_needs_its_own_head(describe, tensors):
    with pytest.raises(ValueError, match=r"lacks d2t, lm_head\.weight"):
        checkpoint.check_complete(set(tensors), describe(draft_vocab_size=128))


def test_a_mask_embedding_is_never_unpickled_as_code(describe, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"embedding": Touch()}, tmp_path / "mask_embedding.pt")
    source = SimpleNamespace(model=str(tmp_path), revision=None)
    with pytest.raises(ValueError, match=r"mask_embedding\.pt"):
        checkpoint.read_mask_embedding(source, describe())
    assert not (tmp_path / "ran").exists()
