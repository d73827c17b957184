"""A guide allows what xgrammar does, and the masks that it keeps are xgrammar's."""

import json
import random

import pytest

from benchmarks.serving_schemas import object_of
from tests.support.grammars import (
    SAMPLE,
    SCHEMA,
    STOP,
    VOCAB,
    Grammars,
    allowed_after,
    tokens_of,
)
from vllm.v1.core.sched.burst import guides
from vllm.v1.spec_decode.burst.guides import FORBIDDEN, HINTS, LOST
from vllm.v1.spec_decode.burst.messages import SKIP_SHIFT

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOL = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": SCHEMA}}
TOOLS = {"type": "triggered_tags", "triggers": ["<f"], "tags": [TOOL | {"end": "</f>"}]}
UNION = [object_of(a={"const": 'é\\"]^'}, b=INTEGER), object_of(a=STRING, c=STRING)]
NESTED = {"type": "array", "items": {"anyOf": [INTEGER, {"$ref": "#"}]}}
# The masks of these are kept.
EXACT = {
    "schema": dict(json=SCHEMA),
    "stop token": dict(json=SCHEMA, stops=[ord("e") - 32]),
    "union": dict(json={"anyOf": UNION}),
    "optional keys": dict(json=SCHEMA | dict(required=[], additionalProperties=True)),
    "any object": dict(json_object=True),
    "nested": dict(json=NESTED),
    "limits": dict(
        json=object_of(
            a=INTEGER | dict(minimum=-7, maximum=120),
            b=dict(type="array", items=STRING, minItems=2, maxItems=3),
            c=STRING | dict(format="date"),
            d=STRING | dict(format="email"),
        )
    ),
}
OTHERS = {
    "length": dict(json=object_of(a=STRING | dict(maxLength=200), b=INTEGER)),
    "pattern": dict(json=object_of(a=STRING | dict(pattern="^[a-d]{3}$"), b=INTEGER)),
    "regex": dict(regex=r"(red|green|[à-ü\]-]{2})+ \d+"),
    "tools": dict(structural_tag=json.dumps(dict(type="structural_tag", format=TOOLS))),
}


@pytest.fixture(scope="module")
def grammars():
    return Grammars()


def draw_tree(request, spellings, rng, size=24):
    """Most tokens are allowed ones, and many are punctuation, so that text moves on."""
    paths, drafts = [[]], []
    while len(paths) <= size:
        parent = rng.choice([len(paths) - 1, rng.randrange(len(paths))])
        allowed = allowed_after(request, paths[parent])
        choices = allowed if allowed and rng.random() < 0.9 else range(VOCAB)
        marks = [t for t in choices if set(spellings[t]) & set(b'"<f>[]{},\\')]
        token = rng.choice(rng.choice([marks or choices, choices]))
        drafts.append(token | len(paths) - 1 - parent << SKIP_SHIFT)
        paths.append([*paths[parent], token])
    return paths, drafts


@pytest.mark.parametrize("name", EXACT | OTHERS)
def test_along_drawn_texts(grammars, name):
    rng, cache, states = random.Random(0), grammars.node_masks.guides, set()
    for _ in range(4):
        request = grammars.request(**(EXACT | OTHERS)[name])
        guide = cache.cursors[request].guide
        assert (guide.masks is not None) == (name in EXACT)
        for _ in range(16):
            paths, drafts = draw_tree(request, cache.spellings, rng)
            output = grammars.node_masks.fill([(request, [*drafts, -1])])
            masks = [allowed_after(request, path) for path in paths]
            for node, row in output.rows[0].items():
                assert tokens_of(output.grammar_bitmask[row]) == masks[node]
            live = [node for node, mask in enumerate(masks) if mask is not None]
            assert sorted(output.rows[0]) == live
            states.add(state := cache.cursors[request].state)
            follow, texts = guide.automaton.follow, enumerate(cache.spellings)
            ours = {t for t, text in texts if follow(state, text) != FORBIDDEN}
            assert ours >= set(masks[0])
            # A guide takes any bytes for parts of a character, and xgrammar's masks
            # leave out stop tokens, and some that end a root inside itself.
            if name in EXACT.keys() - {"stop token", "nested"}:
                extra = [cache.spellings[token] for token in ours - set(masks[0])]
                plain = [text for text in extra if text and text.isascii()]
                assert all(follow(state, text) == LOST for text in plain)
            grammars.write(request, paths[rng.choice(live)])
    assert len(states) > 2


def test_a_schema_is_asked_once_for_each_state(grammars, monkeypatch):
    tokens = grammars.tokenizer.encode(json.dumps(SAMPLE | {"name": "red green red"}))
    first, second = (grammars.request(name, json=SCHEMA) for name in "ab")
    grammars.node_masks.fill([(first, tokens)])
    for request in first, second:
        grammar = request.structured_output_request.grammar
        monkeypatch.setattr(grammar, "fill_bitmask", None)
    output = grammars.node_masks.fill([(first, tokens), (second, tokens)])
    assert output.rows[0] == output.rows[1] and len(output.rows[0]) == len(tokens) + 1
    assert len(output.grammar_bitmask) < len(tokens)


def test_hints_spell_forced_text(grammars):
    request, cache = grammars.request(json=SCHEMA), grammars.node_masks.guides
    guide = cache.cursors[request].guide

    def hints_after(text):
        state = guide.automaton.follow(guide.automaton.start, text)
        return [cache.spellings[t] for t in guide.table[state, HINTS:][:4] if t >= 0]

    assert hints_after(b'{"')[0] == b"name" and hints_after(b'{"name') == [b'":', b'"']
    assert hints_after(b'{"name":') == [b' "'] and hints_after(b'{"name": "') == []
    assert hints_after(b'{"name": "", "tags": ["') == [b"green", b"red"]


def test_a_guide_is_built_over_steps_and_sent_once(monkeypatch):
    grammars, updates = Grammars(), []
    monkeypatch.setattr(guides, "WORK_PER_STEP", 300)
    request = grammars.request(json=SCHEMA)
    masks = grammars.node_masks = type(grammars.node_masks)(grammars, VOCAB)
    for token in grammars.tokenizer.encode(json.dumps(SAMPLE)):
        updates.append(masks.fill([(request, [])]).guides)
        grammars.write(request, [token])
    first = [bool(update.states) for update in updates].index(True)
    assert first > 2 and all(update.states for update in updates[first:])
    assert [n for n, each in enumerate(updates) if each.tables] == [first]
    assert [n for n, x in enumerate(updates) if x.spellings is not None] == [first]
    grammars.write(request, [STOP])
    assert masks.fill([(request, [5])]).rows == [{}]


@pytest.mark.parametrize(
    "ebnf", ['root ::= root "a" | "b"', "root ::= Token(5, 6)", 'root ::= "b" Token(5)']
)
def test_a_grammar_that_no_guide_can_follow_is_still_masked(grammars, ebnf):
    request = grammars.request(grammar=ebnf)
    path = allowed_after(request, [])[:1]
    grammars.write(request, path)
    output = grammars.node_masks.fill([(request, [])])
    assert not output.guides.states
    assert tokens_of(output.grammar_bitmask[0]) == allowed_after(request, [])
