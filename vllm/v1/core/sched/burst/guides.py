"""Builds a guide for each of xgrammar's grammars, and follows each request in its own.

A guide depends on its grammar alone, so requests share it and learn nothing of each
other's text.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np

from vllm.utils.cache import LRUCache
from vllm.v1.core.sched.burst.automaton import Automaton
from vllm.v1.core.sched.burst.ebnf import Rules
from vllm.v1.core.sched.burst.hints import MAX_BYTES, Hinter
from vllm.v1.request import Request
from vllm.v1.spec_decode.burst import guides as layout
from vllm.v1.spec_decode.burst.guides import FORBIDDEN, LOST, GuideUpdate
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, XgrammarGrammar

# This many guides are kept beyond those that running requests have.
NUM_KEPT = 16
# Guides are built a little in each step, while the target runs. The work is counted
# and not timed, since ranks that each have a scheduler must plan the same trees. A
# unit takes about 3 microseconds.
WORK_PER_STEP, WORK_PER_ROW = 800, 8
JSON = StructuredOutputOptions.JSON, StructuredOutputOptions.JSON_OBJECT


class Guide:
    numbers = count()

    def __init__(self, ebnf: str, is_json: bool, hinter: Hinter):
        self.number, self.automaton = next(self.numbers), Automaton(Rules(ebnf))
        self.table: np.ndarray | None = None  # until it is built
        # If texts with the same state have the same mask, this keeps masks by state.
        self.masks: dict[int, bytes] | None = None
        self.work = self._build(is_json, hinter)

    def _build(self, is_json: bool, hinter: Hinter) -> Iterator[int]:
        automaton, kinds = self.automaton, dict[frozenset[int], int]()
        while not automaton.is_built:
            before = automaton.work
            automaton.build_state()
            yield automaton.work - before
        table = np.empty((len(automaton.edges), layout.ROW_SIZE), dtype=np.int32)
        for state, (row, edges) in enumerate(zip(table, automaton.edges, strict=True)):
            row[: layout.WEIGHTS], row[layout.WEIGHTS :] = FORBIDDEN, 0
            row[list(edges)] = list(edges.values())
            if len(edges) <= MAX_BYTES:
                row[layout.KIND] = kinds.setdefault(frozenset(edges), len(kinds) + 1)
                for index, (token, weight) in enumerate(hinter.hints(automaton, state)):
                    row[layout.HINTS + index] = token
                    row.view(np.float32)[layout.WEIGHTS + index] = weight
            yield WORK_PER_ROW
        self.table = table
        # Only EBNF that xgrammar wrote from a schema is trusted to be read rightly.
        if is_json and automaton.rules.is_exact:
            self.masks = {}


@dataclass
class Cursor:
    guide: Guide
    state: int
    num_tokens: int = 0  # that the grammar had been given, in that state


def _pack(spellings: list[bytes]) -> np.ndarray:
    starts = np.cumsum([len(spellings) + 1, *map(len, spellings)])
    text = np.frombuffer(b"".join(spellings), dtype=np.uint8)
    return np.concatenate([starts, text], dtype=np.int32)


class GuideCache:
    def __init__(self, manager: StructuredOutputManager):
        self.manager = manager
        self.guides = LRUCache[object, Guide](NUM_KEPT)
        self.cursors = WeakKeyDictionary[Request, Cursor]()
        self.spellings: list[bytes] = []  # A stop token has none.
        self.hinter: Hinter | None = None
        self.sent: set[int] = set()  # the guides that the runner has
        self.work_left = WORK_PER_STEP

    def keeps_masks(self, request: Request) -> bool:
        cursor = self.cursors.get(request)
        if cursor is None or cursor.guide.masks is None:
            return False
        return cursor.state != LOST and cursor.num_tokens > 0  # It no longer reasons.

    def follow(self, request: Request) -> Cursor | None:
        """Give where the request's text has led, if that is known."""
        assert request.structured_output_request is not None
        grammar = request.structured_output_request.grammar
        if not isinstance(grammar, XgrammarGrammar) or grammar.is_terminated():
            return None
        if (cursor := self.cursors.get(request)) is None:
            guide = self._guide_of(request, grammar)
            cursor = self.cursors[request] = Cursor(guide, guide.automaton.start)
        while cursor.guide.table is None:
            if self.work_left <= 0:
                return None
            self.work_left -= next(cursor.guide.work, 0)
        output, num_tokens = request.output_token_ids, grammar.num_processed_tokens
        if num_tokens > len(output):  # A streaming input has made output into prompt.
            cursor.state = LOST
        elif num_new := num_tokens - cursor.num_tokens:
            texts = [self.spellings[token] for token in output[-num_new:]]
            state = cursor.guide.automaton.follow(cursor.state, b"".join(texts))
            cursor.state = max(state, LOST) if all(texts) else LOST
        cursor.num_tokens = num_tokens
        return None if cursor.state == LOST else cursor

    def end_step(self, cursors: dict[str, Cursor]) -> GuideUpdate:
        """Give the runner the cursors of these requests, and whatever it lacks."""
        self.work_left = WORK_PER_STEP
        if not cursors:
            return GuideUpdate({}, {}, None)
        spellings = None if self.sent else _pack(self.spellings)
        guides = {cursor.guide.number: cursor.guide for cursor in cursors.values()}
        tables = {
            number: guide.table
            for number, guide in guides.items()
            if number not in self.sent and guide.table is not None
        }
        self.sent = set(guides)
        states = {req_id: (c.guide.number, c.state) for req_id, c in cursors.items()}
        return GuideUpdate(states, tables, spellings)

    def _guide_of(self, request: Request, grammar: XgrammarGrammar) -> Guide:
        structured, params = request.structured_output_request, request.sampling_params
        assert structured is not None and params is not None
        kind, source = structured.structured_output_key
        # The stop tokens are part of a mask.
        key = kind, source, frozenset(params.all_stop_token_ids)
        if (guide := self.guides.get(key)) is None:
            self.hinter = self.hinter or self._read_vocabulary()
            guide = Guide(str(grammar.ctx.grammar), kind in JSON, self.hinter)
            self.guides[key] = guide
        return guide

    def _read_vocabulary(self) -> Hinter:
        backend = self.manager.backends["xgrammar"]
        assert isinstance(backend, XgrammarBackend)
        # Only a compiled grammar shows its vocabulary. This one has the special tokens.
        compiled = backend.full_vocab_compiler.compile_grammar('root ::= "a"')
        # xgrammar's own subclass of `bytes` would burden the garbage collector.
        self.spellings = list(map(bytes, compiled.tokenizer_info.decoded_vocab))
        self.spellings += [b""] * (backend.vocab_size - len(self.spellings))
        for token in compiled.tokenizer_info.stop_token_ids:
            self.spellings[token] = b""
        return Hinter(backend.tokenizer, self.spellings)
