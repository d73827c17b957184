"""Trees under vLLM's FlashInfer backend, with each card mocked and on a GPU."""

from functools import partial
from itertools import chain

import pytest
import torch

pytest.importorskip("flashinfer")

from tests.support import flashinfer, hybrids, tiny
from tests.support.drafts import SYNTHETIC, WINDOWED, check, staggered
from tests.support.eagle import Eagle3
from tests.support.engines import (
    DEFAULTS,
    EXACT,
    ON_GPU,
    OURS,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.families import PUBLIC_LATENTS, deepseek_v3
from tests.support.feature_drafts import Standalone, check_passes, record_passes
from tests.support.oracle import Oracle
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.warmup.attention_warmup import mixed_batch_attention_warmup
from vllm.v1.attention.backend import AttentionType
from vllm.v1.worker.gpu.spec_decode.burst import graphs
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import attention, latent

SMALL = dict(skip_tokenizer_init=True, max_model_len=208, max_num_batched_tokens=192)
UNROUNDED = DEFAULTS | {"draft_weights": "original"}
NO_TUNING = {"enable_flashinfer_autotune": False}
LONG_PREFILL = 70
TREES, BLOCKS = "TreeFlashInferBackend", "BlockFlashInferBackend"


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    for module in attention, graphs:
        monkeypatch.setattr(module, "MAX_PREFILL_ROWS", LONG_PREFILL - 1)
    with flashinfer.watched(monkeypatch):
        yield


def serve(llm):
    """Short and long prefills meet trees, and then decodes that have just lost theirs.

    The host's lengths are too high in the first step with no drafts.
    """
    core, finished = llm.llm_engine, []
    budget = core.engine_core.engine_core.scheduler.budget_controller
    # vLLM puts a prefill that is as long as a whole tree before the decodes.
    whole_tree = llm.collective_rpc("max_drafts")[0] + 1
    arrivals = {0: [9], 2: [20], 4: [5, 90], 7: [whole_tree, 80], 10: [75]}
    step = 0
    while step < 11 or core.has_unfinished_requests():
        for prompt in tiny.prompts(*arrivals.get(step, ()), seed=step):
            name, tokens = f"r{step}.{len(prompt)}", 48 if step < 3 else 12
            core.add_request(name, {"prompt_token_ids": prompt}, greedy(tokens))
        with pytest.MonkeyPatch.context() as patch:
            if budget:
                drafts = 0 if step in (6, 9, 10, 13, 14) else whole_tree - 1
                patch.setattr(budget, "num_drafts", lambda _, drafts=drafts: drafts)
            finished += [output for output in core.step() if output.finished]
        step += 1
    assert len(finished) == 7 and read_acceptance(llm).tokens_a_step > 1.2
    return finished


def agreement(outputs, choose):
    """Give the share of tokens that `choose` has too, given the text before each."""
    same = [
        torch.tensor(choose(output.prompt_token_ids, reply)) == torch.tensor(reply)
        for output, reply in zip(outputs, replies(outputs), strict=True)
    ]
    return float(torch.cat(same).float().mean())


@torch.no_grad()
def regret(outputs, oracle):
    """Sum how far the logit of each token in fp32 falls short of the highest."""
    total = 0
    for output, reply in zip(outputs, replies(outputs), strict=True):
        text = torch.tensor([[*output.prompt_token_ids, *reply[:-1]]])
        logits = oracle.target(text).logits[0, -len(reply) :]
        total += (logits.amax(1) - logits[range(len(reply)), reply]).sum()
    return float(total)


def by_prefill(llm, prompt, reply):
    """FlashInfer scores the whole text, rounding its cache as the engine does."""
    text = [*prompt, *reply] + [0] * LONG_PREFILL
    [output] = generate(llm, [text], greedy(1, prompt_logprobs=1))
    places = output.prompt_logprobs[len(prompt) :][: len(reply)]
    return [min(place, key=lambda token: place[token].rank) for place in places]


def backends(worker):
    groups = chain(*worker.model_runner.attn_groups)
    return {group.backend.__name__ for group in groups}


def start(target, spec, live=OURS, **options):
    return engine(target, spec, live, graphs=True, **SMALL | options)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("card", "layout", "kernels"),
    [
        ("B200", "LBHNC", {"TRT-LLM prefill", "TRT-LLM decode"}),
        ("RTX 5090", "LBNHC", {"planned prefill", "XQA"}),
        ("A100", "LBHNC", {"planned prefill"}),
    ],
)
def test_an_fp8_cache_on_each_card(
    predictable_pair, monkeypatch, card, layout, kernels
):
    flashinfer.pretend(monkeypatch, card)
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    target, draft = predictable_pair
    with start(target, dflash(draft, 3), kv_cache_dtype="fp8") as llm:
        assert llm.collective_rpc(backends) == [{TREES, BLOCKS}]
        llm.collective_rpc("count_replays")
        flashinfer.CALLS.clear()
        outputs = serve(llm)
        assert set(flashinfer.CALLS) == kernels
        assert min(llm.collective_rpc("take_replays")[0].values()) > 5
        assert agreement(outputs, partial(by_prefill, llm)) == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("card", "kind", "budget"), [("A100", Eagle3, 9), ("RTX 5090", Standalone, "auto")]
)
def test_drafts_of_one_token_a_pass(
    predictable_pair, monkeypatch, tmp_path, card, kind, budget
):
    flashinfer.pretend(monkeypatch, card)
    target, draft = predictable_pair[0], kind(predictable_pair[0], tmp_path)
    spec = draft.spec(speculator_options=UNROUNDED | {"verify_budget": budget})
    with start(target, spec, draft.live) as llm:
        assert llm.collective_rpc(backends) == [{TREES}]
        [drafted] = llm.collective_rpc(record_passes)
        outputs = serve(llm)
    assert agreement(outputs, Oracle(target).greedy) == 1
    assert check_passes(draft, outputs, drafted, 5e-3) >= 5


@pytest.mark.cpu_only
def test_a_hybrid_whose_blocks_are_split(predictable_pair, monkeypatch, tmp_path):
    """The engine has no graphs, and begins with vLLM's warm-up of FlashInfer."""
    flashinfer.pretend(monkeypatch, "B200")
    target, spec = hybrids.save(hybrids.qwen3_next, tmp_path), predictable_pair[1]
    options = SMALL | dict(block_size=96, enable_prefix_caching=False)
    with engine(target, dflash(spec, 3), **options) as llm:
        llm.collective_rpc(mixed_batch_attention_warmup)
        assert flashinfer.CALLS["TRT-LLM prefill"]
        assert llm.collective_rpc(lambda w: min(w.model_runner.kernel_block_sizes)) == [
            32
        ]
        outputs = serve(llm)
    assert agreement(outputs, Oracle(target).greedy) == 1


@pytest.mark.cpu_only
def test_latent_attention_on_a_b200(predictable_pair, monkeypatch, tmp_path):
    flashinfer.pretend(monkeypatch, "B200")
    monkeypatch.setattr(graphs, "MAX_LATENT_ROWS", LONG_PREFILL - 1)
    monkeypatch.setattr(
        latent.TreeLatentBuilder, "reorder_batch_threshold", LONG_PREFILL - 1
    )
    torch.manual_seed(2)
    shape = tiny.WIDE | PUBLIC_LATENTS | dict(first_k_dense_replace=tiny.DEPTH)
    target = tiny.save(deepseek_v3(**shape), tmp_path)
    tiny.rewrite(target, tiny.four_likely)
    with start(target, dflash(predictable_pair[1], 3), block_size=32) as llm:
        assert llm.collective_rpc(backends) == [{"TreeFlashInferMLABackend", BLOCKS}]
        flashinfer.CALLS.clear()
        outputs = serve(llm)
    assert set(flashinfer.CALLS) == {"TRT-LLM MLA"}
    assert agreement(outputs, Oracle(target).greedy) == 1


@pytest.mark.cpu_only
def test_other_caches_and_subclasses_get_chains():
    def why_not(cache="auto", **classes):
        impl = object.__new__(classes.get("impl", flashinfer.backend.FlashInferImpl))
        layer = object.__new__(Attention)
        vars(layer).update(
            attn_backend=classes.get("backend", flashinfer.backend.FlashInferBackend),
            attn_type=AttentionType.DECODER,
            impl=impl,
            kv_cache_dtype=cache,
            **dict.fromkeys(["head_size", "head_size_v"], 128),
            **dict.fromkeys(["_q_scale", "_k_scale", "_v_scale"], torch.ones(())),
        )
        return attention.TreeAttention.why_not(layer, torch.device("cuda"))

    assert why_not() is why_not("fp8") is None
    for cache in "nvfp4", "fp8_e5m2":
        assert f"has a {cache} cache" in why_not(cache)
    for kind, name in ("backend", "FlashInferBackend"), ("impl", "FlashInferImpl"):
        subclass = type(name, (getattr(flashinfer.backend, name),), {})
        assert "backend is FLASHINFER" in why_not(**{kind: subclass})


def fuses_writes(worker):
    attentions = worker.model_runner.speculator.model.model.attentions
    return all(attention.fuses_write for attention in attentions)


def test_a_block_draft_keeps_its_bound_and_fused_writes(target, monkeypatch, tmp_path):
    """Its first layer is causal in a window, and its second attends both ways."""
    if not ON_GPU:
        flashinfer.pretend(monkeypatch, "A100", only_blocks=True)
    draft = tiny.save_draft(tmp_path, **WINDOWED)
    spec = dflash(draft, attention_backend="FLASHINFER", **SYNTHETIC)
    spec["speculator_options"] = EXACT | {"draft_context": 64}
    oracle, prompts = Oracle(target, draft), tiny.prompts(150, 9, 80)
    oracle.dropped = lambda length: range(16, 16 + (length - 80) // 16 * 16)
    with start(target, spec, block_size=16) as llm:
        assert BLOCKS in llm.collective_rpc(backends)[0]
        assert llm.collective_rpc(fuses_writes) == [True]
        llm.collective_rpc("count_replays")
        check(llm, oracle, lambda: staggered(llm, prompts, 12), eager=False)
        assert llm.collective_rpc("take_replays")[0]["draft"] > 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cache", "has_xqa", "layout"), [("auto", True, "LBNHC"), ("fp8", False, "LBHNC")]
)
def test_on_a_gpu(predictable_pair, monkeypatch, tmp_path, cache, has_xqa, layout):
    """With XQA a Hopper decodes as an RTX 5090 does, and without it as an RTX 4090.

    The target has no window, for which FlashInfer would compile each kernel again.
    """
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    target = tiny.save_target(tmp_path, **tiny.WIDE)
    tiny.rewrite(target, tiny.four_likely)
    spec = dflash(predictable_pair[1], 3, attention_backend="FLASHINFER")
    backend = {"backend": "FLASHINFER", "use_trtllm_attention": has_xqa and None}
    options = dict(dtype="bfloat16", kv_cache_dtype=cache, attention_config=backend)
    options |= dict(compilation_config={}, kernel_config=NO_TUNING)
    with start(target, spec, **options) as llm:
        assert llm.collective_rpc(backends) == [{TREES, BLOCKS}]
        llm.collective_rpc("count_replays")
        outputs = serve(llm)
        assert min(llm.collective_rpc("take_replays")[0].values()) > 5
        # On a CPU, rounding gives up to 1 in bf16 and 5 in FP8, and a chain's mask 27.
        assert regret(outputs, Oracle(target)) < (4 if cache == "auto" else 12)
        llm.collective_rpc("forbid_synchronization")
        generate(llm, tiny.prompts(5, 90), greedy(12))
