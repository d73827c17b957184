"""Names the tokens that a grammar makes likely in a state, whatever the draft says.

A grammar forces bytes and not tokens, and JSON allows whitespace between them. So a
hint is the first token of the text as it is usually written, and is never certain.
"""

from functools import lru_cache

from vllm.tokenizers import TokenizerLike
from vllm.v1.core.sched.burst.automaton import Automaton
from vllm.v1.spec_decode.burst.guides import NUM_HINTS

SPACE, COMMA, SEPARATORS, WHITESPACE = ord(" "), ord(","), b",:", frozenset(b" \t\n\r")
# A state that allows more bytes than this is in free text. A JSON value starts with 22.
MAX_BYTES = 24
# A state with more ways on than this, whitespace aside, gets no hints for them.
MAX_WAYS = 6
# This much text is enough to settle its first token.
TEXT_SIZE = 20
# These were chosen with the shipped DFlash draft, on schemas and prompts of our own.
# The ways on share the first weight, or the second if whitespace may come first. A
# model that did not expect a forced text spells it out, so its start gets the third.
FORCED_WEIGHT, SPACED_WEIGHT, SPELLED_WEIGHT = 0.5, 0.1, 0.15


def _ways(edges: dict[int, int]) -> list[int]:
    return sorted(edges.keys() - WHITESPACE if len(edges) > 1 else edges)


def _usual_text(automaton: Automaton, state: int, text: bytes) -> bytes:
    """Go on after `text` up to the next choice, spaced as `json.dumps` would."""
    state = automaton.follow(state, text)
    while (
        len(text) < TEXT_SIZE and 0 < len(edges := automaton.edges[state]) <= MAX_BYTES
    ):
        ways = _ways(edges)
        if text[-1] in SEPARATORS and SPACE in edges:
            byte = SPACE
        elif len(ways) == 1:
            byte = ways[0]
        elif len(ways) == 2 and COMMA in ways:
            byte = COMMA
        else:
            break
        text, state = text + bytes([byte]), edges[byte]
    return text


class Hinter:
    def __init__(self, tokenizer: TokenizerLike, spellings: list[bytes]):
        self.tokenizer, self.spellings = tokenizer, spellings
        self.first_token = lru_cache(4096)(self._first_token)

    def hints(self, automaton: Automaton, state: int) -> list[tuple[int, float]]:
        """Give tokens and their weights, for a state that is not in free text."""
        edges, texts = automaton.edges[state], []
        ways, is_spaced = _ways(edges), SPACE in edges and len(edges) > 1
        if len(ways) > MAX_WAYS:
            texts = [(b" ", SPACED_WEIGHT)] * (edges.get(SPACE) == state)
            ways = []
        for byte in ways:
            start = bytes([byte])
            if is_spaced and byte not in SEPARATORS:
                start = b" " + start
            if automaton.follow(state, start) < 0:  # Here a space is a way of its own.
                start = bytes([byte])
            weight = SPACED_WEIGHT if is_spaced else FORCED_WEIGHT
            texts.append((_usual_text(automaton, state, start), weight / len(ways)))
        if len(edges) == 1:
            texts += [(texts[0][0][:size], SPELLED_WEIGHT) for size in (1, 2)]
        weights: dict[int, float] = {}
        for text, weight in texts:
            if (token := self.first_token(text)) is not None:
                weights[token] = weights.get(token, 0.0) + weight
        return sorted(weights.items(), key=lambda hint: -hint[1])[:NUM_HINTS]

    def _first_token(self, text: bytes) -> int | None:
        """There is none inside a character, or if the tokenizer adds a space."""
        string = text.decode(errors="ignore")
        tokens = self.tokenizer.encode(string, add_special_tokens=False)
        if tokens and tokens[0] < len(self.spellings):
            spelling = self.spellings[tokens[0]]
            if spelling and text.startswith(spelling):
                return tokens[0]
        return None
