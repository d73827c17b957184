"""Walks each request's guide as its tree grows, so that the tree obeys its grammar.

The host learns a step's tokens only after the next trees are grown. So it sends the
state before them, and the device goes on from there. A guide decides no output.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.spec_decode.burst import guides as layout
from vllm.v1.spec_decode.burst.guides import GuideUpdate

NUM_HINTS, HINTS, WEIGHTS, KIND, ROW_SIZE = map(
    tl.constexpr,
    (layout.NUM_HINTS, layout.HINTS, layout.WEIGHTS, layout.KIND, layout.ROW_SIZE),
)
# A guided child carries its state above its token, in one int32.
TOKEN_BITS = tl.constexpr(19)
MAX_VOCAB = 1 << TOKEN_BITS.value
# Outside free text, a request's *habit* is the token that it last chose after the same
# token, in a state of the same kind. That is how its indentation is learned.
NUM_HABITS = tl.constexpr(512)
# These were chosen with the shipped DFlash draft, on schemas and prompts of our own.
# They are the weights of a habit, and of all allowed tokens that are no candidates.
HABIT_WEIGHT, OTHERS_WEIGHT = tl.constexpr(1.5), tl.constexpr(0.08)


class GuideTensors(NamedTuple):
    """These tensors never move, so a CUDA graph may read them."""

    # [slots, 3] the state or 0, and the addresses of the guide and of the spellings
    cursors: torch.Tensor
    habits: torch.Tensor  # [slots, NUM_HABITS] tokens, or -1
    texts: torch.Tensor  # [slots, text_stride] of prompt and output
    text_stride: tl.constexpr
    vocab: tl.constexpr


class Child(NamedTuple):
    prob: float
    token: int
    place: int  # among its parent's children
    state: int = layout.LOST


@triton.jit
def has_guide(guides: GuideTensors, slot: tl.tensor) -> tl.tensor:
    return tl.load(guides.cursors + slot * 3) > 0


@triton.jit
def _pointers(guides: GuideTensors, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    table = tl.load(guides.cursors + slot * 3 + 1).to(tl.pointer_type(tl.int32))
    spellings = tl.load(guides.cursors + slot * 3 + 2).to(tl.pointer_type(tl.int32))
    return table, spellings


@triton.jit
def _habit(
    guides: GuideTensors, slot: tl.tensor, kind: tl.tensor, previous: tl.tensor
) -> tl.tensor:
    return guides.habits + slot * NUM_HABITS + (kind * 97 + previous & NUM_HABITS - 1)


@triton.jit
def enter_guide(
    guides: GuideTensors, slot: tl.tensor, position: tl.tensor, num_sampled: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Follow the step's tokens up to `position`. Give the state and last token."""
    state = tl.load(guides.cursors + slot * 3).to(tl.int32)
    table, spellings = _pointers(guides, slot)
    text = guides.texts + slot * guides.text_stride + position - num_sampled
    token = tl.load(text).to(tl.int32)
    for index in range(num_sampled):
        previous, token = token, tl.load(text + index + 1).to(tl.int32)
        kind = tl.load(table + state * ROW_SIZE + KIND)
        tl.store(_habit(guides, slot, kind, previous), token, kind > 0)
        is_known = (token >= 0) & (token < guides.vocab)
        first = tl.load(spellings + token, is_known, 0)
        for at in range(first, tl.load(spellings + token + 1, is_known, 0)):
            byte = tl.load(spellings + at)
            state = tl.maximum(tl.load(table + state * ROW_SIZE + byte), 0)
    tl.debug_barrier()  # One thread has stored the habits, and all will load them.
    return state, token


@triton.jit
def guide_children(
    guides: GuideTensors,
    slot: tl.tensor,
    state: tl.tensor,
    previous: tl.tensor,  # the node's own token
    tokens: tl.tensor,  # [CHILDREN] the draft's, best first, and last the lookup's
    probs: tl.tensor,  # [CHILDREN] -1 for none
    scale: tl.tensor,  # what all of the draft's candidates weigh
    CHILDREN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Give the allowed children, each packed with its state, and their probabilities.

    Hints and the habit take the places of the draft's last candidates, unless they are
    among its earlier ones or are the lookup's token.
    """
    table, spellings = _pointers(guides, slot)
    row, child = table + state * ROW_SIZE, tl.arange(0, CHILDREN)
    kind, given = tl.load(row + KIND), tl.maximum(probs, 0.0)
    ids, weights = tl.where(probs >= 0, tokens, -1), given
    if kind > 0:
        for hint in tl.static_range(NUM_HINTS + 1):
            if hint < NUM_HINTS:
                token = tl.load(row + HINTS + hint)
                weight = tl.load(row + WEIGHTS + hint).to(tl.float32, bitcast=True)
            else:
                token = tl.load(_habit(guides, slot, kind, previous))
                weight = tl.full([], HABIT_WEIGHT, tl.float32)
            place = CHILDREN - 2 - NUM_HINTS + hint
            is_twin = ids == token
            stays = is_twin & ((child <= place) | (child == CHILDREN - 1))
            takes = (child == place) & (token >= 0) & (tl.max(stays.to(tl.int32)) == 0)
            ids = tl.where(takes, token, tl.where(is_twin & ~stays, -1, ids))
            weights = tl.where(takes, 0.0, weights)
            weights += tl.where(takes | stays, weight * scale, 0.0)
    exists = (ids >= 0) & (ids < guides.vocab)

    first = tl.load(spellings + ids, exists, 0)
    size = tl.load(spellings + ids + 1, exists, 0) - first
    states = tl.where(size > 0, state, -1)
    for index in range(tl.max(size)):
        goes_on = (index < size) & (states > 0)
        byte = tl.load(spellings + first + index, goes_on, 0)
        after = tl.load(table + states * ROW_SIZE + byte, goes_on, 0)
        states = tl.where(goes_on, after, states)

    weights = tl.where(states >= 0, weights, 0.0)
    others = tl.where(kind > 0, OTHERS_WEIGHT * scale, 1 - tl.sum(given))
    total = tl.sum(weights) + tl.maximum(others, 1e-4)
    packed = tl.where(states >= 0, states << TOKEN_BITS | ids, 0)
    return packed, tl.where(states >= 0, weights / total, -1.0)


@triton.jit
def unpack_child(child: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    state = tl.maximum(child, 0) >> TOKEN_BITS
    return state, child - (state << TOKEN_BITS)


class Guides:
    """Holds the guides in use. `enter` and `children` are the kernel's reference."""

    def __init__(self, texts: torch.Tensor, vocab_size: int, device: torch.device):
        self.device, size = device, len(texts)
        self.tensors = GuideTensors(
            torch.zeros(size, 3, dtype=torch.int64, device=device),
            torch.zeros(size, NUM_HABITS.value, dtype=torch.int32, device=device),
            texts,
            tl.constexpr(texts.stride(0)),
            tl.constexpr(vocab_size),
        )
        self.spellings = torch.empty(0)
        self.tables: dict[int, torch.Tensor] = {}  # by number
        self.in_use: dict[int, torch.Tensor] = {}  # by slot, in this step
        self.owners: dict[int, str] = {}  # the request whose habits each slot has

    def update(self, update: GuideUpdate | None, slots: Mapping[str, int]) -> None:
        """Call this in each step. It does nothing while no request has a guide."""
        was_used, self.in_use = bool(self.in_use), {}
        if not (update and update.states):
            if was_used:
                self.tensors.cursors.zero_()
            return
        # A message's buffer may be used again, and a CPU's tensor would share it.
        if update.spellings is not None:
            self.spellings = async_tensor_h2d(update.spellings.copy(), self.device)
        for number, table in update.tables.items():
            self.tables[number] = async_tensor_h2d(table.copy(), self.device)
        self.tables = {n: self.tables[n] for n, _ in update.states.values()}
        cursors = np.zeros(self.tensors.cursors.shape, dtype=np.int64)
        for req_id, (number, state) in update.states.items():
            slot = slots[req_id]
            self.in_use[slot] = guide = self.tables[number]
            cursors[slot] = state, guide.data_ptr(), self.spellings.data_ptr()
            if self.owners.get(slot) != req_id:
                self.owners[slot] = req_id
                self.tensors.habits[slot].fill_(-1)
        async_tensor_h2d(cursors, out=self.tensors.cursors)

    def enter(self, slot: int, position: int, num_sampled: int) -> tuple[int, int]:
        if not (state := int(self.tensors.cursors[slot, 0])):
            return state, 0
        text = self.tensors.texts[slot, position - num_sampled : position + 1].tolist()
        for previous, token in pairwise(text):
            if kind := int(self.in_use[slot][state, layout.KIND]):
                self._habit(slot, kind, previous).fill_(token)
            state = max(self._follow(slot, state, self._spell(token)), layout.LOST)
        return state, text[-1]

    def children(
        self,
        slot: int,
        state: int,
        previous: int,
        offered: list[Child],
        scale: float,
        last: int,  # the lookup's place
    ) -> list[Child]:
        row = self.in_use[slot][state]
        kind, hints = int(row[layout.KIND]), row[layout.HINTS : layout.WEIGHTS].tolist()
        hints.append(int(self._habit(slot, kind, previous)) if kind else -1)
        weights = row[layout.WEIGHTS : layout.KIND].view(torch.float32).tolist()
        weights = [scale * weight for weight in (*weights, HABIT_WEIGHT.value)]
        children = {child.place: child for child in offered}
        for hint in map(Child, weights, hints, range(last - len(hints), last)):
            if hint.token < 0:
                continue
            for twin in [x for x in children.values() if x.token == hint.token]:
                del children[twin.place]
                if not hint.place < twin.place < last:
                    hint = twin._replace(prob=twin.prob + hint.prob)
            children[hint.place] = hint
        allowed = []
        for _, child in sorted(children.items()):
            text = self._spell(child.token)
            if text and (after := self._follow(slot, state, text)) >= 0:
                allowed.append(child._replace(state=after))
        unoffered = 1 - sum(child.prob for child in offered)
        total = max(OTHERS_WEIGHT.value * scale if kind else unoffered, 1e-4)
        total += sum(child.prob for child in allowed)
        return [child._replace(prob=child.prob / total) for child in allowed]

    def _habit(self, slot: int, kind: int, previous: int) -> torch.Tensor:
        return self.tensors.habits[slot, (kind * 97 + previous) % NUM_HABITS.value]

    def _spell(self, token: int) -> list[int]:
        if not 0 <= token < self.tensors.vocab.value:
            return []
        first, end = self.spellings[token : token + 2].tolist()
        return self.spellings[first:end].tolist()

    def _follow(self, slot: int, state: int, text: list[int]) -> int:
        for byte in text:
            if (state := int(self.in_use[slot][state, byte])) == layout.FORBIDDEN:
                break
        return state
