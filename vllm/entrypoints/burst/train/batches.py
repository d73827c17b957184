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
    """Replies of like length go together. Both limits count the padding."""
    groups: list[list[Example]] = [[]]
    longest = 0
    for example in sorted(examples, key=lambda each: each.num_anchors):
        count, longest = len(groups[-1]) + 1, max(longest, len(example.tokens))
        num_anchors = count * min(example.num_anchors, text_anchors)
        if count > 1 and (num_anchors > max_anchors or count * longest > max_tokens):
            groups.append([])
            longest = len(example.tokens)
        groups[-1].append(example)
    return groups
