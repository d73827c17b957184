"""Which hybrid engines get trees, from the config alone."""

import pytest
from transformers import Mamba2Config

from tests.support import hybrids, tiny
from tests.support.engines import configure
from vllm.config.burst import resolve
from vllm.config.burst.plan import get_plan, why_stock
from vllm.config.utils import hash_factors

AUTO = {"verify_budget": "auto"}


@pytest.fixture(scope="module")
def config_for(tmp_path_factory, predictable_pair):
    target = hybrids.save(hybrids.qwen3_5_moe, tmp_path_factory.mktemp("hybrid"))

    def config_for(options, **flags):
        spec = {"speculator_options": options}
        flags["skip_tokenizer_init"] = True
        return configure(target, predictable_pair[1], spec=spec, **flags)

    return config_for


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        (AUTO, {"use_replayssm": True}, "use_replayssm is on"),
        ({"verify_budget": 20}, {}, None),
        (AUTO, {}, None),
    ],
)
def test_only_a_named_cause_turns_trees_off(config_for, options, flags, cause):
    plan = get_plan(config_for(options, **flags))
    assert plan.has_recurrent_layers and plan.options.token_trees == (cause is None)
    if cause:
        assert cause in plan.causes["token_trees"] and plan.max_drafts == plan.depth


def test_other_recurrent_layers_keep_chains(config_for, monkeypatch):
    monkeypatch.setattr(resolve, "TREE_HYBRIDS", ())
    plan = get_plan(config_for(AUTO))
    assert "layers of qwen3_5_moe_text take only chains" in plan.causes["token_trees"]


def test_a_recurrent_draft_model_runs_on_stock(predictable_pair, tmp_path):
    config = Mamba2Config(**tiny.WIDE, architectures=["Mamba2ForCausalLM"])
    config.save_pretrained(tmp_path)
    spec = configure(predictable_pair[0], tmp_path, method="draft_model")
    assert why_stock(spec) == "the draft model has layers other than plain attention"


def test_trees_and_chains_have_different_cache_keys(config_for):
    """Only chains are compiled with vLLM's fused op."""
    specs = [
        config_for({"token_trees": trees, "verify_budget": None})
        for trees in (True, False)
    ]
    assert len({hash_factors(spec.compile_factors()) for spec in specs}) == 2
