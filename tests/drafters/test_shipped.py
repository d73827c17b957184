"""A shipped head and the backbone that it shares make one whole checkpoint."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.support import SMOLLM2
from tests.support.engines import configure
from vllm.config.burst.plan import get_plan
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.drafters.shipped import FOLDERS, SHIPPED_DRAFTS, with_backbone


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_folder_is_made_only_when_it_is_asked_for(cache):
    assert list(SHIPPED_DRAFTS) == ["dflash", "dflash2", "dspark", "eagle3"]
    assert "dspark" in SHIPPED_DRAFTS and "eagle" not in SHIPPED_DRAFTS
    assert SHIPPED_DRAFTS["dflash"] == FOLDERS["dflash"]
    assert not cache.exists()
    assert SHIPPED_DRAFTS["dspark"].is_relative_to(cache)


@pytest.mark.parametrize("name", ["dflash2", "dspark"])
def test_a_lost_file_is_made_again(name):
    weights = SHIPPED_DRAFTS[name] / "model.safetensors"
    whole = weights.read_bytes()
    assert load_file(weights).keys() == {
        *load_file(FOLDERS["dflash"] / "model.safetensors"),
        *load_file(FOLDERS[name] / "head.safetensors"),
    }
    weights.unlink()
    assert (SHIPPED_DRAFTS[name] / weights.name).read_bytes() == whole


@pytest.mark.parametrize(
    ("name", "method"), [("dflash", "dflash"), ("dflash2", None), ("dspark", None)]
)
@pytest.mark.usefixtures("downloaded_smollm2")
def test_a_name_is_a_whole_speculative_config(name, method):
    flags = EngineArgs(SMOLLM2, spec_model=f"burst:{name}", spec_method=method)
    spec = flags.create_engine_config().speculative_config
    assert spec.model == str(SHIPPED_DRAFTS[name]) and get_plan(spec).depth == 7
    assert spec.speculator_config.label.lower() == name


@pytest.mark.usefixtures("downloaded_smollm2")
def test_eagle3s_name_needs_only_a_k():
    flags = EngineArgs(SMOLLM2, spec_model="burst:eagle3", spec_tokens=4)
    spec = flags.create_engine_config().speculative_config
    assert (spec.method, spec.model) == ("eagle3", str(FOLDERS["eagle3"]))
    assert get_plan(spec).depth == 4


def test_an_unknown_name_is_refused(target):
    with pytest.raises(ValueError, match="The shipped ones are burst:dflash, "):
        configure(target, "burst:medusa")


def test_a_head_trained_again_is_not_served_from_the_cache(tmp_path):
    head = shutil.copytree(FOLDERS["dspark"], tmp_path / "head")
    first = with_backbone(head)
    shutil.copy(FOLDERS["dflash2"] / "head.safetensors", head)
    tensors = load_file(with_backbone(head) / "model.safetensors")
    assert tensors.keys() != load_file(first / "model.safetensors").keys()
