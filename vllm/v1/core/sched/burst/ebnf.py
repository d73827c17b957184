"""Reads the EBNF that xgrammar prints, as rules over bytes.

xgrammar can also serialize its own automata, but that takes seconds for twenty tools.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

STRING = r'"(?:[^"\\]|\\.)*"'
RULE = re.compile(r"^(\S+) ::= (.*(?:\n[ )].*)*)", re.MULTILINE)
WORD = re.compile(
    rf"(?P<string>{STRING})"
    r"|\[(?P<chars>(?:[^\]\\]|\\.)*)\](?P<star>\*)?"
    rf"|(?P<pattern>Regex\({STRING}, json_string=true\))"
    r"|(?P<rule>[\w.-]+)(?P<bounds>\{\d+, -?\d+\})?(?![\w.({-])"
    r"|(?P<lookahead>\(=.*)|(?P<bar>\|)|[ ()]|(?P<unknown>.)"
)
CHARACTER = re.compile(r"\\(?:x..|u.{4}|U.{8}|.)|.", re.DOTALL)
ESCAPES = dict(zip("0abtnvfre", (0, 7, 8, 9, 10, 11, 12, 13, 27), strict=True))
ASCII, ANY = frozenset(range(128)), frozenset(range(256))
TRAILING = frozenset(range(0x80, 0xC0))
# These are the first bytes of characters that have one, two and three more.
LEADING = range(0xC0, 0xE0), range(0xE0, 0xF0), range(0xF0, 0xF8)
# A rule with more characters than these would hold up a step.
MAX_RULE, MAX_DISPATCH = 16_384, 1024


class Element(NamedTuple):
    """It matches one of some bytes, or a rule by its name. None is not understood."""

    what: frozenset[int] | str | None
    repeats: bool = False  # any number of times, or none


Alternatives = list[list[Element]]
NOT_UNDERSTOOD: Alternatives = [[Element(None)]]


def _code_point(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    if len(character) == 2 and character[1] in ESCAPES:
        return ESCAPES[character[1]]
    return ord(character[-1])


def _bytes_of(string: str) -> bytes:
    points = map(_code_point, CHARACTER.findall(string[1:-1]))
    return "".join(map(chr, points)).encode(errors="surrogatepass")


def _one_of(values: Iterable[int]) -> Element:
    return Element(frozenset(values))


class Rules:
    """Parses each rule when it is first asked for.

    Where the text has bounds or patterns, the rules allow more than it does.
    """

    def __init__(self, text: str):
        self.bodies: dict[str, str] = dict(RULE.findall(text))
        self.parsed: dict[str, Alternatives] = {}
        self.is_exact = True  # so far

    def __getitem__(self, name: str) -> Alternatives:
        if name not in self.parsed:
            body = self.bodies.get(name, "?")
            is_dispatch = body.startswith("TagDispatch(")
            limit = MAX_DISPATCH if is_dispatch else MAX_RULE
            if len(body) > limit:
                self.parsed[name] = NOT_UNDERSTOOD
            elif is_dispatch:
                self.parsed[name] = self._parse_dispatch(name, body)
            else:
                self.parsed[name] = self._parse(body)
        return self.parsed[name]

    def _parse(self, body: str) -> Alternatives:
        alternatives: Alternatives = [[]]
        for word in WORD.finditer(body):
            sequence = alternatives[-1]
            if word["unknown"]:
                return NOT_UNDERSTOOD
            if word["bar"]:
                alternatives.append([])
            elif word["string"]:
                sequence += [_one_of([byte]) for byte in _bytes_of(word["string"])]
            elif word["chars"] is not None:
                chars = self._parse_class(word["chars"])
                sequence.append(Element(chars, bool(word["star"])))
            elif word["pattern"]:
                self.is_exact = False
                escape = [_one_of(b"\\"), Element(ANY)]
                self.parsed[" pattern"] = [[Element(ANY - set(b'"\\'))], escape]
                sequence.append(Element(" pattern", repeats=True))
            elif word["rule"]:
                self.is_exact &= not word["bounds"]
                sequence.append(Element(word["rule"], bool(word["bounds"])))
        return alternatives

    def _parse_class(self, text: str) -> frozenset[int] | str:
        is_negated = text.startswith("^")
        characters, ranges = CHARACTER.findall(text[is_negated:]), []
        while characters:
            size = 3 if characters[1:2] == ["-"] and len(characters) > 2 else 1
            ends = characters[0], characters[size - 1]
            ranges.append([*map(_code_point, ends)])
            del characters[:size]
        listed = {x for low, high in ranges for x in range(low, min(high + 1, 128))}
        single = ASCII - listed if is_negated else frozenset(listed)
        if any(high >= 128 for _, high in ranges):
            self.is_exact = False
        elif not is_negated:
            return single
        self.parsed[name := f"[{text}]"] = [[Element(single)]] + [
            [_one_of(first), *[Element(TRAILING)] * more]
            for more, first in enumerate(LEADING, 1)
        ]
        return name

    def _parse_dispatch(self, name: str, body: str) -> Alternatives:
        """Free text gets a rule for each part of a trigger that it may end with."""
        self.is_exact = False
        pairs = re.findall(rf"\(({STRING}), ([\w.-]+)\)", body)
        tags = {_bytes_of(trigger): rule for trigger, rule in pairs}
        parts = sorted({b"", *(tag[:n] for tag in tags for n in range(len(tag)))})
        names = {part: f"{name} {part!r}" for part in parts}
        again = [Element(names[b""])] * ("loop_after_dispatch=true" in body)
        used = sorted(set(b"".join(tags)))
        for part in parts:
            alternatives, others = [], set(ANY)
            for byte in used:
                text = part + bytes([byte])
                while text not in names and text not in tags:
                    text = text[1:]
                if text:
                    rule = tags.get(text) or names[text]
                    then = again * (text in tags)
                    alternatives.append([_one_of([byte]), Element(rule), *then])
                    others.remove(byte)
            onwards = [_one_of(others), Element(names[b""])]
            self.parsed[names[part]] = [[], onwards, *alternatives]
        return self.parsed[names[b""]]
