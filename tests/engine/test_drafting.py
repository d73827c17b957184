"""Every draft equals the authors' own, whatever the scheduler did before it."""

import pytest

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, WINDOWED, check, staggered
from tests.support.engines import (
    counter,
    dflash,
    engine,
    generate,
    greedy,
)
from tests.support.oracle import Oracle

OTHER_PAGES = dict(attention_bias=True, num_key_value_heads=1, head_dim=32)


def tiny_engine(target, draft, drafts=7, **options):
    spec = dflash(draft, drafts, **SYNTHETIC)
    return engine(target, spec, skip_tokenizer_init=True, **options)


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
        (
            WINDOWED
            | dict(dflash_config={"mask_token_id": 511, "target_layer_ids": [1, 3]}),
            7,
        ),
        (OTHER_PAGES | dict(output_multiplier=0.5, final_logit_softcapping=2.0), 1),
    ],
    ids=["window, last layer tapped", "bias, other pages, scaled logits"],
)
def test_kinds_of_draft(target, tmp_path, changes, drafts):
    draft, prompts = tiny.save_draft(tmp_path, **changes), tiny.prompts(40, 7)
    options = {} if drafts > 1 else {"synthetic_acceptance_length": 1.5}
    spec = dflash(draft, drafts, **SYNTHETIC | options)
    with engine(target, spec, skip_tokenizer_init=True) as llm:
        check(llm, Oracle(target, draft), lambda: generate(llm, prompts, greedy(24)))


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, WINDOWED], ids=["full", "sliding window"])
def test_compiled_graphs_draft_like_eager(target, tmp_path, changes):
    draft, prompts = tiny.save_draft(tmp_path, **changes), tiny.prompts(5, 70, 32, 2, 9)
    oracle, sizes = Oracle(target, draft), {"cudagraph_capture_sizes": [8, 32, 64]}
    with tiny_engine(target, draft, compilation_config=sizes) as llm:
        for eager in (False, True):
            _, drafts = check(llm, oracle, lambda: staggered(llm, prompts, 64), eager)
            assert all((draft.logits is not None) == eager for draft in drafts)
