"""FP4 expert weights are read in the layout that Humming gives them on Hopper.

Outputs come in blocks of 64. An *octet* is eight outputs of a block that lie eight
apart: octet g holds g, g + 8, ... g + 56. A row of scales is stored octet by octet,
one byte an output. A 32-bit word holds eight weights, in one of two orders.

For 16-bit activations, words are [depth / 16, block, g, q, a]. Nibble (d, b, c) of a
word is output g + 16a + 8b, at depth 8c + 2q + d.

For FP8 activations, words are [depth / 64, block, a, g, q, e, b], of the same output.
The weight at depth 32e + 16c + 4q + d has its magnitude in nibble (c, d), and its sign
in nibble (d, c).
"""

from enum import IntEnum
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst.block_gemm import dequantize_blocks

BLOCK = 64


class Format(IntEnum):
    MXFP4 = 0  # e8m0 scales
    NVFP4 = 1  # e4m3 scales
    MXFP4_FOR_FP8 = 2  # a scale is the exponent itself, from 1 to 12
    FP8_BLOCKS = 3  # as in a checkpoint, with an fp32 scale for each 128 by 128

    @property
    def group(self) -> int:
        """This many weights of an output share a scale."""
        return {Format.NVFP4: 16, Format.FP8_BLOCKS: 128}.get(self, 32)


class Projection(NamedTuple):
    """A projection has a matrix for each expert. Either dimension may be padded."""

    words: torch.Tensor  # [experts, ...] int32
    scales: torch.Tensor  # [experts, depth / group, outputs], of one byte
    factors: torch.Tensor | None  # a second scale: [experts], or [experts, outputs]
    format: Format

    @property
    def shape(self) -> tuple[int, int]:
        """The shape is outputs by depth, with the padding."""
        if self.format == Format.FP8_BLOCKS:
            return self.words.shape[1], self.words.shape[2]
        return self.scales.shape[2], self.scales.shape[1] * self.format.group

    @property
    def has_output_factors(self) -> bool:
        return self.factors is not None and self.factors.numel() > len(self.factors)

    def widened(self, expert: int) -> torch.Tensor:
        """Returns an expert's padded matrix, dequantized to fp32."""
        if self.format == Format.FP8_BLOCKS:
            return dequantize_blocks(self.words[expert], self.scales[expert])
        groups, outputs = self.scales.shape[1:]
        blocks, words = outputs // BLOCK, self.words[expert]
        shifts = torch.arange(0, 32, 4, device=words.device, dtype=torch.int32)
        nibbles = words[..., None] >> shifts & 15
        scales = self.scales[expert].view(torch.uint8)
        if self.format == Format.MXFP4_FOR_FP8:
            signs = nibbles.unflatten(-1, (4, 2)).mT.flatten(-2) & 8
            codes = (nibbles & 7 | signs).view(-1, blocks, 4, 8, 4, 2, 2, 2, 4)
            codes = torch.einsum("knagqebcd->nabgkecqd", codes)
            scales = scales.float().exp2()
        else:
            codes = nibbles.view(-1, blocks, 8, 4, 4, 2, 2, 2)
            codes = torch.einsum("kngqadbc->nabgkcqd", codes)
            is_nvfp4 = self.format == Format.NVFP4
            dtype = torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu
            scales = scales.view(dtype).float()
        sizes = scales.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = torch.cat([sizes, -sizes])[codes.reshape(outputs, groups, -1)]
        scales = scales.view(groups, blocks, 8, 8).mT.reshape(groups, outputs)
        matrix = (values * scales.T[..., None]).flatten(1)
        if self.factors is None:
            return matrix
        factors = self.factors[expert].float()
        if factors.numel() > 1:  # Of each 32, place (q, j, d) is output 8j + 2q + d.
            factors = factors.view(-1, 4, 4, 2).transpose(1, 2)
        return matrix * factors.reshape(-1, 1)


class Experts(NamedTuple):
    gate_up: Projection  # `width` gate outputs, then `width` up outputs
    down: Projection
    width: int
    limit: float | None  # clamps gate from above, and up from both sides
