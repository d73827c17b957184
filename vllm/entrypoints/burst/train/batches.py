"""Groups replies into rounds for the engine, and examples into batches."""

from collections.abc import Iterable, Iterator, Sequence

from vllm.entrypoints.burst.train.features import Example
from vllm.entrypoints.burst.train.reply_log import Reply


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
    """Texts of like size go together. Both limits count the padding."""

    def size(example: Example) -> tuple[int, int]:
        return min(example.num_anchors, text_anchors), len(example.tokens)

    groups: list[list[Example]] = [[]]
    longest = 0
    for example in sorted(examples, key=size):
        anchors, length = size(example)
        count, longest = len(groups[-1]) + 1, max(longest, length)
        is_full = count * anchors > max_anchors or count * longest > max_tokens
        if count > 1 and is_full:
            groups.append([])
            longest = length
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
