"""A tiny target that can chat, and requests for it."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

CYCLE = 9
SPECIAL = "<user>", "<assistant>", "<end>", "<spare>"
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def add_tokenizer(folder, vocab_size=tiny.VOCAB):
    """Its words are numbers, and its last few tokens are special."""
    words = [*map(str, range(vocab_size - len(SPECIAL))), *SPECIAL]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="7"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([*SPECIAL])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def counting(tensors):
    """Make a target count from 0 to CYCLE - 1, over and over.

    A draft learns that in a few steps, but gains nothing if its labels are misplaced.
    """
    name = next(name for name in tensors if name.endswith("embed_tokens.weight"))
    embedding, head = tensors[name], tensors["lm_head.weight"]
    head *= 0.05
    head[:CYCLE] = 2 * embedding[:CYCLE].roll(1, 0)
    embedding *= 60
    return tensors


def save_target(folder):
    tiny.rewrite(tiny.save_target(folder), counting)
    return add_tokenizer(str(folder))


def write_requests(file, count, **fields):
    rng = random.Random(0)
    texts = [
        " ".join(map(str, rng.sample(range(500), 3 + n % 9))) for n in range(count)
    ]
    rows = [{"messages": [{"role": "user", "content": t}], **fields} for t in texts]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
