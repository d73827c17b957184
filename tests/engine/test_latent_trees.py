"""Trees on latent attention (MLA) give transformers' text."""

from collections import Counter
from copy import copy

import pytest
import torch

from tests.support import DEVICE, hybrids, tiny
from tests.support.engines import (
    DEFAULTS,
    NO_DRAFT,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.families import PUBLIC_LATENTS, deepseek_v3
from tests.support.oracle import Oracle
from tests.support.requests import seeded
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.platforms.portable.latent import PortableMLAImpl
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import latent

DEPTH = 4
SMALL = dict(
    skip_tokenizer_init=True,
    enable_prefix_caching=True,
    block_size=16,
    max_num_batched_tokens=224,
    graphs=True,
)
PUBLIC = PUBLIC_LATENTS | dict(first_k_dense_replace=tiny.DEPTH)


def save_target(folder, **changes):
    torch.manual_seed(2)
    folder = tiny.save(deepseek_v3(**tiny.WIDE | changes), folder)
    tiny.rewrite(folder, tiny.four_likely)
    return folder


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def draft(predictable_pair):
    return predictable_pair[1]


def count_strays(oracle, outputs):
    """Count the tokens that transformers would not choose in fp32."""
    return sum(
        ours != theirs
        for output, reply in zip(outputs, replies(outputs), strict=True)
        for ours, theirs in zip(
            reply, oracle.greedy(output.prompt_token_ids, reply), strict=True
        )
    )


@torch.no_grad()
def logprob_error(oracle, outputs):
    """Give the mean distance from transformers' logprobs in fp32."""
    errors = []
    for output, reply in zip(outputs, replies(outputs), strict=True):
        text = torch.tensor([[*output.prompt_token_ids, *reply[:-1]]])
        rows = oracle.target(text).logits[0, -len(reply) :].log_softmax(1)
        for row, place in zip(rows, output.outputs[0].logprobs, strict=True):
            errors += [entry.logprob - row[token] for token, entry in place.items()]
    return float(torch.stack(errors).abs().mean())


@pytest.fixture
def kinds_of_step(monkeypatch):
    """Counts our kernel's steps whose rows are uneven, or beside a long prefill."""
    kinds, build = Counter(), latent.TreeLatentBuilder.build

    def watch(builder, *args):
        metadata = build(builder, *args)
        if isinstance(metadata.decode, latent.TreeDecodeMetadata):
            rows = metadata.query_start_loc[: metadata.num_decodes + 1].diff()
            kinds["uneven"] += len(rows[rows > 1].unique()) > 1
            kinds["beside a prefill"] += metadata.num_prefills > 0
        return metadata

    monkeypatch.setattr(latent.TreeLatentBuilder, "build", watch)
    return kinds


@pytest.mark.cpu_only  # No backend has MLA in fp32 on a GPU.
@pytest.mark.parametrize("budget", ["auto", 20])
def test_text_with_prefills_cache_hits_and_preemption(
    target, draft, budget, kinds_of_step
):
    spec = dflash(draft, DEPTH, speculator_options={"verify_budget": budget})
    prompts = tiny.prompts(30, 1, 60, 180, 190, 9)
    with engine(target, spec, num_gpu_blocks_override=44, **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        llm.collective_rpc("count_replays")
        [replays] = llm.collective_rpc("take_replays")
        kinds_of_step.clear()
        outputs = generate(llm, prompts, greedy(40))
        assert counter(llm, "num_preemptions") > 0
        # The first two fill a step, so the third is prefilled beside a tree.
        late, lengths = tiny.prompts(10, 214, 150, seed=1), (12, 1, 4)
        outputs += generate(llm, late, [greedy(length) for length in lengths])
        assert kinds_of_step["beside a prefill"]
        assert kinds_of_step["uneven"] or budget != "auto"
        assert replays["target"] and read_acceptance(llm).tokens_a_step > 1.5
        # The second turn finds the first's accepted paths in the prefix cache.
        outputs += generate(llm, prompts[:1], greedy(40))
        outputs += generate(llm, [prompts[0] + replies(outputs)[0]], greedy(8))
        assert outputs[-1].num_cached_tokens == 64
        # A prompt of a tree's length precedes a single row, in a step with no drafts.
        kinds_of_step.clear()
        [drafts] = llm.collective_rpc("max_drafts")
        outputs += generate(llm, tiny.prompts(drafts + 1, 1, 130, seed=2), greedy(1))
        assert kinds_of_step["beside a prefill"] == 1
        for length, is_replayed in (128, budget == "auto"), (129, False):
            replays.clear()
            outputs += generate(llm, tiny.prompts(length, seed=length), greedy(1))
            assert replays["target"] == is_replayed
    assert count_strays(Oracle(target), outputs) == 0


@pytest.mark.cpu_only
def test_an_fp8_cache_gives_plain_decodings_text(target, draft):
    """A prefill reads its own rows before they are rounded, so each has one token."""
    options, prompts = SMALL | dict(kv_cache_dtype="fp8"), tiny.prompts(1, 1)
    with engine(target, None, NO_DRAFT, **options) as llm:
        plain = generate(llm, prompts, greedy(24))
    with engine(target, dflash(draft, DEPTH), **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        assert replies(generate(llm, prompts, greedy(24))) == replies(plain)
        assert read_acceptance(llm).tokens_a_step > 1.5
    assert count_strays(Oracle(target), plain) < 12


@pytest.mark.cpu_only
def test_an_unknown_kind_of_layer_gets_chains(target, draft, monkeypatch, caplog):
    class Subclass(PortableMLAImpl):
        pass

    monkeypatch.setattr("vllm.platforms.portable.latent.PortableMLAImpl", Subclass)
    with engine(target, dflash(draft, DEPTH), **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [False]
        outputs = generate(llm, tiny.prompts(20, 3), greedy(12))
        compilation = llm.llm_engine.vllm_config.compilation_config
        layer = compilation.static_forward_context["model.layers.0.self_attn.attn"]
        for name, value, cause in [
            ("use_sparse", True, "is sparse"),
            ("sliding_window", 8, "has a window"),
            ("non_causal_multi_token_decode", True, "attends both ways"),
            ("qk_rope_head_dim", 0, "has latents of 32 and 0"),
            ("kv_cache_dtype", "fp8_ds_mla", "has a fp8_ds_mla cache"),
            ("__class__", type("Compressed", (type(layer),), {}), "is Compressed"),
        ]:
            changed = copy(layer)
            setattr(changed, name, value)
            assert cause in latent.TreeLatentAttention.why_not(changed, DEVICE)
    assert "token_trees: off, since the attention backend is" in caplog.text
    assert count_strays(Oracle(target), outputs) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        dict(compilation_config={"cudagraph_capture_sizes": [8, 64, 256]}),
        dict(attention_backend="TRITON_MLA"),
        dict(kv_cache_dtype="fp8"),
    ],
    ids=["compiled", "Triton", "FP8 cache"],
)
def test_trees_in_cuda_graphs_stray_no_more_than_plain_decoding(flags, tmp_path):
    target = save_target(tmp_path / "target", **PUBLIC)
    draft = tiny.save_draft(tmp_path / "draft", **hybrids.LONG)
    options = dict(
        flags,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_batched_tokens=256,
    )
    oracle, prompts = Oracle(target), tiny.prompts(70, 1, 300, 20, 9, 600)

    def measure(llm):
        """Logprobs show a wrong mask best. Without them, the GPU allots the rows."""
        strays = count_strays(oracle, generate(llm, prompts, greedy(100)))
        params = [seeded(seed, 60, temperature=2, logprobs=2) for seed in range(6)]
        return strays, logprob_error(oracle, generate(llm, prompts, params))

    eager = options | dict(compilation_config={"mode": 0}, enforce_eager=True)
    with engine(target, None, NO_DRAFT, **eager) as llm:
        plain_strays, plain_error = measure(llm)
    # The lookup would predict this repetitive text along a tree's first branch.
    spec = dflash(draft, speculator_options=DEFAULTS | {"context_lookup": False})
    with engine(target, spec, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        llm.collective_rpc("count_replays")
        strays, error = measure(llm)
        [replays] = llm.collective_rpc("take_replays")
        tokens_a_step = read_acceptance(llm).tokens_a_step
    print(f"Off: {strays} by {error:.3f}, plain {plain_strays} by {plain_error:.3f}.")
    assert replays["target"] > 20 and tokens_a_step > 1.3
    # The allowance is four standard deviations of the difference of two counts.
    assert strays <= plain_strays + 4 * (strays + plain_strays + 1) ** 0.5
    assert error < 1.5 * plain_error
