"""Every draft equals the authors' own, whatever the scheduler did before it.

A random draft is never accepted, so these engines accept by synthetic rates.
"""

import pytest
import torch

from tests.support import relative_error, tiny
from tests.support.engines import (
    ON_GPU,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    record,
)
from tests.support.oracle import Oracle

TOLERANCE = 2e-2 if ON_GPU else 1e-4
SYNTHETIC = dict(rejection_sample_method="synthetic", synthetic_acceptance_length=3.0)
WINDOWED = dict(
    use_sliding_window=True,
    sliding_window=16,
    layer_types=["sliding_attention", "full_attention"],
)


def tiny_engine(target, draft, drafts=7, **options):
    spec = dflash(draft, drafts, **SYNTHETIC)
    return engine(target, spec, skip_tokenizer_init=True, **options)


def check(llm, oracle, run, eager=True, limit=256):
    outputs, drafted = record(llm, run, eager)
    # At the length limit a block is cut short, and the oracle's is not.
    drafted = [(text, d) for text, d in drafted if d.anchor + len(d.tokens) < limit]
    assert len(drafted) >= 3 * len(outputs)
    for text, draft in drafted:
        expected = oracle.draft_logits(text, draft.anchor, len(draft.tokens))
        if draft.logits is not None:
            assert relative_error(draft.logits, expected) < TOLERANCE, draft.anchor
        chosen = expected.gather(1, torch.tensor(draft.tokens)[:, None])[:, 0]
        assert (expected.amax(1) - chosen).max() < 4 * TOLERANCE, draft.anchor
    return outputs, [draft for _, draft in drafted]


def staggered(llm, prompts, tokens=20):
    """A request joins every other step, and each leaves at its own time."""
    core, waiting, finished = llm.llm_engine, list(enumerate(prompts)), []
    while waiting or core.has_unfinished_requests():
        if waiting:
            index, prompt = waiting.pop(0)
            params = greedy(tokens + 5 * (index % 3))
            core.add_request(f"r{index}", {"prompt_token_ids": prompt}, params)
        for _ in range(2):
            finished += [output for output in core.step() if output.finished]
    return finished


@pytest.fixture(scope="class", params=[True, False], ids=["async", "sync"])
def llm(target, draft, request):
    with tiny_engine(
        target,
        draft,
        async_scheduling=request.param,
        max_num_batched_tokens=72,
        num_gpu_blocks_override=20,
        block_size=16,
    ) as llm:
        yield llm


@pytest.fixture(scope="class")
def oracle(target, draft):
    return Oracle(target, draft)


class TestScheduling:
    def test_chunked_prefill(self, llm, oracle):
        prompts = tiny.prompts(170, 1, 33, seed=1)
        check(llm, oracle, lambda: generate(llm, prompts, greedy(16)))

    def test_prefix_cache_hit(self, llm, oracle):
        prompts = tiny.prompts(70, seed=2)
        generate(llm, prompts, greedy(4))
        outputs, _ = check(llm, oracle, lambda: generate(llm, prompts, greedy(16)))
        assert outputs[0].num_cached_tokens >= 48

    def test_preemption(self, llm, oracle):
        before, prompts = (
            counter(llm, "num_preemptions"),
            tiny.prompts(*[60] * 4, seed=3),
        )
        check(llm, oracle, lambda: generate(llm, prompts, greedy(40)))
        assert counter(llm, "num_preemptions") > before

    def test_staggered_requests(self, llm, oracle):
        prompts = tiny.prompts(5, 17, 32, 2, 9, seed=4)
        check(llm, oracle, lambda: staggered(llm, prompts))

    def test_up_to_the_length_limit(self, llm, oracle):
        prompts = tiny.prompts(230, seed=5)
        outputs, _ = check(llm, oracle, lambda: generate(llm, prompts, greedy(26)))
        assert len(outputs[0].outputs[0].token_ids) == 26


@pytest.mark.parametrize(
    ("changes", "drafts"),
    [
        (WINDOWED, 7),
        (dict(attention_bias=True, num_key_value_heads=1, head_dim=32), 4),
        (dict(output_multiplier=0.5, final_logit_softcapping=2.0), 1),
        (dict(dflash_config={"mask_token_id": 511, "target_layer_ids": [1, 3]}), 7),
    ],
    ids=[
        "sliding window",
        "bias and other pages",
        "scaled logits",
        "last layer tapped",
    ],
)
def test_kinds_of_draft(target, tmp_path, changes, drafts):
    draft, prompts = tiny.save_draft(tmp_path, **changes), tiny.prompts(40, 7)
    options = {} if drafts > 1 else {"synthetic_acceptance_length": 1.5}
    spec = dflash(draft, drafts, **SYNTHETIC | options)
    with engine(target, spec, skip_tokenizer_init=True) as llm:
        check(llm, Oracle(target, draft), lambda: generate(llm, prompts, greedy(24)))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_tensor_parallel(target, draft, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    prompts = tiny.prompts(40, 7)
    with tiny_engine(target, draft, tensor_parallel_size=2) as llm:
        assert len(llm.collective_rpc("live_classes")) == 2
        check(llm, Oracle(target, draft), lambda: generate(llm, prompts, greedy(16)))


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, WINDOWED], ids=["full", "sliding window"])
def test_compiled_graphs_draft_like_eager(target, tmp_path, changes):
    draft, prompts = tiny.save_draft(tmp_path, **changes), tiny.prompts(5, 70, 32, 2, 9)
    oracle, sizes = Oracle(target, draft), {"cudagraph_capture_sizes": [8, 32, 64]}
    with tiny_engine(target, draft, compilation_config=sizes) as llm:
        for eager in (False, True):
            _, drafts = check(llm, oracle, lambda: staggered(llm, prompts, 64), eager)
            assert all((draft.logits is not None) == eager for draft in drafts)


@pytest.mark.gpu
def test_an_fp8_cache_changes_the_drafts_only_by_its_rounding(target, draft):
    oracle, prompts = Oracle(target, draft), tiny.prompts(40, 7)
    with tiny_engine(target, draft, dtype="bfloat16", kv_cache_dtype="fp8") as llm:
        _, drafted = record(llm, lambda: generate(llm, prompts, greedy(24)))
    errors = [
        relative_error(d.logits, oracle.draft_logits(text, d.anchor, 7))
        for text, d in drafted
    ]
    assert sum(errors) / len(errors) < 0.25
