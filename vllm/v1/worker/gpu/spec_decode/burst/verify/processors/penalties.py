"""Repetition, frequency and presence penalties, for the verifier and the planner."""

from typing import NamedTuple

import torch

from vllm.model_executor.kernels.burst import by_device
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.history import (
    History,
    load_parent,
    locate_row,
)

# A program takes this many logits, as one of the verifier's does.
CHUNK = 4096


class Penalties(NamedTuple):
    """These tensors never move, so a CUDA graph may read them."""

    settings: torch.Tensor  # [slots, 3] repetition, frequency and presence
    # vLLM keeps these two up to date with the accepted tokens.
    prompt_bits: torch.Tensor  # [slots, vocabulary / 32] the tokens of the prompt
    output_counts: torch.Tensor  # [slots, vocabulary]

    def apply(
        self,
        slots: torch.Tensor,
        x: torch.Tensor,
        tokens: torch.Tensor,
        drafted: torch.Tensor,  # how often each token is among the drafts before it
    ) -> torch.Tensor:
        """Penalize the logits `x` of `tokens`. The arguments broadcast."""
        repetition, frequency, presence = self.settings[slots].unbind(-1)
        known = (tokens >= 0) & (tokens < self.output_counts.shape[1])
        ids = tokens.where(known, 0)
        counts = self.output_counts[slots, ids] + drafted
        in_prompt = (self.prompt_bits[slots, ids // 32] >> ids % 32 & 1).bool()
        scaled = x * torch.where(x > 0, 1 / repetition, repetition)
        result = scaled.where(in_prompt | (counts > 0), x)
        return (result - frequency * counts - presence * (counts > 0)).where(known, x)


@triton.jit
def has_penalty(penalties: Penalties, slot: tl.tensor) -> tl.tensor:
    settings = penalties.settings + slot * 3
    additive = (tl.load(settings + 1) != 0) | (tl.load(settings + 2) != 0)
    return additive | (tl.load(settings) != 1)


@triton.jit
def penalize(
    penalties: Penalties,
    slot: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    exists: tl.tensor,
    drafted: tl.tensor,  # how often each token is among the drafts before it
    VOCAB: tl.constexpr,
) -> tl.tensor:
    settings, known = penalties.settings + slot * 3, exists & (tokens < VOCAB)
    repetition = tl.load(settings)
    counts = drafted + tl.load(
        penalties.output_counts + slot * VOCAB + tokens, known, 0
    )
    words = penalties.prompt_bits + slot * ((VOCAB + 31) // 32) + (tokens >> 5)
    in_prompt = (tl.load(words, known, 0) >> (tokens & 31) & 1) != 0
    scaled = x * tl.where(x > 0, 1 / repetition, repetition)
    result = tl.where(in_prompt | (counts > 0), scaled, x)
    result -= tl.load(settings + 1) * counts.to(tl.float32)
    result -= tl.where(counts > 0, tl.load(settings + 2), 0.0)
    return tl.where(known, result, x)


@triton.jit
def _penalize_rows_kernel(
    logits_ptr: tl.tensor,  # [rows, WIDTH]
    logits_stride: tl.tensor,
    out_ptr: tl.tensor,  # [rows, WIDTH] fp32
    history: History,
    penalties: Penalties,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    ids = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits_ptr + row * logits_stride + ids, ids < WIDTH, 0.0).to(tl.float32)
    slot, node, tree_tokens = locate_row(history, row)
    if has_penalty(penalties, slot):
        drafted = tl.zeros([CHUNK], tl.int32)
        while node > 0:
            drafted += (ids == tl.load(tree_tokens + node)).to(tl.int32)
            node = load_parent(history, slot, node)
        x = penalize(penalties, slot, x, ids, ids < WIDTH, drafted, VOCAB)
    tl.store(out_ptr + row * WIDTH + ids, x, ids < WIDTH)


def penalize_rows_triton(
    logits: torch.Tensor, out: torch.Tensor, history: History, penalties: Penalties
) -> None:
    (num_rows, width), vocab = logits.shape, penalties.output_counts.shape[1]
    assert logits.stride(1) == 1 and out.is_contiguous()
    _penalize_rows_kernel[triton.cdiv(width, CHUNK), num_rows](
        logits,
        logits.stride(0),
        out,
        history,
        penalties,
        width,
        vocab,
        CHUNK,
        num_warps=8,
    )


def penalize_rows_reference(
    logits: torch.Tensor, out: torch.Tensor, history: History, penalties: Penalties
) -> None:
    """Write the penalized logits to `out`, which is fp32 and may be `logits`."""
    ids = torch.arange(logits.shape[1], device=logits.device)
    drafted = torch.zeros_like(out)
    for row, counts in enumerate(drafted):
        for token in history.drafts(row):
            counts[token] += token >= 0
    out.copy_(penalties.apply(history.slots[:, None], logits.float(), ids, drafted))


penalize_rows = by_device(penalize_rows_triton, penalize_rows_reference)
