"""Unfolds a grammar's rules into a deterministic automaton over bytes."""

from collections import defaultdict

from vllm.v1.core.sched.burst.ebnf import Element, Rules
from vllm.v1.spec_decode.burst.guides import FORBIDDEN, LOST

# Text leads to `LOST` past any of these limits, or inside a rule that is inside itself.
MAX_STATES, MAX_STACKS = 4096, 512

# A place is an index into `Automaton.elements`. A stack has the places that are still
# to be matched, the next one last. A rule that ends in another leaves nothing on it.
Stack = tuple[int, ...]


class Automaton:
    """A state is a set of stacks. It is built a state at a time, breadth first."""

    def __init__(self, rules: Rules):
        self.rules = rules
        # Each sequence of a rule is laid out here, with None after it.
        self.elements: list[Element | None] = [Element("root"), None]
        self.owners = ["", ""]  # the rule of each place
        self.starts: dict[str, list[Stack]] = {}
        self.numbers: dict[frozenset[Stack], int] = {}  # before and after `_close`
        self.states: list[frozenset[Stack]] = [frozenset()]
        # For each state that is built, this has the state after each allowed byte.
        self.edges: list[dict[int, int]] = [dict.fromkeys(range(256), LOST)]
        self.work = 0  # It counts the stacks that were looked at.
        self.start = self._number(frozenset([(0,)]))

    @property
    def is_built(self) -> bool:
        return len(self.edges) == len(self.states)

    def follow(self, state: int, text: bytes) -> int:
        for byte in text:
            if (state := self.edges[state].get(byte, FORBIDDEN)) == FORBIDDEN:
                break
        return state

    def build_state(self) -> None:
        moves: dict[frozenset[int], set[Stack]] = defaultdict(set)
        for stack in filter(None, self.states[len(self.edges)]):
            element = self.elements[stack[-1]]
            assert element and isinstance(element.what, frozenset)
            moves[element.what].add(stack if element.repeats else self._pop(stack))
        groups: list[tuple[frozenset[int], frozenset[Stack]]] = []
        for values, stacks in moves.items():  # Split the bytes into disjoint groups.
            parts = [(theirs - values, after) for theirs, after in groups]
            parts += [(theirs & values, after | stacks) for theirs, after in groups]
            new = values.difference(*(theirs for theirs, _ in groups))
            groups = [part for part in (*parts, (new, frozenset(stacks))) if part[0]]
        edges: dict[int, int] = {}
        for values, after in groups:
            edges |= dict.fromkeys(values, self._number(after))
        self.edges.append(edges)
        self.work += len(groups)

    def _number(self, stacks: frozenset[Stack]) -> int:
        if stacks not in self.numbers:
            is_full, number = len(self.states) == MAX_STATES, LOST
            if not any(map(self._is_nested, stacks)) and (state := self._close(stacks)):
                number = self.numbers.get(state, LOST if is_full else len(self.states))
                if number == len(self.states):
                    self.numbers[state] = number
                    self.states.append(state)
            self.numbers[stacks] = number
        return self.numbers[stacks]

    def _is_nested(self, stack: Stack) -> bool:
        return len({self.owners[place] for place in stack}) < len(stack)

    def _close(self, stacks: frozenset[Stack]) -> frozenset[Stack] | None:
        """Enter rules until each stack is empty or waits for a byte."""
        seen, unseen, closed = set(), list(stacks), []
        while unseen:
            if (stack := unseen.pop()) in seen:
                continue
            seen.add(stack)
            self.work += 1
            if not (element := self.elements[stack[-1]] if stack else None):
                closed.append(stack)
                continue
            if element.what is None or len(seen) > MAX_STACKS:
                return None
            if element.repeats:
                unseen.append(self._pop(stack))
            if isinstance(element.what, str):
                after = stack if element.repeats else self._pop(stack)
                unseen += [after + start for start in self._starts(element.what)]
            else:
                closed.append(stack)
        return frozenset(closed)

    def _pop(self, stack: Stack) -> Stack:
        place = stack[-1] + 1
        return (*stack[:-1], place) if self.elements[place] else stack[:-1]

    def _starts(self, rule: str) -> list[Stack]:
        if rule not in self.starts:
            self.starts[rule] = []
            for sequence in self.rules[rule]:
                self.starts[rule].append((len(self.elements),) if sequence else ())
                self.elements += [*sequence, None]
                self.owners += [rule] * (len(sequence) + 1)
        return self.starts[rule]
