"""Trees from drafts that make one token a pass: MTP, EAGLE and `draft_model`."""

from itertools import cycle
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support import families, hybrids, tiny
from tests.support.drafts import regret
from tests.support.eagle import Eagle, Eagle3
from tests.support.engines import (
    DEFAULTS,
    NO_DRAFT,
    cheap,
    counter,
    engine,
    generate,
    greedy,
    mtp,
    our_mtp,
    replies,
)
from tests.support.feature_drafts import (
    DenseMiMo,
    Standalone,
    beams_of,
    check_passes,
    passes_of,
    predictable,
    record_passes,
)
from tests.support.requests import seeded
from vllm.config.burst.plan import get_plan
from vllm.platforms.portable.attention import PortableAttentionBuilder
from vllm.v1.core.sched.burst import controller
from vllm.v1.core.sched.burst.pass_scheduler import PassController
from vllm.v1.worker.gpu.spec_decode.burst.drafting import beam_search, pass_count
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import TreeAttention

SMALL = dict(skip_tokenizer_init=True, max_model_len=208, max_num_batched_tokens=64)
# A draft in 8 bits could not be compared with its oracle.
UNROUNDED = DEFAULTS | {"draft_weights": "original"}
# The longest prompt's chunks share their steps with the others' trees.
PROMPTS = tiny.prompts(50, 1, 55, 120, 20)
PARAMS = [
    greedy(24),
    seeded(1, 16),
    seeded(2, 20, temperature=1.5, top_k=3, top_p=0.9),
    greedy(12),
    seeded(3, 4, frequency_penalty=0.5, logprobs=1),
]


@pytest.fixture(autouse=True)
def beams_for_three_requests(monkeypatch):
    monkeypatch.setattr(beam_search, "MAX_REQUESTS", 3)


def serve(llm, oracle, tolerance=5e-3, beams=(1, 4)):
    """Give the replies, once every draft made on the way has been checked.

    Under the auto budget, the number of passes changes from step to step. A batch of
    more than three requests has only its chains.
    """
    assert llm.collective_rpc("has_trees") == [True]
    llm.collective_rpc("count_replays")
    [drafted] = llm.collective_rpc(record_passes)
    plan = get_plan(llm.llm_engine.vllm_config.speculative_config)
    counts = [min(count, plan.depth) for count in (3, 1, 3, 2, 2, 1, 1, 3)]
    with patch.object(PassController, "num_passes", side_effect=cycle(counts)):
        outputs = generate(llm, PROMPTS, PARAMS)
    expected = set(counts) if plan.has_auto_budget else {plan.depth}
    assert {passes_of(each[-1]) for each in drafted} == expected
    if plan.depth > 1:
        assert {beams_of(each[-1]) for each in drafted} - {0} == set(beams)
    assert check_passes(oracle, outputs, drafted, tolerance) >= 5
    assert llm.collective_rpc("take_replays")[0]["draft"] > 0
    return replies(outputs)


def plain(folder, **options):
    with engine(folder, None, NO_DRAFT, **options) as llm:
        return replies(generate(llm, PROMPTS, PARAMS))


@pytest.fixture(scope="module")
def mimo(tmp_path_factory):
    return predictable(DenseMiMo(tmp_path_factory.mktemp("mimo")))


@pytest.fixture(scope="module")
def mimo_replies(mimo):
    return plain(mimo.served_folder(), **SMALL)


@pytest.mark.cpu_only  # FlashAttention has no fp32.
@pytest.mark.parametrize(("depth", "budget"), [(3, "auto"), (1, "auto"), (2, 9)])
def test_mtp_on_plain_attention(mimo, mimo_replies, depth, budget):
    spec = mtp(depth, speculator_options=UNROUNDED | {"verify_budget": budget})
    options = SMALL | dict(kernel_config={"enable_jit_warmup": depth == 1})
    with engine(
        mimo.served_folder(), spec, our_mtp(mimo), graphs=True, **options
    ) as llm:
        assert llm.llm_engine.vllm_config.num_lookahead_tokens == 4 * depth - 3
        assert serve(llm, mimo) == mimo_replies
        [managers] = llm.collective_rpc(later_pass_graphs)
        assert list(map(bool, managers)) == [depth > 1] * 2


@pytest.mark.cpu_only
@pytest.mark.parametrize("in_place", [True, False], ids=["one graph", "host metadata"])
def test_the_budget_drops_passes_that_take_too_long(
    mimo, mimo_replies, in_place, monkeypatch
):
    """By this clock, each later pass takes twice as long as the rest of a step."""
    name = "supports_draft_decode_metadata_update"
    monkeypatch.setattr(PortableAttentionBuilder, name, in_place)
    monkeypatch.setattr("vllm.v1.core.sched.burst.budget.ROUND_STEPS", 8)
    spec = mtp(speculator_options=UNROUNDED | {"draft_beams": 2 if in_place else 1})
    with engine(mimo.served_folder(), spec, our_mtp(mimo), graphs=True, **SMALL) as llm:
        [drafted], [runner] = map(llm.collective_rpc, (record_passes, runner_of))
        now, speculator = [1.0], runner.speculator
        assert speculator.supports_decode_metadata_update == in_place

        def slowed(call, seconds):
            def run(*args, **named):
                now[0] += seconds
                return call(*args, **named)

            return run

        runner.sample = slowed(runner.sample, 0.01)
        speculator._pass = slowed(speculator._pass, 0.02)
        speculator._run_beams = slowed(speculator._run_beams, 0.02)
        clock = SimpleNamespace(perf_counter=lambda: now[0])
        with (
            patch.object(controller, "time", clock),
            patch.object(pass_count, "time", clock),
        ):
            outputs = generate(llm, PROMPTS[:1], greedy(100))
        assert replies(outputs)[0][:24] == mimo_replies[0]
        check_passes(mimo, outputs, drafted, 5e-3)
        counts = [passes_of(each[-1]) for each in drafted]
        assert counts[0] == 3 and median(counts[-15:]) == 1


@pytest.mark.cpu_only
def test_beams_without_graphs_up_to_the_length_limit(mimo):
    """Near the limit the cache has no room for beams, so the passes follow a chain."""
    prompts, spec = tiny.prompts(180), mtp(5, speculator_options=UNROUNDED)
    with engine(mimo.served_folder(), spec, our_mtp(mimo), **SMALL) as llm:
        [drafted] = llm.collective_rpc(record_passes)
        outputs = generate(llm, prompts, greedy(28))
    [reply] = replies(outputs)
    assert len(reply) == 28 and reply == mimo.oracle.greedy(prompts[0], reply)
    within = [each for each in drafted if each[1] + 4 <= SMALL["max_model_len"]]
    check_passes(mimo, outputs, within, 5e-3)
    beams = [beams_of(each[-1]) for each in drafted]
    assert (beams[0], beams[-1]) == (4, 1)


def runner_of(worker):
    return worker.model_runner


def later_pass_graphs(worker):
    """Give the replays of the chain's graphs, and of the beams'."""
    speculator = worker.model_runner.speculator
    managers = speculator.decode_cudagraph_manager, speculator.beam_cudagraph_manager
    return [sum(g.replays for g in m.graphs.values()) if m else 0 for m in managers]


@pytest.mark.cpu_only  # vLLM's recurrent layers have no fp32 on a GPU.
def test_mtp_on_a_hybrid_under_preemption(tmp_path):
    family = predictable(families.Qwen(tmp_path))
    options = SMALL | family.engine_options
    options |= dict(enable_prefix_caching=True, block_size=64)
    expected = plain(family.folder, **options)
    spec = mtp(speculator_options=UNROUNDED)
    options |= dict(num_gpu_blocks_override=13, graphs=True)
    with engine(family.folder, spec, our_mtp(family), **options) as llm:
        assert serve(llm, family, beams=[4]) == expected
        assert counter(llm, "num_preemptions") > 0


@pytest.mark.cpu_only  # No backend has MLA in fp32 on a GPU.
def test_mtp_on_latent_attention(tmp_path):
    family = predictable(families.DeepSeek(tmp_path))
    options, spec = SMALL | family.engine_options, mtp(speculator_options=UNROUNDED)
    expected = plain(family.folder, **options)
    with engine(family.folder, spec, our_mtp(family), graphs=True, **options) as llm:
        assert serve(llm, family) == expected


@pytest.fixture(scope="module")
def windowed_replies(predictable_pair):
    return plain(predictable_pair[0], **SMALL)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("kind", "head"), [(Eagle, "full"), (Eagle3, "shortlist")])
def test_eagle(predictable_pair, windowed_replies, kind, head, tmp_path):
    target, draft = predictable_pair[0], kind(predictable_pair[0], tmp_path)
    spec = draft.spec(speculator_options=UNROUNDED | {"draft_head": head})
    with engine(target, spec, draft.live, graphs=True, **SMALL) as llm:
        assert llm.collective_rpc("draft_formats") == [("original", head)]
        assert serve(llm, draft) == windowed_replies


@pytest.mark.cpu_only
@pytest.mark.parametrize(("depth", "budget"), [(3, "auto"), (1, 9)])
def test_a_draft_model(predictable_pair, windowed_replies, depth, budget, tmp_path):
    target, draft = predictable_pair[0], Standalone(predictable_pair[0], tmp_path)
    spec = draft.spec(depth, speculator_options=UNROUNDED | {"verify_budget": budget})
    options = SMALL | dict(kernel_config={"enable_jit_warmup": depth == 3})
    with engine(target, spec, draft.live, graphs=True, **options) as llm:
        assert serve(llm, draft) == windowed_replies
        assert any(*llm.collective_rpc(first_pass_graphs))


def first_pass_graphs(worker):
    graphs = worker.model_runner.speculator.prefill_cudagraph_manager.graphs
    return [graph.replays for graph in graphs.values()]


@pytest.mark.parametrize("kind", [Eagle3, Standalone])
def test_a_sampled_chain_in_8_bits(predictable_pair, kind, tmp_path):
    target, draft = predictable_pair[0], kind(predictable_pair[0], tmp_path)
    spec = draft.spec(speculator_options=cheap(), draft_sample_method="probabilistic")
    with engine(target, spec, draft.live, **SMALL) as llm:
        assert llm.collective_rpc("draft_formats")[0][0] == "fp8"
        assert regret(llm, draft) < 0.4


@pytest.mark.cpu_only
def test_a_draft_whose_attention_is_not_ours_gives_chains(
    mimo, mimo_replies, monkeypatch, caplog
):
    def refuse_drafts(layer, device):
        return "the target's attention has sinks" if layer.is_draft_layer else None

    monkeypatch.setattr(TreeAttention, "why_not", staticmethod(refuse_drafts))
    with engine(
        mimo.served_folder(), mtp(), our_mtp(mimo), graphs=True, **SMALL
    ) as llm:
        assert llm.collective_rpc("max_drafts") == [3]
        assert replies(generate(llm, PROMPTS, PARAMS)) == mimo_replies
    assert "token_trees: off, since the draft's attention has sinks" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Eagle3, Standalone])
def test_compiled_and_with_no_wait_for_the_gpu(predictable_pair, kind, tmp_path):
    target, draft = predictable_pair[0], kind(predictable_pair[0], tmp_path)
    spec = draft.spec(speculator_options=UNROUNDED)
    with engine(target, spec, draft.live, compilation_config={}, **SMALL) as llm:
        check_on_a_gpu(llm, draft, draft.oracle)


class PublicDeepSeek(families.DeepSeek):
    """A GPU's backends take only the public sizes of latents.

    Every token takes both experts, so rounding flips no route. The routed scale is 1,
    since in fp16 vLLM's MTP layer applies it to only a part of its residual stream.
    """

    def whole_model(self):
        experts = dict(n_routed_experts=2, n_group=1, routed_scaling_factor=1.0)
        return families.deepseek_v3(**families.PUBLIC_LATENTS | experts)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [DenseMiMo, families.Qwen, PublicDeepSeek])
def test_mtp_compiled_and_with_no_wait_for_the_gpu(kind, tmp_path, monkeypatch):
    for key, value in hybrids.DELTA_NET.items():
        monkeypatch.setitem(families.QWEN, key, value)
    family = predictable(kind(tmp_path))
    options = SMALL | family.engine_options | dict(compilation_config={})
    if kind is families.Qwen:  # Its blocks would be longer than a step.
        options["enable_prefix_caching"] = False
        options |= dict(
            dtype="bfloat16", additional_config={"gdn_prefill_backend": "triton"}
        )
    spec = mtp(speculator_options=UNROUNDED)
    with engine(family.served_folder(), spec, our_mtp(family), **options) as llm:
        check_on_a_gpu(llm, family, family.oracle)


def check_on_a_gpu(llm, draft_oracle, oracle):
    """In 16 bits near-ties flip, and a misplaced row changes a score by about 9."""
    is_fp16 = llm.model_config.dtype == torch.float16
    ours = serve(llm, draft_oracle, tolerance=2.5 if is_fp16 else 5)
    expected = oracle.greedy(PROMPTS[0], ours[0])
    assert sum(a == b for a, b in zip(ours[0], expected, strict=True)) >= 20
    llm.collective_rpc(
        lambda worker: delattr(worker.model_runner.speculator, "propose")
    )
    llm.collective_rpc("forbid_synchronization")
    generate(llm, PROMPTS, PARAMS)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    loads = scheduler.budget_controller.budget.costs.values()
    assert 0 < min(time for costs in loads for time in costs.pass_samples) < 0.01
