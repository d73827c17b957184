"""The kinds of request in a soak. Each checks its own reply."""

import json
import math
import uuid

QUESTIONS = (
    "A shop sells 14 pens a day for 6 days. How many pens is that?",
    "Write a Python function that reverses a string.",
    "Why is the sea salty?",
    "Write two lines to invite a friend to lunch.",
)
SAMPLINGS = (
    dict(temperature=0),
    dict(temperature=1.0),
    dict(temperature=0.7, top_k=20, top_p=0.95),
    dict(temperature=0.9, top_p=0.8, seed=3),
    dict(temperature=1.0, min_p=0.05),
    dict(temperature=0.6, repetition_penalty=1.2, presence_penalty=0.5),
)
COLOURS = ["red", "green", "blue"]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": COLOURS}, "bright": {"type": "boolean"}},
    "required": ["colour", "bright"],
    "additionalProperties": False,
}
# As the model writes them, without their blanks.
CALLS = [
    '<tool_call>{"name":"paint","arguments":'
    f'{{"colour":"{colour}","bright":{bright}}}}}</tool_call>'
    for colour in COLOURS
    for bright in ("true", "false")
]


class Asker:
    def __init__(self, client, model, context):
        self.client, self.model, self.context = client, model, context

    def chat(self, rng, question=None, sampling=None, **options):
        return self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": question or rng.choice(QUESTIONS)}],
            extra_body=sampling or rng.choice(SAMPLINGS),
            **options,
        )

    def complete(self, rng, lengths, tokens, sampling=None):
        """Each prompt repeats a phrase of its own."""
        prompts = [(rng.sample(range(200, 9000), 12) * n)[:n] for n in lengths]
        return self.client.completions.create(
            model=self.model,
            prompt=prompts,
            max_tokens=tokens,
            extra_body=(sampling or rng.choice(SAMPLINGS)) | {"ignore_eos": True},
        )

    async def fixed_questions(self):
        """A penalty gets them chains. A tree's acceptance follows the budget."""
        for question in QUESTIONS:
            sampling = dict(temperature=0, presence_penalty=1e-6)
            sampling["cache_salt"] = uuid.uuid4().hex
            await self.chat(None, question, sampling, max_tokens=32)


async def whole(asker, rng):
    limit = rng.randint(1, 40)
    reply = await asker.chat(rng, max_tokens=limit)
    ended = reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == limit or ended
    assert 0 < reply.usage.completion_tokens <= limit


async def dropped_midway(asker, rng):
    async with await asker.chat(rng, max_tokens=200, stream=True) as stream:
        left = rng.randint(1, 5)
        async for _ in stream:
            if not (left := left - 1):
                return


async def several_choices(asker, rng):
    sampling = rng.choice([each for each in SAMPLINGS if each["temperature"]])
    reply = await asker.chat(rng, sampling=sampling, n=3, max_tokens=16)
    assert sorted(choice.index for choice in reply.choices) == [0, 1, 2]


async def logprobs(asker, rng):
    reply = await asker.chat(rng, max_tokens=20, logprobs=True, top_logprobs=3)
    tokens = reply.choices[0].logprobs.content
    assert len(tokens) == reply.usage.completion_tokens
    for token in tokens:
        best = [other.logprob for other in token.top_logprobs]
        assert len(best) == 3 and token.logprob <= max(best) <= 0
        assert sum(map(math.exp, best)) < 1.01


async def json_grammar(asker, rng):
    form = {"type": "json_schema", "json_schema": {"name": "paint", "schema": SCHEMA}}
    reply = await asker.chat(
        rng, "Choose a paint.", max_tokens=60, response_format=form
    )
    _check_paint(reply.choices[0].message.content)


async def tool_call(asker, rng):
    function = {"name": "paint", "parameters": SCHEMA, "strict": True}
    tool = {"type": "function", "function": function}
    choice = {"type": "function", "function": {"name": "paint"}}
    reply = await asker.chat(
        rng, "Paint the door.", max_tokens=80, tools=[tool], tool_choice=choice
    )
    [choice] = reply.choices
    # A tool's grammar allows any blanks, and a sampled reply may go on writing them.
    if choice.finish_reason == "length" and not choice.message.tool_calls:
        start = "".join(choice.message.content.split())
        assert start and any(call.startswith(start) for call in CALLS), choice
        return
    assert choice.message.tool_calls, choice
    [call] = choice.message.tool_calls
    assert call.function.name == "paint"
    _check_paint(call.function.arguments)


async def at_the_length_limit(asker, rng):
    room = rng.randint(1, 24)
    reply = await asker.complete(rng, [asker.context - room], room)
    assert reply.usage.total_tokens == asker.context


async def outgrowing_the_cache(asker, rng):
    """Both prompts fit in it, but not with both replies."""
    reply = await asker.complete(rng, [280, 280], 48, dict(temperature=0))
    assert reply.usage.completion_tokens == 2 * 48


def _check_paint(text):
    paint = json.loads(text)
    assert paint.keys() == {"colour", "bright"}
    assert paint["colour"] in COLOURS and isinstance(paint["bright"], bool)


KINDS = (
    outgrowing_the_cache,
    whole,
    dropped_midway,
    several_choices,
    logprobs,
    at_the_length_limit,
    json_grammar,
    tool_call,
)
