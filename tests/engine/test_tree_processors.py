"""Requests with logits processors keep their trees, and get plain decoding's output."""

import pytest
from prometheus_client import REGISTRY

from tests.support import tiny
from tests.support.engines import NO_DRAFT, ON_GPU, dflash, engine, generate
from vllm import SamplingParams
from vllm.config.reasoning import ReasoningConfig
from vllm.v1.core.sched.burst.budget import Budget

ROWS_EACH = 12
# The target likes the tokens 0 to 3. The prompts have none, but open the reasoning.
START, END, FORCED_END = [7], [3, 3, 3], [2, 0, 3, 3, 3]
SAMPLED = dict(temperature=1.5, top_k=20, top_p=0.95)
FEATURES = {
    "repetition": dict(repetition_penalty=2.5),
    "presence": dict(presence_penalty=2, temperature=0.3),
    "frequency": dict(frequency_penalty=0.7, **SAMPLED),
    "min tokens": dict(min_tokens=13, stop_token_ids=[0, 1], **SAMPLED),
    "bias": dict(logit_bias={0: -9.0, 1: 7.0}, repetition_penalty=1.3),
    "allowed ids": dict(allowed_token_ids=[0, 2, 3], temperature=2),
    "bad words": dict(
        _bad_words_token_ids=[[0, 0], [1, 1], [2, 3], [3, 2, 1], [1, 0, 1]], **SAMPLED
    ),
    "thinking": dict(thinking_token_budget=6, **SAMPLED),
    # It must alternate between these two, so the lookup's chains are right.
    "custom": dict(extra_args={"ban": True}, allowed_token_ids=[0, 1]),
    "none": SAMPLED,
}


def start(target, spec, **options):
    reasoning = ReasoningConfig()
    reasoning._reasoning_start_token_ids = START
    reasoning._natural_reasoning_end_token_ids = END
    reasoning._reasoning_end_token_ids = FORCED_END
    return engine(
        target,
        spec,
        dtype="float32",
        skip_tokenizer_init=True,
        max_num_seqs=len(FEATURES),
        logits_processors=["tests.support.processors:BanByPosition"],
        reasoning_config=reasoning,
        **options,
    )


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def decode(llm, names=tuple(FEATURES), only=None, tokens=20, **shared):
    """Run the features in one batch. With `only`, each keeps just those settings."""
    prompts, params = [], []
    for name in names:
        seed, fields = list(FEATURES).index(name), FEATURES[name]
        fields = {key: fields[key] for key in fields if not only or key in only}
        fields = dict(temperature=0, seed=seed, max_tokens=tokens) | fields | shared
        prompts.append(tiny.prompts(5 + seed, seed=seed)[0] + START)
        params.append(SamplingParams(ignore_eos=True, **fields))
    return dict(zip(names, generate(llm, prompts, params), strict=True))


def decode_with_processed_logprobs(llm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner_of(llm).sampler, "logprobs_mode", "processed_logprobs")
        return decode(llm, ["frequency", "bad words", "custom"], tokens=28, logprobs=1)


def tokens_of(outputs):
    return {name: each.outputs[0].token_ids for name, each in outputs.items()}


def assert_same_logprobs(outputs, expected):
    for name, output in outputs.items():
        places = output.outputs[0].logprobs, expected[name].outputs[0].logprobs
        for pair in zip(*places, strict=True):
            ours, plain = ({t: x.logprob for t, x in place.items()} for place in pair)
            assert ours == pytest.approx(plain, abs=0.1 if ON_GPU else 1e-3), name


def count_chains():
    samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
    return sum(s.value for s in samples if s.name == "vllm:burst_chain_requests_total")


@pytest.fixture(scope="module")
def references(predictable_pair):
    with start(predictable_pair[0], None, expect=NO_DRAFT) as llm:
        plain, bare = decode(llm, logprobs=2), decode(llm, only=SAMPLED)
        processed = decode_with_processed_logprobs(llm)
    for name, tokens in tokens_of(bare).items():
        assert (tokens != tokens_of(plain)[name]) == (name != "none"), name
    return plain, processed


@pytest.fixture(scope="module")
def llm(predictable_pair, references):
    """Its budget is fixed by hand, since a clock would give no two runs the same."""
    target, draft = predictable_pair
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "width", lambda *_: 2 * ROWS_EACH)
        patch.setattr(Budget, "rows", lambda _, load, __: load.num_reqs * ROWS_EACH)
        with start(target, dflash(draft, 4), graphs=True) as llm:
            yield llm


@pytest.fixture
def steps(llm, monkeypatch):
    """For each verified step: by request id, its rows and its accepted nodes."""
    trees, steps = runner_of(llm).trees, []

    def find_paths(batch, *rest, real=trees._find_paths):
        real(batch, *rest)
        columns = batch.cu_num_logits.diff(), *trees.accepted
        requests = zip(batch.req_ids, *(x.tolist() for x in columns), strict=True)
        # The engine adds a suffix to request ids.
        steps.append(
            {
                name.rpartition("-")[0]: (rows, nodes[:length])
                for name, rows, nodes, length in requests
            }
        )

    monkeypatch.setattr(trees, "_find_paths", find_paths)
    return steps


def assert_trees_were_accepted(outputs, steps):
    """A path that leaves the first rows has another history than a chain's."""
    for name, output in outputs.items():
        paths = [
            step[output.request_id][1] for step in steps if output.request_id in step
        ]
        assert any(len(path) > 1 for path in paths), name
        branched = any(path != list(range(len(path))) for path in paths)
        assert branched == (name != "custom"), name


def test_every_feature_in_one_batch(llm, references, steps):
    before, outputs = count_chains(), decode(llm, logprobs=2)
    assert tokens_of(outputs) == tokens_of(references[0])
    assert_same_logprobs(outputs, references[0])
    assert_trees_were_accepted(outputs, steps)
    assert count_chains() - before == 1

    # Beside a custom processor, the others' rows still go to the likeliest nodes.
    custom = outputs["custom"].request_id
    shares = [
        [rows for name, (rows, _) in step.items() if name != custom and rows > 1]
        for step in steps
        if custom in step
    ]
    assert any(max(rows) > min(rows) + 2 for rows in shares if rows)


def test_penalties_alone_never_reach_vllms_processors(llm, references, steps):
    names, sampler = (
        ["repetition", "presence", "frequency", "none"],
        runner_of(llm).sampler,
    )
    with pytest.MonkeyPatch.context() as patch:
        calls, real = [], sampler.apply_sampling_params
        patch.setattr(
            sampler,
            "apply_sampling_params",
            lambda *args, **named: calls.append(len(args[0])) or real(*args, **named),
        )
        outputs = decode(llm, names)
    assert tokens_of(outputs).items() <= tokens_of(references[0]).items()
    assert_trees_were_accepted(outputs, steps)
    assert calls == [len(names)]  # The prefill has no drafts.


def test_a_batch_too_large_for_one_fp32_copy(llm, references, steps, monkeypatch):
    monkeypatch.setattr(runner_of(llm).verifier, "max_processed_rows", 2 * ROWS_EACH)
    outputs = decode(llm, ["none", "bias", "custom", "thinking", "bad words"])
    assert tokens_of(outputs).items() <= tokens_of(references[0]).items()
    assert_trees_were_accepted(outputs, steps)


def test_processed_logprobs(llm, references, steps):
    outputs = decode_with_processed_logprobs(llm)
    assert tokens_of(outputs) == tokens_of(references[1])
    assert_same_logprobs(outputs, references[1])
    assert_trees_were_accepted(outputs, steps)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu(llm, references):
    """This comes last, since the engine stays guarded."""
    llm.collective_rpc("forbid_synchronization")
    outputs = decode(llm, logprobs=2)
    assert tokens_of(outputs).items() <= tokens_of(references[0]).items()
