"""A request with a grammar keeps its tree, and gets plain decoding's tokens."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.engine.test_tree_processors import (
    assert_trees_were_accepted,
    steps,  # noqa: F401  (a fixture)
    tokens_of,
)
from tests.support import tiny
from tests.support.engines import NO_DRAFT, dflash, engine, generate
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.burst.budget import Budget

# The target likes the tokens 0 to 3, which are the letters a to d.
SCHEMA = {"type": "array", "items": {"type": "string", "pattern": "^[a-d]{7}$"}}
TOOL = {"begin": "ab", "content": {"type": "regex", "pattern": "[cd]{3}"}, "end": "a"}
TOOLS = {"type": "triggered_tags", "triggers": ["ab"], "tags": [TOOL]}
FORCED = "Nothing drafts this, "
GRAMMARS = {
    "regex": dict(regex="(a[bc]|b[cd]|c[da]|d[ab]){9}"),
    "schema": dict(json=SCHEMA | {"minItems": 2, "maxItems": 2}),
    "tools": dict(
        structural_tag=json.dumps({"type": "structural_tag", "format": TOOLS})
    ),
    "none": None,
    "forced": dict(json={"enum": [FORCED + "a", FORCED + "b"]}),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    others = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set("abcd"))
    vocabulary = {name: index for index, name in enumerate([*"abcd", *others, "</s>"])}
    letters = Tokenizer(models.BPE(vocabulary, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder, folder = decoders.ByteLevel(), tmp_path_factory.mktemp("tokenizer")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>")
    wrapped.save_pretrained(folder)
    return str(folder)


def decode(llm):
    params = [
        SamplingParams(
            temperature=1.5,
            top_k=4,
            seed=seed,
            max_tokens=24,
            structured_outputs=fields and StructuredOutputsParams(**fields),
        )
        for seed, fields in enumerate(GRAMMARS.values())
    ]
    texts = tiny.prompts(5, 6, 7, 8, 9)
    prompts = [[token % 256 for token in text] for text in texts]
    return dict(zip(GRAMMARS, generate(llm, prompts, params), strict=True))


@pytest.fixture(scope="module")
def plain(predictable_pair, tokenizer):
    options = dict(dtype="float32", tokenizer=tokenizer)
    with engine(predictable_pair[0], None, NO_DRAFT, **options) as llm:
        return decode(llm)


@pytest.fixture(params=[True, False], ids=["asynchronous", "synchronous"])
def llm(predictable_pair, tokenizer, plain, request, monkeypatch):
    monkeypatch.setattr(Budget, "width", lambda *_: 30)
    monkeypatch.setattr(Budget, "rows", lambda _, load, *__: load.num_reqs * 20)
    target, draft = predictable_pair
    options = dict(dtype="float32", tokenizer=tokenizer, async_scheduling=request.param)
    with engine(target, dflash(draft, 4), graphs=request.param, **options) as llm:
        yield llm


def test_grammars_in_one_batch(llm, plain, steps):  # noqa: F811
    outputs = decode(llm)
    assert tokens_of(outputs) == tokens_of(plain)
    forced = outputs.pop("forced").request_id
    assert_trees_were_accepted(outputs, steps)
    assert max(len(step[forced][1]) for step in steps if forced in step) > 8
    guides = llm.llm_engine.engine_core.engine_core.scheduler.node_masks.guides.guides
    assert sum(bool(guide.masks) for guide in guides.values()) == 1


@pytest.mark.parametrize("backend", ["guidance", "outlines"])
def test_the_other_backends(predictable_pair, tokenizer, backend, monkeypatch):
    """Each rolls back in its own way. vLLM falls back to the first by default."""
    monkeypatch.delitem(GRAMMARS, "tools")
    monkeypatch.setitem(GRAMMARS, "short", dict(regex="[a-d]{3,5}"))
    monkeypatch.setattr(Budget, "width", lambda *_: 30)
    monkeypatch.setattr(Budget, "rows", lambda _, load, *__: load.num_reqs * 20)
    target, draft = predictable_pair
    options = dict(dtype="float32", tokenizer=tokenizer)
    options["structured_outputs_config"] = {"backend": backend}
    with engine(target, None, NO_DRAFT, **options) as llm:
        plain = decode(llm)
    with engine(target, dflash(draft, 4), **options) as llm:
        assert tokens_of(decode(llm)) == tokens_of(plain)
        assert read_acceptance(llm).tokens_a_step > 1.3
