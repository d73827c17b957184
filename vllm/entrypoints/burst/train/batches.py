"""Groups replies into rounds for the engine, and examples into batches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from vllm.entrypoints.burst.train.features import Example
from vllm.entrypoints.burst.train.reply_log import Reply

# A batch is padded to its longest text, so texts are first sorted into classes: those
# under this many tokens, those under twice as many, and so on.
SHORT_TEXT = 512


def rounds(replies: Iterable[Reply], num_tokens: int) -> Iterator[list[Reply]]:
    """Each round ends with the reply that takes it to `num_tokens`."""
    taken, size = [], 0
    for reply in replies:
        taken.append(reply)
        size += len(reply.prompt) + len(reply.tokens)
        if size >= num_tokens:
            yield taken
            taken, size = [], 0
    if taken:
        yield taken


def batches(
    examples: Sequence[Example], text_anchors: int, max_anchors: int, max_tokens: int
) -> list[list[Example]]:
    """Use every anchor once. Both of a batch's limits count the padding.

    A reply with more than `text_anchors` anchors is split into interleaved parts, which
    go to different batches. So a batch has many texts, and a prefill serves many steps.
    """
    by_part = defaultdict(list)
    for example in examples:
        num_parts = math.ceil(example.num_anchors / text_anchors)
        for part in range(num_parts):
            anchors = example.anchors[part::num_parts]
            by_part[part].append(replace(example, anchors=anchors))
    return [
        batch
        for parts in by_part.values()
        for batch in _group_by_size(parts, max_anchors, max_tokens)
    ]


def _group_by_size(
    examples: Sequence[Example], max_anchors: int, max_tokens: int
) -> list[list[Example]]:
    def size(example: Example) -> tuple[int, int, int]:
        length = len(example.tokens)
        return (length // SHORT_TEXT).bit_length(), example.num_anchors, length

    groups: list[list[Example]] = [[]]
    most = longest = 0
    for example in sorted(examples, key=size):
        _, anchors, length = size(example)
        count = len(groups[-1]) + 1
        most, longest = max(most, anchors), max(longest, length)
        if count > 1 and (count * most > max_anchors or count * longest > max_tokens):
            groups.append([])
            most, longest = anchors, length
        groups[-1].append(example)
    return groups


def joined_batches(
    examples: Sequence[Example], max_anchors: int, max_tokens: int
) -> list[list[Example]]:
    """There is no padding, so each text goes into the first batch with room for it."""
    groups: list[list[Example]] = []
    rooms: list[tuple[int, int]] = []
    for example in examples:
        anchors, tokens = example.num_anchors, len(example.tokens)
        fits = (n for n, (a, t) in enumerate(rooms) if anchors <= a and tokens <= t)
        if (index := next(fits, len(groups))) == len(groups):
            groups.append([])
            rooms.append((max_anchors, max_tokens))
        groups[index].append(example)
        rooms[index] = rooms[index][0] - anchors, rooms[index][1] - tokens
    return groups
