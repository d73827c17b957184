"""A checkpoint is read as it was meant, or refused with the cause."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from tests.support.engines import configure
from tests.support.tiny import DFLASH2, edit
from vllm.config import ModelConfig
from vllm.config.burst.plan import get_plan
from vllm.model_executor.drafters import checkpoint, description
from vllm.model_executor.drafters.description import (
    DRAFT_ARCHITECTURES,
    DraftDescription,
    LayerMask,
    UnsupportedDraft,
)
from vllm.model_executor.models.registry import _VLLM_MODELS


@pytest.fixture
def describe(draft):
    def parse(**changes):
        fields = json.loads(Path(draft, "config.json").read_text()) | changes
        return DraftDescription.parse(Qwen3Config(**fields))

    return parse


@pytest.fixture
def tensors(draft):
    return load_file(Path(draft, "model.safetensors"))


@pytest.fixture
def copy(draft, tmp_path):
    return shutil.copytree(draft, tmp_path / "draft")


def test_both_spellings_of_the_taps_mean_the_same_layers(describe):
    other = describe(
        dflash_config={"mask_token_id": 1}, eagle_aux_hidden_state_layer_ids=[1, 3]
    )
    assert describe().tapped_layers == other.tapped_layers == (1, 3)


@pytest.mark.parametrize(
    ("changes", "normed"),
    [
        ({}, True),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3]}, False),
        ({"dflash_config": {}, "mask_token_id": 1, "target_layer_ids": [0, 2]}, False),
        ({"dflash_config": {"mask_token_id": 1, "layer_ids": [1, 3]}}, False),
        ({"eagle_aux_hidden_state_layer_ids": [1], "last_feature_normed": True}, True),
        ({"last_feature_normed": False}, False),
    ],
    ids=["z-lab", "NVIDIA", "DeepSpec", "layer_ids", "asked for", "turned off"],
)
def test_only_z_labs_last_feature_is_normed(describe, changes, normed):
    assert describe(**changes).last_tap_is_normed is normed


def test_every_name_of_vllms_three_models_is_ours():
    drafters = {
        _VLLM_MODELS["DFlashDraftModel"]: "dflash",
        _VLLM_MODELS["DFlash2DraftModel"]: "dflash2",
        _VLLM_MODELS["Qwen3DSparkModel"]: "dspark",
    }
    named = {n: drafters[cls] for n, cls in _VLLM_MODELS.items() if cls in drafters}
    assert named == DRAFT_ARCHITECTURES


def test_every_number_that_is_read_is_refused_as_a_string(describe, monkeypatch):
    read = set()

    def noting(method):
        return lambda keys, name, *rest: read.add(name) or method(keys, name, *rest)

    for name in ("get", "__contains__"):
        monkeypatch.setattr(description._Keys, name, noting(getattr(dict, name)))
    nested = dict(DFLASH2, markov_rank=8, enable_confidence_head=True, layer_ids=[1])
    for architecture in DRAFT_ARCHITECTURES:
        describe(architectures=[architecture], dflash_config=nested, ptd_token_id=1)
    read -= {"architectures", "speculators_model_type", "hidden_act", "layer_types"}
    read -= {"markov_head_type", "dflash_config", "quantization_config"}
    assert len(read) > 45
    for key in read - {"rope_parameters"}:
        with pytest.raises(ValueError, match=rf"\"1\" for 'dflash_config\.{key}'"):
            describe(dflash_config={key: "1"})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", "64"),
        ("block_size", "8"),
        ("is_causal", "false"),
        ("rope_parameters.rope_theta", "1e4"),
        ("dflash_config.target_layer_ids", [0, "2"]),
        ("aux_hidden_state_layer_ids", ["1", "3"]),
        ("transformer_layer_config.rope_parameters.factor", "4"),
    ],
)
def test_a_string_is_named_wherever_it_trips(target, copy, monkeypatch, key, value):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # vLLM retries a bad config.
    if key.startswith(("aux", "transformer")):
        as_speculators(copy, {})
    with pytest.raises(ValueError, match=rf"{copy}/config\.json has .* for '{key}'"):
        configure(target, edit(copy, {key: value}))


def test_an_empty_config_is_named(target, copy, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    (copy / "config.json").write_text("")
    with pytest.raises(ValueError, match=rf"{copy}/config\.json is not valid JSON"):
        configure(target, copy)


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
        ({"vocab_size": 1024}, "vocab_size is 1024, but the target's is 512"),
    ],
)
def test_a_draft_for_another_target_is_refused_before_any_weight_is_read(
    target, copy, changes, message
):
    edit(copy, changes)
    with pytest.raises(ValueError, match=message):
        configure(target, copy)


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
def test_a_wrong_or_missing_tensor_is_named(
    target, copy, tensors, name, tensor, message
):
    stored = {k: v for k, v in (tensors | {name: tensor}).items() if v is not None}
    save_file(stored, copy / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        configure(target, copy)
    configure(target, copy, load_format="dummy")  # Which reads no tensor.


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(target, copy, kept):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short or damaged"):
        configure(target, copy)


def test_absent_weights_are_named(target, copy):
    save_file({}, copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors .* holds no tensors"):
        configure(target, copy)
    (copy / "model.safetensors").unlink()
    for name in ("mask_embedding.pt", "optimizer.pt"):
        torch.save(torch.ones(64), copy / name)
    with pytest.raises(ValueError, match=rf"{copy} has no weights: model\.safetensors"):
        configure(target, copy)


def test_weights_that_are_elsewhere_pass(target, copy, describe, monkeypatch):
    checkpoint.check_folder(Path("someone/draft-on-the-hub"), describe())
    (copy / "model.safetensors").unlink()

    def pull(config, model, tokenizer):
        """As vLLM leaves a model in object storage, whose config it has copied."""
        config.model_weights = "s3://bucket/draft" if model == str(copy) else ""

    monkeypatch.setattr(ModelConfig, "maybe_pull_model_tokenizer_for_runai", pull)
    assert configure(target, copy).draft_model_config.model_weights


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
def test_a_file_of_torch_save_passes_if_it_is_whole(target, copy, tensors, name):
    (copy / "model.safetensors").unlink()
    for zipped in (False, True):
        torch.save(tensors, copy / name, _use_new_zipfile_serialization=zipped)
        assert get_plan(configure(target, copy)).depth == 3
    for kept in (1000, 0):
        (copy / name).write_bytes((copy / name).read_bytes()[:kept])
        with pytest.raises(ValueError, match=f"{name} is cut short or damaged"):
            configure(target, copy)


def test_only_the_shards_in_the_index_count(target, copy, tensors):
    files = {name: f"{len(name) % 2}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, copy / file)
    save_file({"moments": torch.ones(1)}, copy / "model.safetensors")
    (copy / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    assert get_plan(configure(target, copy)).depth == 3
    (copy / "1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"1\.safetensors is missing"):
        configure(target, copy)
    (copy / "model.safetensors.index.json").write_text("")
    with pytest.raises(ValueError, match=r"index\.json is cut short or damaged"):
        configure(target, copy)


@pytest.mark.parametrize(
    ("changes", "asked", "given"),
    [
        ({}, 15, 7),
        ({}, 7, 7),
        ({"sample_from_anchor": True}, 15, 8),
        ({"block_size": None}, 15, 15),
    ],
)
def test_k_is_lowered_to_the_trained_block(target, copy, caplog, changes, asked, given):
    edit(copy, changes)
    assert get_plan(configure(target, copy, asked)).depth == given
    assert (f"from {asked} to {given}," in caplog.text) == (given < asked)


def as_speculators(folder, layer_changes, **changes):
    layers = json.loads((folder / "config.json").read_text()) | layer_changes
    del layers["block_size"], layers["dflash_config"]
    fields = dict(
        speculators_model_type="dflash",
        speculators_config={"algorithm": "dflash"},
        transformer_layer_config=layers,
        aux_hidden_state_layer_ids=[1, 3],
        mask_token_id=1,
    )
    (folder / "config.json").write_text(json.dumps(fields | changes))


def test_k_is_lowered_in_the_speculators_format_but_not_for_stock(
    target, copy, monkeypatch
):
    as_speculators(copy, {}, block_size=5)
    assert get_plan(configure(target, copy, 15)).depth == 4
    monkeypatch.setenv("VLLM_BURST", "0")
    assert configure(target, copy, 15).num_speculative_tokens == 15


def test_speculators_causal_windows_leave_full_layers_two_way(target, copy):
    mixed = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
    as_speculators(copy, mixed, sliding_window_non_causal=False)
    read = DraftDescription.parse(configure(target, copy).draft_model_config.hf_config)
    assert read.layers == (LayerMask(8, True), LayerMask(None, False))
    assert not read.last_tap_is_normed and read.embedding_scale == 1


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
