"""What an engine gets, from its config alone."""

from dataclasses import dataclass, fields, replace
from unittest.mock import Mock

import pytest

from tests.support import tiny
from tests.support.engines import configure, dflash
from tests.support.families import DeepSeek, MiMo
from vllm.config import KVTransferConfig, SpeculativeConfig
from vllm.config.burst import resolve
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.config.burst.plan import find_plan, get_plan, why_stock
from vllm.config.utils import hash_factors
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode import speculator_config

LOOKUP = {"context_lookup": True, "token_trees": False}
PRODUCER = dict(
    kv_transfer_config=KVTransferConfig(
        kv_connector="ExampleConnector", kv_role="kv_producer"
    )
)
OFFLOADING = dict(kv_offloading_size=1)


@pytest.fixture
def plan_for(target, draft, monkeypatch):
    def plan_for(options=None, spec=None, on_gpu=True, sm=90, **flags):
        monkeypatch.setattr(resolve, "_has_gpu", lambda: on_gpu)
        platform = Mock(wraps=resolve.current_platform, supports_fp8=lambda: sm >= 89)
        monkeypatch.setattr(resolve, "current_platform", platform)
        spec = {"speculator_options": options} | (spec or {})
        config = configure(target, draft, spec=spec, **flags)
        assert config.speculator_config.num_query_tokens == 4
        assert config.num_speculative_tokens == get_plan(config).max_drafts
        return get_plan(config)

    return plan_for


@pytest.mark.parametrize(
    ("options", "flags", "expected", "cause"),
    [
        ({}, {}, (True, True, "auto", 62), None),
        ({}, {"on_gpu": False}, (False, False, None, 3), "there is no GPU"),
        ({"verify_budget": "auto"}, {"on_gpu": False}, (True, True, "auto", 62), None),
        ({"verify_budget": 32}, {}, (True, True, 32, 32), None),
        ({"verify_budget": None}, {}, (True, True, None, 3), None),
        ({"token_trees": False}, {}, (True, False, "auto", 3), "says so"),
        (DRAFT_CHAINS, {}, (False, False, None, 3), "says so"),
        ({}, {"max_model_len": 60}, (True, True, "auto", 8), "max_model_len"),
        pytest.param(
            *({}, {"pipeline_parallel_size": 2}, (True, False, None, 3), "pipeline"),
            marks=pytest.mark.cpu_only,  # vLLM counts the GPUs.
        ),
        ({}, {"enable_lora": True}, (True, True, None, 3), "LoRA"),
        ({}, OFFLOADING, (True, True, "auto", 62), None),
        (
            {"verify_budget": 62},
            {"max_num_batched_tokens": 48, "max_num_seqs": 4},
            (True, True, 62, 23),
            "max_num_batched_tokens",
        ),
        (
            {"verify_budget": 62},
            {"long_prefill_token_threshold": 10},
            (True, True, 62, 9),
            "long_prefill_token_threshold",
        ),
    ],
)
def test_defaults_and_limits(plan_for, options, flags, expected, cause):
    plan = plan_for(options, **flags)
    got = plan.options.context_lookup, plan.options.token_trees
    assert (*got, plan.options.verify_budget, plan.max_drafts) == expected
    log = str(
        [*map(str, plan.describe(plan.max_drafts, plan.causes.get("token_trees")))]
    )
    assert cause in log if cause else "since" not in log


@pytest.mark.parametrize(
    "tuning",
    [{"draft_sample_method": "probabilistic"}, {"rejection_sample_method": "block"}],
)
def test_stocks_own_tuning_keeps_chains(plan_for, tuning):
    plan = plan_for(spec=tuning)
    assert plan.options == replace(plan.options, **DRAFT_CHAINS)
    assert all(next(iter(tuning)) in plan.causes[name] for name in DRAFT_CHAINS)


def test_the_drafts_format_follows_the_card(plan_for):
    cards = {}, {"sm": 80}, {"on_gpu": False}
    found = [plan_for(**card).options for card in cards]
    assert [(each.draft_weights, each.draft_head) for each in found] == [
        ("fp8", "shortlist"),
        ("original", "shortlist"),
        ("original", "full"),
    ]
    with pytest.raises(ValueError, match="This GPU has no FP8"):
        plan_for({"draft_weights": "fp8"}, sm=80)


def test_the_trained_block_limits_the_depth_and_not_the_budget(target, draft):
    options = LOOKUP | {"verify_budget": 20}
    spec = configure(target, draft, 9, spec={"speculator_options": options})
    assert (get_plan(spec).depth, spec.num_speculative_tokens) == (7, 20)
    assert spec.speculator_config.num_query_tokens == 8
    assert options == LOOKUP | {"verify_budget": 20}


@pytest.mark.parametrize(
    ("options", "spec", "message"),
    [
        (DRAFT_CHAINS | {"verify_budget": 9}, {}, "neither context_lookup nor token_"),
        (LOOKUP | {"verify_budget": 2}, {}, "below num_speculative_tokens"),
        (LOOKUP | {"verify_budget": 9}, {"enable_adaptive_verification": True}, "adap"),
        (LOOKUP, {"draft_sample_method": "probabilistic"}, "needs draft_sample_method"),
        ({"verify_budget": "auto"}, {"rejection_sample_method": "block"}, "standard"),
        ({"verify_budget": "all"}, {}, "cannot have verify_budget='all'"),
        ({"draft_depth": 3}, {}, "draft_depth=3. The options are draft_weights, "),
        ({"draft_weights": "fp4"}, {}, "draft_weights='fp4'. Input should be 'auto'"),
        ({"draft_context": 0}, {}, "draft_context=0. Input should be greater than"),
        ({"time_steps": "no"}, {}, "time_steps='no'. Input should be a valid boolean"),
    ],
)
def test_what_cannot_work_is_refused(plan_for, options, spec, message):
    with pytest.raises(ValueError, match=message):
        plan_for(options, spec)


@pytest.mark.parametrize(
    ("variables", "spec", "flags", "reason"),
    [
        ({"VLLM_BURST": "0"}, {}, {}, "VLLM_BURST is off"),
        ({"VLLM_BATCH_INVARIANT": "1"}, {}, {}, "VLLM_BATCH_INVARIANT is on"),
        (
            {},
            {"rejection_sample_method": "fly"},
            {},
            "rejection_sample_method is 'fly'",
        ),
        (
            {},
            {"prefill_skip_draft_verification": True},
            PRODUCER,
            "prefill_skip_draft_",
        ),
        (
            {},
            {"prefill_context_kv_only": True},
            PRODUCER,
            "prefill_context_kv_only is set",
        ),
        ({}, {}, {"load_format": "sharded_state"}, "load_format is 'sharded_state'"),
        (
            {},
            {
                "method": "suffix",
                "model": None,
                "suffix_decoding_corpus_tokens": 1 << 22,
            },
            {},
            "suffix_decoding_corpus_tokens is above",
        ),
        (
            {},
            {"method": "ngram", "model": None, "speculator_options": LOOKUP},
            {},
            "ngram needs token_trees, which is off as speculator_options says so",
        ),
    ],
)
def test_stock_serves_whatever_our_options_say(
    target, draft, monkeypatch, caplog, variables, spec, flags, reason
):
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    spec = dflash(draft, 3, speculator_options={"verify_budget": 20}) | spec
    config = EngineArgs(target, speculative_config=spec, **flags).create_engine_config()
    assert config.num_speculative_tokens == 3
    assert "burst" not in config.speculative_config.speculator_config.speculator_class
    assert caplog.text.count(f"vllm-burst is inactive, since {reason}") == 1


@pytest.mark.parametrize(
    ("method", "given", "lengths", "corpus_tokens"),
    [
        ("ngram", {}, (1, 16), 0),
        ("ngram_gpu", {"prompt_lookup_max": 4}, (1, 4), 0),
        ("ngram", {"prompt_lookup_min": 20}, (20, 20), 0),
        ("ngram", {"prompt_lookup_min": 2, "prompt_lookup_max": 5}, (2, 5), 0),
        ("suffix", {}, (1, 24), 1 << 20),
        ("suffix", {"suffix_decoding_max_cached_requests": 0}, (1, 24), 0),
    ],
)
def test_stocks_options_for_no_draft(target, method, given, lengths, corpus_tokens):
    given = given | {"speculator_options": {"verify_budget": "auto"}}
    spec = configure(target, None, method=method, spec=given)
    config = spec.speculator_config
    assert (config.match_lengths, config.corpus_tokens) == (lengths, corpus_tokens)
    assert config.speculator_class.endswith("RetrievalSpeculator")
    assert (get_plan(spec).max_drafts, config.num_lookahead_tokens) == (62, 0)


def test_several_mtp_layers_keep_their_depth(tmp_path, monkeypatch):
    """With a larger K, vLLM would have more of the layers draft."""
    monkeypatch.setattr(SpeculativeConfig, "num_mtp_modules", lambda _: 3)
    given = {"speculator_options": {"verify_budget": "auto"}}
    spec = configure(MiMo(tmp_path).served_folder(), None, 1, "mtp", given)
    assert get_plan(spec).causes["token_trees"] == "the target has several MTP layers"
    assert not spec.use_multi_module_mtp()


def test_sparse_latent_attention_is_never_sized_for_trees(tmp_path):
    given = {"speculator_options": {"verify_budget": "auto"}}
    target = tiny.edit(DeepSeek(tmp_path).folder, {"index_topk": 64})
    spec = configure(target, None, 3, "mtp", given)
    assert "latent attention is sparse" in get_plan(spec).causes["token_trees"]
    assert spec.num_speculative_tokens == 3


def test_a_method_that_is_not_ours_goes_to_stock_by_name(target, monkeypatch):
    stock = "vllm.v1.worker.gpu.spec_decode.ngram.config.NgramSpeculatorConfig"
    flags = EngineArgs(target, spec_method="ngram", spec_tokens=3)
    monkeypatch.setitem(speculator_config._CONFIG_BY_METHOD, "ngram", stock)
    spec = flags.create_engine_config().speculative_config
    assert why_stock(spec) == "only vLLM has ngram"


def test_an_option_of_a_later_release_goes_to_stock_by_name(target, draft):
    assert resolve.HONOURED_FIELDS.issubset(f.name for f in fields(SpeculativeConfig))

    @dataclass
    class Later:
        draft_sample_method: str = "greedy"
        rejection_sample_method: str = "standard"
        draft_beams: int = 1

    assert resolve._unknown_setting(Later()) is None
    assert resolve._unknown_setting(Later(draft_beams=2)) == "draft_beams is set"
    assert resolve._unknown_setting(Later("beam")) == "draft_sample_method is 'beam'"


def test_context_parallelism_is_judged_as_stock_judges_it(target, draft):
    spec = configure(target, draft)
    parallel = spec.target_parallel_config
    assert spec.speculator_config.pcp_unsupported_reason(parallel) is None


def test_graphs_that_differ_have_different_cache_keys(tmp_path):
    """A user who gives all three options makes the two configs otherwise alike."""
    folder = MiMo(tmp_path).served_folder()

    def config_of(options, **spec):
        spec |= dict(method="mtp", num_speculative_tokens=3, speculator_options=options)
        config = EngineArgs(folder, speculative_config=spec).create_engine_config()
        return config.speculative_config

    options = DRAFT_CHAINS | {"draft_weights": "fp8"}
    specs = [
        config_of(options),
        config_of(options, rejection_sample_method="fly"),
        config_of(options | {"draft_weights": "int8"}),
    ]
    assert find_plan(specs[0]) and why_stock(specs[1])
    assert len({hash_factors(spec.compile_factors()) for spec in specs}) == 3


@pytest.mark.parametrize(
    ("depth", "options", "flags", "beams", "cause"),
    [
        (3, {}, {}, 4, None),
        (3, {"draft_beams": 1}, {}, 1, None),
        (3, {"verify_budget": 8}, {}, 2, "verify_budget"),
        (2, {"verify_budget": None}, {}, 1, "verify_budget"),
        (17, {}, {}, 2, "verify_budget"),
        (1, {}, {}, 1, "is 1"),
        (3, {"token_trees": False}, {}, 1, None),
        pytest.param(
            *(3, {}, {"data_parallel_size": 2}, 1, "data parallelism"),
            marks=pytest.mark.cpu_only,
        ),
    ],
)
def test_beams_fit_in_the_cache_that_the_scheduler_reserves(
    target, monkeypatch, depth, options, flags, beams, cause
):
    monkeypatch.setattr(resolve, "_has_gpu", lambda: True)
    spec = {"speculator_options": options}
    config = configure(target, target, depth, "draft_model", spec, **flags)
    plan = get_plan(config)
    assert plan.options.draft_beams == beams
    assert config.speculator_config.num_lookahead_tokens == 1 + beams * (depth - 1)
    given = plan.causes.get("draft_beams")
    assert cause in given if cause else given is None
