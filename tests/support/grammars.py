"""Real grammars over a small vocabulary, with no engine around them."""

import json
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks.serving_schemas import object_of
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.burst.grammars import NodeMasks
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.utils import allocate_token_bitmask

VOCAB, STOP = 352, 0
SAMPLE = {"name": "né €", "tags": ["red", "green"], "size": {"width": -1.5, "ok": True}}
SCHEMA = object_of(
    name={"type": "string"},
    tags={"type": "array", "items": {"enum": ["red", "green"]}},
    size=object_of(width={"type": "number"}, ok={"type": "boolean"}),
)


def train_tokenizer():
    """Its tokens span JSON's punctuation, and some end inside a character."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    texts = [json.dumps(SAMPLE, indent=n, ensure_ascii=False) for n in (None, 1, 2)]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    inner.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


class Grammars(StructuredOutputManager):
    def __init__(self):
        self.tokenizer, self.enable_in_reasoning = train_tokenizer(), True
        config = SimpleNamespace(
            structured_outputs_config=SimpleNamespace(disable_any_whitespace=False),
            model_config=None,
            speculative_config=None,
        )
        self.backends = {"xgrammar": XgrammarBackend(config, self.tokenizer, VOCAB)}
        self.node_masks = NodeMasks(self, VOCAB)

    def request(self, name="r", stops=(), **fields):
        """Give a request whose guide is built."""
        structured = StructuredOutputsParams(**fields)
        params = SamplingParams(
            structured_outputs=structured, stop_token_ids=[STOP, *stops]
        )
        request = Request(name, [1], params, None)
        grammar = self._create_grammar(request, self.backends["xgrammar"])
        request.structured_output_request.grammar = grammar
        guides = self.node_masks.guides
        while not guides.follow(request) and guides.work_left <= 0:
            guides.end_step({})
        return request

    def write(self, request, tokens):
        request.append_output_token_ids(tokens)
        assert self.accept_tokens(request, tokens)


def tokens_of(mask):
    return np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()


def allowed_after(request, path):
    """Ask xgrammar. There is no answer once it has refused the path, or has ended."""
    matcher = request.structured_output_request.grammar.matcher.fork()
    matcher.fill_next_token_bitmask(mask := allocate_token_bitmask(1, VOCAB))
    for token in path:
        is_allowed = mask[0, token >> 5].item() >> token % 32 & 1
        if not (is_allowed and matcher.accept_token(token)) or matcher.is_terminated():
            return None
        matcher.fill_next_token_bitmask(mask)
    return tokens_of(mask.numpy())
