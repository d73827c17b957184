"""SmolLM2 with its trained draft, in fp32, against plain decoding and against stock.

With greedy drafts, a seeded request gets the very tokens that plain decoding draws.
"""

import time
from itertools import cycle

import pytest
from prometheus_client import REGISTRY

from tests.support import SMOLLM2, relative_error
from tests.support.engines import (
    DEFAULTS,
    EXACT,
    NO_DRAFT,
    ON_GPU,
    STOCK,
    counter,
    dflash,
    engine,
    record,
    replies,
)
from tests.support.oracle import Oracle
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.burst.budget import Budget
from vllm.v1.worker.gpu.spec_decode.burst.step_timer import PARTS

pytestmark = pytest.mark.usefixtures("downloaded_smollm2")
STARTED = time.monotonic()
DRAFT = SHIPPED_DRAFTS["dflash"]
PROMPTS = [
    "Ann has 14 pencils and buys 3 packs of 6. How many pencils has she now?",
    "Write a Python function that reverses a list.",
    "Rewrite this more politely: send me the report today.",
]
FEATURES = {
    "greedy": dict(),
    "temperature": dict(temperature=0.6),
    "top-k and top-p": dict(temperature=0.8, top_k=20, top_p=0.9),
    "min-p": dict(temperature=0.9, min_p=0.1),
    "penalties": dict(temperature=0.5, repetition_penalty=1.3, frequency_penalty=0.5),
    "logit bias": dict(logit_bias={260: -100.0, 28: 4.0}),
    "bad words": dict(bad_words=["find out", "number of"]),
    "grammar": dict(structured_outputs=StructuredOutputsParams(regex="[a-z ]{200}")),
    "thinking budget": dict(thinking_token_budget=5),
    "custom processor": dict(extra_args={"ban": True}),
    "stop string": dict(stop=["pencils A", "cils sh"]),
    "logprobs": dict(temperature=0.4, top_k=5, logprobs=3),
}


def smollm2(spec, **options):
    return engine(
        SMOLLM2,
        spec,
        dtype="float32",
        max_num_seqs=16,
        logits_processors=["tests.support.processors:BanByPosition"],
        reasoning_config=dict(
            reasoning_start_str="assistant", reasoning_end_str="Done"
        ),
        **options,
    )


def chat(llm, prompts, settings, tokens):
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    params = [
        SamplingParams(**dict(temperature=0, max_tokens=tokens, seed=7) | fields)
        for fields in settings
    ]
    return llm.chat(chats, params, use_tqdm=False)


def every_feature(llm, names=tuple(FEATURES)):
    """In one batch, so that requests with processors run beside ones without."""
    outputs = chat(llm, PROMPTS[:1] * len(names), [FEATURES[n] for n in names], 20)
    return {name: o.outputs[0] for name, o in zip(names, outputs, strict=True)}


def greedy_run(llm, **fields):
    before = read_acceptance(llm)
    outputs = chat(llm, PROMPTS, [fields] * len(PROMPTS), 48)
    return outputs, (read_acceptance(llm) - before).tokens_a_step


@pytest.fixture(scope="module")
def plain():
    with smollm2(None, expect=NO_DRAFT) as llm:
        return every_feature(llm)


@pytest.fixture(scope="module")
def stock():
    with smollm2(dflash(DRAFT), expect=STOCK, burst="0") as llm:
        return greedy_run(llm)


@pytest.fixture(scope="class")
def llm(plain, stock, request):
    """Starts after the other engines have gone."""
    with smollm2(dflash(DRAFT, **request.cls.options)) as llm:
        yield llm


@pytest.fixture(scope="class")
def features(llm):
    return every_feature(llm)


class TestGreedyDrafts:
    options = dict(speculator_options=EXACT)  # noqa: RUF012

    def test_tokens_and_drafts_equal_the_references(self, llm):
        outputs, drafted = record(llm, lambda: greedy_run(llm)[0])
        oracle = Oracle(SMOLLM2, DRAFT)
        for output, reply in zip(outputs, replies(outputs), strict=True):
            assert reply == oracle.greedy(output.prompt_token_ids, reply)
        assert len(drafted) > 20
        for text, draft in drafted[::5]:
            expected = oracle.draft_logits(text, draft.anchor, 7)
            # On a GPU, fp32 attention multiplies in TF32.
            assert relative_error(draft.logits, expected) < (2e-2 if ON_GPU else 1e-4)

    def test_acceptance_equals_stocks(self, llm, stock):
        outputs, length = greedy_run(llm)
        assert replies(outputs) == replies(stock[0])
        assert length == pytest.approx(stock[1], rel=0.01)
        assert length > 2

    @pytest.mark.parametrize("name", FEATURES)
    def test_a_feature_gives_plain_decodings_tokens(self, features, plain, name):
        assert features[name].token_ids == plain[name].token_ids
        if name != "greedy":
            assert plain[name].token_ids != plain["greedy"].token_ids

    def test_a_batch_of_only_processors(self, llm, plain):
        for name, ours in every_feature(llm, ["penalties", "bad words"]).items():
            assert ours.token_ids == plain[name].token_ids

    def test_logprobs_equal_plain_decodings(self, features, plain):
        ours, expected = (
            [{token: entry.logprob for token, entry in place.items()} for place in run]
            for run in (features["logprobs"].logprobs, plain["logprobs"].logprobs)
        )
        assert ours == [pytest.approx(place, abs=2e-2) for place in expected]


class TestTreesUnderABudget:
    options = dict(  # noqa: RUF012
        speculator_options=DEFAULTS | {"time_steps": True}
    )

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def changing_budgets(cls):
        """A clock would give no two runs the same ones."""
        widths, rows_each = cycle([20, 9, 0, 14, 30]), cycle([5, 2, 7])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Budget, "width", lambda budget, load: next(widths))
            patch.setattr(
                Budget, "rows", lambda b, load, _: load.num_reqs * next(rows_each)
            )
            yield

    def test_every_feature_gives_plain_decodings_tokens(self, features, plain):
        for name, ours in features.items():
            assert (ours.token_ids, ours.text) == (
                plain[name].token_ids,
                plain[name].text,
            )
        assert features["stop string"].stop_reason

    def test_requests_split_a_budget_unevenly(self, llm, plain):
        names = ["greedy", "temperature", "top-k and top-p", "min-p", "stop string"]
        verified = []
        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        accept = runner.trees.accept

        def note(batch, *rest):
            verified.append(batch.cu_num_logits.diff().tolist())
            return accept(batch, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner.trees, "accept", note)
            for name, ours in every_feature(llm, names).items():
                assert ours.token_ids == plain[name].token_ids, name
        assert any(max(rows) > min(rows) + 2 for rows in verified)

    def test_metrics(self, llm):
        chat(
            llm,
            ["Copy this exactly: zebra quilt ninety oak harbour velvet eleven fig."],
            [{}],
            30,
        )
        found = {
            (
                sample.name.removeprefix("vllm:burst_"),
                *list(sample.labels.values())[2:],
            ): sample.value
            for metric in REGISTRY.collect()
            for sample in metric.samples
        }
        accepted, drafted, verified = (
            counter(llm, f"spec_decode_num_{kind}_tokens")
            for kind in ("accepted", "draft", "verified")
        )
        own, looked_up = (
            found["accepted_tokens_total", s] for s in ("draft", "lookup")
        )
        assert own > looked_up == accepted - own > 0
        assert accepted < drafted == verified < found["verified_tokens_total",]
        assert drafted < 8 * counter(llm, "spec_decode_num_drafts")
        assert 0 <= found["verify_budget",] <= 6
        assert found["timed_steps_total",] > 3
        seconds = [found["step_seconds_total", part] for part in PARTS]
        assert min(seconds) > 0 and sum(seconds) < time.monotonic() - STARTED


class TestSampledDraftsAndBlockVerification:
    options = dict(  # noqa: RUF012
        draft_sample_method="probabilistic",
        rejection_sample_method="block",
        speculator_options=EXACT,
    )

    def test_temperature_zero_is_plain_decoding(self, features, plain):
        for name, fields in FEATURES.items():
            if "temperature" not in fields:
                assert features[name].token_ids == plain[name].token_ids, name

    def test_a_seeded_request_gives_the_same_tokens_alone(self, llm, features):
        for name in ("top-k and top-p", "penalties"):
            assert (
                every_feature(llm, [name])[name].token_ids == features[name].token_ids
            )

    def test_drafts_honour_top_k(self, llm, stock):
        """With one candidate on each side, sampling is greedy decoding."""
        outputs, length = greedy_run(llm, temperature=1.5, top_k=1)
        assert replies(outputs) == replies(stock[0])
        assert length == pytest.approx(stock[1], rel=0.01)
