"""Forces the end of reasoning in each row whose text has spent its thinking budget."""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.history import (
    History,
    load_length,
    load_parent,
    load_token,
    locate_row,
)

# vLLM gives a forced token this logit.
FORCED = tl.constexpr(1e9)


class Thinking(NamedTuple):
    budgets: torch.Tensor  # [slots] -1 for none
    # These say where the accepted text's last `start` and `end` begin, or are -1.
    last_starts: torch.Tensor  # [slots]
    last_ends: torch.Tensor  # [slots]
    # These tokens open reasoning, close it, and are forced once the budget is spent.
    start: torch.Tensor
    end: torch.Tensor
    forced_end: torch.Tensor


@triton.jit
def _ends_with(
    history: History,
    slot: tl.tensor,
    tree_tokens: tl.tensor,
    node: tl.tensor,
    marker_ptr: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    length, matches = load_length(history, slot, node), node >= 0
    for back in range(1, size + 1):
        token = load_token(history, slot, tree_tokens, node, length - back)
        matches &= token == tl.load(marker_ptr + size - back)
        node = load_parent(history, slot, node)
    return matches


@triton.jit
def _end_thinking_kernel(
    logits_ptr: tl.tensor,  # in and out [rows, vocabulary]
    logits_stride: tl.tensor,
    history: History,
    thinking: Thinking,
    START: tl.constexpr,  # These three are the lengths of the markers.
    END: tl.constexpr,
    FORCED_END: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, own_node, tree_tokens = locate_row(history, row)
    budget = tl.load(thinking.budgets + slot)
    if budget < 0:
        return
    opened, node = tl.load(thinking.last_starts + slot), own_node
    closed = tl.load(thinking.last_ends + slot)
    while node > 0:
        length = load_length(history, slot, node)
        opens = _ends_with(history, slot, tree_tokens, node, thinking.start, START)
        closes = _ends_with(history, slot, tree_tokens, node, thinking.end, END)
        opened = tl.maximum(opened, tl.where(opens, length - START, -1))
        closed = tl.maximum(closed, tl.where(closes, length - END, -1))
        node = load_parent(history, slot, node)
    spent = load_length(history, slot, own_node) - opened - START
    if (opened > closed) & (spent >= budget):
        written, forced_end = 0 * own_node, thinking.forced_end
        for size in range(1, FORCED_END):
            begun = _ends_with(history, slot, tree_tokens, own_node, forced_end, size)
            written = tl.where(begun, size, written)
        tl.store(
            logits_ptr + row * logits_stride + tl.load(forced_end + written), FORCED
        )


def end_thinking_triton(
    logits: torch.Tensor, history: History, thinking: Thinking
) -> None:
    sizes = len(thinking.start), len(thinking.end), len(thinking.forced_end)
    _end_thinking_kernel[(len(logits),)](
        logits, logits.stride(0), history, thinking, *sizes, num_warps=1
    )


def _last_place(text: list[int], accepted: int, marker: list[int], known: int) -> int:
    """Find the last marker that ends in a draft, or else give the `known` place."""
    places = range(max(accepted - len(marker) + 1, 0), len(text))
    return max([known, *(at for at in places if text[at : at + len(marker)] == marker)])


def end_thinking_reference(
    logits: torch.Tensor, history: History, thinking: Thinking
) -> None:
    start, end, forced_end = (marker.tolist() for marker in thinking[3:])
    for row, slot in enumerate(history.slots.tolist()):
        if (budget := int(thinking.budgets[slot])) < 0:
            continue
        text, accepted = history.text(row), int(history.lengths[slot])
        opened = _last_place(text, accepted, start, int(thinking.last_starts[slot]))
        closed = _last_place(text, accepted, end, int(thinking.last_ends[slot]))
        if opened > closed and len(text) - opened - len(start) >= budget:
            begun = (n for n in range(len(forced_end)) if text[-n:] == forced_end[:n])
            logits[row, forced_end[max(begun, default=0)]] = FORCED.value


end_thinking = by_device(end_thinking_triton, end_thinking_reference)
