"""`ngram` and `suffix`: plain decoding's text, and drafts that keep tenants apart."""

import pytest

from tests.support import hybrids, tiny
from tests.support.engines import (
    RETRIEVAL,
    counter,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.oracle import Oracle
from tests.support.requests import MIX, SMALL, plain_replies, seeded, serve
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import attention


def no_draft(method, budget, **options):
    ours = {"verify_budget": budget}
    return dict(
        method=method, num_speculative_tokens=4, speculator_options=ours, **options
    )


def record_steps(worker):
    """Give a list that gets each request's planned nodes, and its accepted path."""
    runner, steps = worker.model_runner, []
    speculator = runner.speculator

    def propose(batch, *args, **named):
        nodes = type(speculator).propose(speculator, batch, *args, **named)
        paths = runner.trees.accepted
        for i, request in enumerate(batch.req_ids):
            parents = runner.trees.trees.parents[batch.idx_mapping[i]].tolist()
            path = paths.nodes[i, : paths.lengths[i]].tolist() if paths else []
            steps.append((request.rpartition("-")[0], nodes[i].tolist(), parents, path))
        return nodes

    speculator.propose = propose
    return steps


def check_greedy(llm, target, least=1.0):
    prompts, oracle = tiny.prompts(50, 1, 70), Oracle(target)
    for prompt, reply in zip(
        prompts, replies(generate(llm, prompts, greedy(30))), strict=True
    ):
        pairs = zip(oracle.greedy(prompt, reply), reply, strict=True)
        assert sum(a == b for a, b in pairs) >= least * len(reply)
    assert read_acceptance(llm).tokens_a_step > 1.5


@pytest.mark.cpu_only  # FlashAttention has no fp32.
def test_mixed_requests_get_plain_decodings_text(predictable_pair):
    target, _ = predictable_pair
    expected, spec = plain_replies(target), no_draft("ngram", "auto")
    options = SMALL | dict(max_model_len=128, max_num_batched_tokens=96)
    options["num_gpu_blocks_override"] = 24
    options["kernel_config"] = {"enable_jit_warmup": True}
    with engine(target, spec, RETRIEVAL, graphs=True, **options) as llm:
        [steps] = llm.collective_rpc(record_steps)
        assert serve(llm, [(index, index) for index in range(len(MIX))]) == expected
        assert counter(llm, "num_preemptions") > 0
    assert sum(path != list(range(len(path))) for *_, path in steps) > 10


@pytest.mark.cpu_only  # vLLM's recurrent layers have no fp32 on a GPU.
def test_on_a_hybrid(tmp_path):
    target = hybrids.save(hybrids.qwen3_next, tmp_path)
    options = dict(skip_tokenizer_init=True, enable_prefix_caching=True, block_size=64)
    spec = no_draft("ngram", "auto")
    with engine(target, spec, RETRIEVAL, graphs=True, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        check_greedy(llm, target)


@pytest.mark.cpu_only
def test_a_target_that_takes_no_trees_gets_chains(predictable_pair, monkeypatch):
    monkeypatch.setattr(attention, "KNOWN_IMPLS", ())
    target, _ = predictable_pair
    with engine(target, no_draft("ngram", "auto"), RETRIEVAL, **SMALL) as llm:
        assert llm.collective_rpc("has_trees") == [False]
        assert llm.collective_rpc("max_drafts") == [4]
        check_greedy(llm, target)


@pytest.mark.cpu_only  # In 16 bits, the batch changes the target's scores.
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_drafts_do_not_depend_on_another_tenants_text(target, method):
    """The others write this very reply, before the request and beside it."""
    (prompt, unrelated), texts = tiny.prompts(12, 12), set()
    spec, options = no_draft(method, 8), SMALL | dict(enable_prefix_caching=False)
    with engine(target, spec, RETRIEVAL, **options) as llm:
        [steps] = llm.collective_rpc(record_steps)

        def drafts_beside(text, their_salt, salt):
            # A reply joins the corpus in the step after its last.
            last = {"prompt_token_ids": [1], "cache_salt": "neither"}
            llm.generate(last, greedy(1), use_tqdm=False)
            llm.collective_rpc(
                lambda worker: worker.model_runner.speculator.reset_state()
            )
            theirs = {"prompt_token_ids": text, "cache_salt": their_salt}
            ours = {"prompt_token_ids": prompt, "cache_salt": salt}
            theirs, ours = ({k: v for k, v in x.items() if v} for x in (theirs, ours))
            llm.generate(theirs, seeded(1, 16), use_tqdm=False)
            *_, output = llm.generate([theirs, ours], seeded(1, 16), use_tqdm=False)
            texts.add(tuple(output.outputs[0].token_ids))
            return [step[1:] for step in steps if step[0] == output.request_id]

        alone = drafts_beside(unrelated, "a", "b")
        assert len(alone) > 10
        for salts in ("a", "b"), (None, "b"), ("a", None):
            assert drafts_beside(prompt, *salts) == alone
        for salt in "a", None:
            shared = drafts_beside(prompt, salt, salt)
            assert len(shared) <= 6 if method == "suffix" else shared == alone
    assert len(texts) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_compiled_and_with_no_wait_for_the_gpu(predictable_pair, method):
    target, spec = predictable_pair[0], dict(method=method, num_speculative_tokens=4)
    options = dict(compilation_config={}, skip_tokenizer_init=True)
    with engine(target, spec, RETRIEVAL, **options) as llm:
        assert llm.collective_rpc("has_trees") == [True]
        llm.collective_rpc("forbid_synchronization")
        check_greedy(llm, target, 0.9)
        serve(llm, [(index, index) for index in range(len(MIX))])
