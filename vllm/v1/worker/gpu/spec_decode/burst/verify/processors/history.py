"""The text that a row of logits follows: its request's, and then its node's path.

vLLM's processors take the rows before a row for its drafts. In a tree, most of those
are other branches. Kernels here read the text backwards, from a node to its parent.
"""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton


class History(NamedTuple):
    slots: torch.Tensor  # [rows]
    nodes: torch.Tensor  # [rows] 0 for the root, which is the request's newest token
    row_tokens: torch.Tensor  # [rows] indices into `input_ids`
    input_ids: torch.Tensor  # [tokens]
    parents: torch.Tensor  # [slots, max_nodes]
    depths: torch.Tensor  # [slots, max_nodes]
    texts: torch.Tensor  # [slots, max_len] the accepted tokens, with the prompt
    lengths: torch.Tensor  # [slots]
    max_nodes: int
    max_len: int

    def drafts(self, row: int) -> list[int]:
        """Give the tokens of the path to a row's node, without the root's."""
        node, parents = int(self.nodes[row]), self.parents[self.slots[row]].tolist()
        tokens = self.input_ids[int(self.row_tokens[row]) - node :][: node + 1].tolist()
        path: list[int] = []
        while node:
            path.insert(0, tokens[node])
            node = parents[node]
        return path

    def text(self, row: int) -> list[int]:
        slot = self.slots[row]
        return self.texts[slot, : int(self.lengths[slot])].tolist() + self.drafts(row)


@triton.jit
def locate_row(
    history: History, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give a row's slot, its node, and a pointer to the tokens of its tree's nodes."""
    slot, node = tl.load(history.slots + row).to(tl.int64), tl.load(history.nodes + row)
    return slot, node, history.input_ids + tl.load(history.row_tokens + row) - node


@triton.jit
def load_parent(history: History, slot: tl.tensor, node: tl.tensor) -> tl.tensor:
    """The root is its own parent, so a walk stays there while it reads the text."""
    return tl.load(history.parents + slot * history.max_nodes + node)


@triton.jit
def load_length(history: History, slot: tl.tensor, node: tl.tensor) -> tl.tensor:
    depth = tl.load(history.depths + slot * history.max_nodes + node)
    return tl.load(history.lengths + slot) + depth


@triton.jit
def load_token(
    history: History,
    slot: tl.tensor,
    tree_tokens: tl.tensor,
    node: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    """Give a draft's token, or at the root the text's. Before the text it is -1."""
    place = history.texts + slot * history.max_len + position
    accepted = tl.load(place, (node == 0) & (position >= 0), -1)
    return tl.where(node > 0, tl.load(tree_tokens + node), accepted)
