"""A sketch is a 4-bit copy of an LM head, good enough to tell which rows to score.

It needs no calibration. Taking away the mean row shifts all of a position's logits
alike, and a Hadamard rotation of each 64 columns, applied to the hidden states too,
changes no product. What is left is close to Gaussian, so one step a row suits it.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F

from vllm.triton_utils import tl

HADAMARD = tl.constexpr(64)  # This size and GROUP are guesses.
# The scan keeps one token of each group. Neighbours in a vocabulary are often rivals
# (digits, punctuation), so token t is in group t % groups, at place t // groups.
GROUP = tl.constexpr(32)
# Rows and bytes are padded to multiples of these.
TILE_ROWS, TILE_BYTES = 128, 128
# Of all 16-level uniform quantizers, the one with this step has the least squared error
# on a Gaussian. The step is in standard deviations.
STEP = 0.3352
CHUNK_ELEMENTS = 1 << 22


def rotate(x: torch.Tensor, width: int) -> torch.Tensor:
    """Returns the unnormalized Hadamard rotation of `x`, zero-padded to `width`."""
    signs = pair = torch.tensor([[1.0, 1], [1, -1]], device=x.device).float()
    while len(signs) < HADAMARD.value:
        signs = torch.kron(signs, pair)
    padded = F.pad(x.float(), (0, width - x.shape[1]))
    return (padded.view(-1, len(signs)) @ signs).view(len(x), width)


class Sketch(NamedTuple):
    """Byte j of a row holds column j in its low half, and j + bytes in its high one."""

    codes: torch.Tensor  # [groups * GROUP, bytes] int8
    steps: torch.Tensor  # [groups * GROUP] fp32
    tokens: int

    @classmethod
    def of(cls, head: torch.Tensor) -> Self:
        tokens, size = head.shape
        rows = -(-tokens // TILE_ROWS) * TILE_ROWS
        count = -(-size // (2 * TILE_BYTES)) * TILE_BYTES
        codes = head.new_empty(rows, count, dtype=torch.int8)
        sketch = cls(codes, head.new_empty(rows, dtype=torch.float32), tokens)
        sketch.refresh(head)
        return sketch

    @property
    def groups(self) -> int:
        return len(self.codes) // GROUP.value

    @property
    def width(self) -> int:
        return self.codes.shape[1] * 2

    def token_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows % GROUP.value * self.groups + rows // GROUP.value

    def refresh(self, head: torch.Tensor) -> None:
        """Quantizes `head` in chunks, and in place so that CUDA graphs see it."""
        piece = max(CHUNK_ELEMENTS // self.width, 1)
        total = sum(part.sum(0, dtype=torch.float32) for part in head.split(piece))
        real = -(-head.shape[1] // HADAMARD.value) * HADAMARD.value
        for rows in torch.arange(len(self.codes), device=head.device).split(piece):
            tokens = self.token_of(rows).clamp(max=self.tokens - 1)
            x = rotate(head[tokens] - total / self.tokens, self.width)
            steps = (x.norm(dim=1) * (STEP / real**0.5)).clamp(min=1e-20)
            low, high = (x / steps[:, None] + 8).clamp(0, 15).byte().chunk(2, 1)
            self.codes[rows] = (low | high << 4).view(torch.int8)
            self.steps[rows] = steps
