"""What the serving benchmark needs for requests with a JSON schema."""

import json
import shutil
from itertools import count, islice
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

from vllm.sampling_params import StructuredOutputsParams


def object_of(**properties):
    fields = dict(required=list(properties), additionalProperties=False)
    return dict(type="object", properties=properties, **fields)


# A worked answer, which suits a sum and an open question alike.
STEP = object_of(explanation={"type": "string"}, output={"type": "string"})
REPLY_SCHEMA = object_of(
    steps={"type": "array", "items": STEP, "minItems": 1},
    final_answer={"type": "string"},
)
# These are the `SamplingParams` of such a request, and what its prompt ends with.
WITH_SCHEMA = {"structured_outputs": StructuredOutputsParams(json=REPLY_SCHEMA)}
INSTRUCTION = f"\n\nReply in JSON with this schema: {json.dumps(REPLY_SCHEMA)}"
FIRST_IDEOGRAPH = 0x4E00


def widen_tokenizer(source, folder, vocab_size):
    """Save a tokenizer that names every row of a widened head, and give its folder.

    xgrammar takes a row with no name for a special token, and goes through those one
    by one: 100,000 of them add 0.2 ms to each mask of a string, on every side. So an
    added token is one of the small model's with an ideograph after it. Only free text
    allows it, and no merge makes it, so texts are encoded as before.
    """
    description = json.loads(Path(source, "tokenizer.json").read_text())
    vocab = description["model"]["vocab"]
    special = {token["content"] for token in description["added_tokens"]}
    stems = [name for name in sorted(vocab, key=vocab.get) if name not in special]
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    endings = (spell(chr(code))[0][0] for code in count(FIRST_IDEOGRAPH))
    names = (stem + ending for ending in endings for stem in stems)
    new = islice((name for name in names if name not in vocab), vocab_size - len(vocab))
    vocab |= dict(zip(new, count(len(vocab))))
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(description))
    shutil.copyfile(
        Path(source, "tokenizer_config.json"), Path(folder, "tokenizer_config.json")
    )
    return str(folder)
