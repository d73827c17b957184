"""Has the target write a broad mix of prompts, each from a few opening words."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, cast

from vllm import LLM, SamplingParams
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.train.waves import run_in_waves
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

ONE_LINE = {"stop": ["\n", "?"], "include_stop_str_in_output": True}
ONE_SENTENCE = {"stop": ["\n", "."], "min_tokens": 10}


@dataclass(frozen=True)
class Kind:
    """A kind of text that the target writes."""

    share: float  # Texts to write for each prompt that is wanted.
    max_tokens: int
    openings: str  # They are separated by bars.
    # A user's message continues the chat template. Any other text stands alone.
    is_message: bool = True
    sampling: dict[str, Any] = field(default_factory=dict)


LANGUAGES = {
    "German": (0.1, "Die|Der|Das ist|Ich habe|Wir haben|Es gibt|Nach dem|Sie sagte"),
    "French": (0.01, "Le gouvernement|Je suis|Nous avons|Il y a|Dans le"),
    "Spanish": (0.01, "El gobierno|Los|En el|Hay muchos|La ciudad de"),
}
KINDS = {
    "chat": Kind(0.15, 100, ""),
    "task": Kind(
        0.15,
        100,
        "Write a|Write a Python function|Write a short story|Write an email|Implement|"
        "Explain|Describe|Imagine you are|Act as|Compare|Give me|List|How do I|Why|"
        "Solve|Find the|Rewrite this|Correct the grammar|Fix this code|Create",
    ),
    "maths": Kind(
        0.2,
        90,
        "A shop sells|Tom has|A train|Maria buys|A farmer has 1|There are 2|A school "
        "has 3|John earns $|Each box holds|A recipe needs|Sam is twice as|A tank holds",
        sampling=ONE_LINE,
    ),
    "question": Kind(
        0.15,
        24,
        "Who|Who was|When did|When was|Where is|Where did|What is|How many|Which",
        sampling=ONE_LINE,
    ),
    "passage": Kind(
        0.15,
        180,
        "Police said|Officials in|A man who|A woman from|The president|Scientists have|"
        "The club|The team's coach|The company announced|WASHINGTON -|LONDON -|"
        "On Monday,|The film|The song|The album|The television series|The city of|"
        "The Battle of|In 19|In 20|Born in|The river|The season|The first|Dear|I was",
        is_message=False,
        sampling={"repetition_penalty": 1.1},
    ),
} | {
    language: Kind(share, 50, openings, False, ONE_SENTENCE)
    for language, (share, openings) in LANGUAGES.items()
}
ABOUT_A_TEXT = (
    "Summarize the text.\n\n{}",
    "Summarize this article: {}",
    "Summary, please: {}",
    "{}\n\nWrite a brief summary.",
    "What are the main points?\n{}",
    "Rewrite this more clearly:\n{}",
    "Fix any mistakes in this text:\n{}",
    "List the names and numbers in this text.\n{}",
)
TRANSLATIONS = (
    "Translate from {} into English: {}.",
    "Translate this {} sentence to English.\n{}.",
    "{} to English: {}.",
)


def write_prompts(llm: LLM, count: int, rng: random.Random) -> list[ChatRequest]:
    """Give about `count` prompts, in a random order."""
    texts = _write_texts(llm, count, rng)

    def as_typed(question: str) -> str:
        return rng.choice([question, question.lower(), question.lower().rstrip("?")])

    def document() -> str:
        return rng.choice("\n ").join(
            rng.choices(texts["passage"], k=rng.randint(1, 5))
        )

    questions = texts["question"]
    prompts = [*texts["chat"], *texts["task"], *texts["maths"]]
    prompts += map(as_typed, questions)
    prompts += [f"{document()}\n{as_typed(each)}" for each in questions[::2]]
    prompts += [rng.choice(ABOUT_A_TEXT).format(document()) for _ in texts["passage"]]
    for language in LANGUAGES:
        prompts += [
            rng.choice(TRANSLATIONS).format(language, s) for s in texts[language]
        ]
    rng.shuffle(prompts)
    place = "a prompt that the target wrote"
    return [ChatRequest.from_text(place, text) for text in prompts if text]


def _write_texts(llm: LLM, count: int, rng: random.Random) -> dict[str, list[str]]:
    """All kinds go into one batch, which keeps the engine full."""
    tokenizer = cast(Any, llm.get_tokenizer())
    user_turn = ""
    if getattr(tokenizer, "chat_template", None):
        message = [{"role": "user", "content": "\0"}]
        chat = tokenizer.apply_chat_template(message, tokenize=False)
        user_turn = chat.partition("\0")[0]
    starts, prompts, params = [], [], []
    for name, kind in KINDS.items():
        lead = user_turn if kind.is_message else ""
        for opening in rng.choices(
            kind.openings.split("|"), k=round(count * kind.share)
        ):
            # A chat template brings its own special tokens.
            if tokens := tokenizer.encode(lead + opening, add_special_tokens=not lead):
                starts.append((name, opening))
                prompts.append(tokens_input(tokens))
                params.append(
                    SamplingParams(
                        temperature=0.95,
                        top_p=0.97,
                        max_tokens=kind.max_tokens,
                        seed=rng.getrandbits(32),
                        output_kind=RequestOutputKind.FINAL_ONLY,
                        **kind.sampling,
                    )
                )
    # The longest texts start first, so that the batch has a short tail.
    order = sorted(range(len(starts)), key=lambda n: -KINDS[starts[n][0]].max_tokens)
    add = llm.llm_engine.add_request
    started = (add(str(n), prompts[n], params[n]) for n in order)
    outputs = {int(each.request_id): each for each in run_in_waves(llm, started)}
    texts = defaultdict(list)
    for index, (name, opening) in enumerate(starts):
        texts[name].append((opening + outputs[index].outputs[0].text).strip())
    return texts
