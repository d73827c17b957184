"""Token trees on gated delta nets and Mamba2, with one state for each request.

`conv` and `scan` compute a layer's output for every node, and write no state. Once the
paths are known, `commit` replays them on the states of all layers. `prefill` runs short
prompts beside them. The only difference between the two kinds of layer is what a token
adds to the state S, for its key k:

    gated delta net:   S = decay S + rate (v - decay S k) k^T
    Mamba2:            S = decay S + rate v k^T
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from vllm.triton_utils import tl, triton

# A convolution has this many taps, and its state keeps the inputs of all but one.
TAPS = 4


class Heads(NamedTuple):
    """A layer's sizes on this rank, and where its channels begin."""

    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    is_delta_net: bool

    @property
    def channels(self) -> int:
        return 2 * self.num_key_heads * self.key_size + self.num_heads * self.value_size

    @property
    def starts(self) -> tuple[int, int, int]:
        """Give the first channel of queries, keys and values: Mamba2's C, B and x."""
        keys = self.num_key_heads * self.key_size
        if self.is_delta_net:
            return 0, keys, 2 * keys
        return self.channels - keys, self.channels - 2 * keys, 0

    def split(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Give the queries, keys and values of each head, in fp32."""
        keys = self.num_key_heads, self.key_size
        shapes = keys, keys, (self.num_heads, self.value_size)
        return tuple(
            rows[:, start : start + heads * size]
            .unflatten(1, (heads, size))
            .repeat_interleave(self.num_heads // heads, 1)
            .float()
            for start, (heads, size) in zip(self.starts, shapes, strict=True)
        )


class Requests(NamedTuple):
    """The requests of a batch. One that other kernels run has no rows here."""

    query_starts: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests]


class States(NamedTuple):
    """A layer's pages. vLLM keeps the running state where the step's rows end."""

    windows: torch.Tensor  # [blocks, TAPS - 1, channels]
    matrices: torch.Tensor  # [blocks, heads, value size, key size]
    table: torch.Tensor  # [requests, columns]
    block_size: int


class Record(NamedTuple):
    """What a layer keeps of the step's rows for the commit."""

    inputs: torch.Tensor  # [rows, channels] before the convolution
    mixed: torch.Tensor  # [rows, channels] after it
    gates: torch.Tensor  # [rows, heads, 3] fp32: decay, rate, and the key's scale

    @classmethod
    def allocate(
        cls, num_layers: int, num_rows: int, heads: Heads, like: torch.Tensor
    ) -> "Record":
        """Each field gets a first dimension for the layers."""
        inputs, mixed = like.new_zeros(2, num_layers, num_rows, heads.channels)
        shape = num_layers, num_rows, heads.num_heads, 3
        return cls(inputs, mixed, like.new_zeros(shape, dtype=torch.float32))

    def of_layer(self, index: int) -> "Record":
        return Record(*(field[index] for field in self))


@triton.jit
def block_at(
    table_ptr: tl.tensor,  # [columns] of one request
    length: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Give the block for the state that follows `length` tokens."""
    return tl.load(table_ptr + (length - 1) // BLOCK_SIZE).to(tl.int64)


def each_request(
    requests: Requests, states: States, max_nodes: int, max_rows: int
) -> Iterator[tuple[int, slice, int, torch.Tensor, torch.Tensor]]:
    """Yield each request with its rows, block, window and state in fp32.

    Only a dummy run exceeds the limits. A prompt of one token may come with drafts,
    and then starts from zeros.
    """
    for request, (start, end) in enumerate(pairwise(requests.query_starts.tolist())):
        if 0 < end - start <= max_nodes and end <= max_rows:
            length = int(requests.seq_lens[request])
            block = int(states.table[request, (length - 1) // states.block_size])
            window, matrix = states.windows[block], states.matrices[block].float()
            if length == end - start:
                window, matrix = torch.zeros_like(window), torch.zeros_like(matrix)
            yield request, slice(start, end), block, window, matrix
