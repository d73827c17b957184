"""The target's replies, as token ids in a file that only grows."""

import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_LOG_BYTES = 2 << 30


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    # How the tokens were drawn from the target's logits. A temperature of 0 says that
    # the logits are no guide, and that the draft should learn the tokens themselves.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def num_anchors(self) -> int:
        """Drafting can start from each token of the reply that has a successor."""
        return max(len(self.tokens) - 1, 0)


class ReplyLog:
    """Memory holds only where each line starts, and which requests are answered."""

    def __init__(self, file: Path, max_length: int = sys.maxsize):
        """A reply is left out if it and its prompt have over `max_length` tokens."""
        self.file, self.max_length = file, max_length
        self.answered: set[int] = set()
        self.seconds = 0.0  # The time that writing the replies has taken.
        self.num_anchors = self.num_bytes = 0
        self._offsets: list[int] = []
        file.touch()
        with file.open("r+b") as lines:
            for line in lines:
                if line.endswith(b"\n"):  # A killed run may leave part of a line.
                    index, seconds, fields = json.loads(line)
                    self._count(index, seconds, Reply(**fields), len(line))
            lines.truncate(self.num_bytes)

    def __len__(self) -> int:
        return len(self._offsets)

    @property
    def is_full(self) -> bool:
        return self.num_bytes >= MAX_LOG_BYTES

    def add(self, index: int, seconds: float, reply: Reply) -> None:
        line = json.dumps([index, seconds, vars(reply)], separators=(",", ":")) + "\n"
        with self.file.open("a") as lines:
            lines.write(line)
        self._count(index, seconds, reply, len(line))

    def shuffled(self, rng: random.Random) -> Iterator[Reply]:
        """Yield each reply that has anything to draft, once."""
        with self.file.open("rb") as lines:
            for offset in rng.sample(self._offsets, len(self._offsets)):
                lines.seek(offset)
                yield Reply(**json.loads(lines.readline())[2])

    def _count(self, index: int, seconds: float, reply: Reply, size: int) -> None:
        if reply.num_anchors and len(reply.prompt + reply.tokens) <= self.max_length:
            self._offsets.append(self.num_bytes)
            self.num_anchors += reply.num_anchors
        self.answered.add(index)
        self.seconds = seconds
        self.num_bytes += size
