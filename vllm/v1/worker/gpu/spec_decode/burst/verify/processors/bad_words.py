"""Masks a bad word's last token in each row whose output ends with its others."""

from itertools import pairwise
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

# A row's program compares this many words with the text at a time.
WORDS = tl.constexpr(128)


class BadWords(NamedTuple):
    tokens: torch.Tensor  # [slots, tokens] a request's words, one after another
    starts: torch.Tensor  # [slots, words + 1]
    counts: torch.Tensor  # [slots]
    prompt_lens: torch.Tensor  # [slots] a word cannot begin in the prompt


@triton.jit
def _mask_bad_words_kernel(
    logits_ptr: tl.tensor,  # in and out [rows, vocabulary]
    logits_stride: tl.tensor,
    history: History,
    words: BadWords,
    TOKENS_STRIDE: tl.constexpr,
    STARTS_STRIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, own_node, tree_tokens = locate_row(history, row)
    count, prompt_len = tl.load(words.counts + slot), tl.load(words.prompt_lens + slot)
    length = load_length(history, slot, own_node)
    for first in range(0, count, WORDS):
        word = first + tl.arange(0, WORDS)
        starts, exists = words.starts + slot * STARTS_STRIDE + word, word < count
        ends = tl.load(starts + 1, exists, 0)
        before = ends - tl.load(starts, exists, 0) - 1  # The tokens before the last.
        last = words.tokens + slot * TOKENS_STRIDE + ends - 1
        matches, node = (
            exists & (before >= 0) & (before <= length - prompt_len),
            own_node,
        )
        for back in range(1, tl.max(tl.where(matches, before, 0)) + 1):
            token = load_token(history, slot, tree_tokens, node, length - back)
            reaches = matches & (back <= before)
            matches &= ~reaches | (tl.load(last - back, reaches, 0) == token)
            node = load_parent(history, slot, node)
        banned = tl.load(last, matches, 0)
        tl.store(logits_ptr + row * logits_stride + banned, float("-inf"), matches)


def mask_bad_words_triton(
    logits: torch.Tensor, history: History, words: BadWords
) -> None:
    strides = words.tokens.stride(0), words.starts.stride(0)
    _mask_bad_words_kernel[(len(logits),)](
        logits, logits.stride(0), history, words, *strides, num_warps=1
    )


def mask_bad_words_reference(
    logits: torch.Tensor, history: History, words: BadWords
) -> None:
    for row, slot in enumerate(history.slots.tolist()):
        if not (count := int(words.counts[slot])):
            continue
        output = history.text(row)[int(words.prompt_lens[slot]) :]
        for start, end in pairwise(words.starts[slot, : count + 1].tolist()):
            *before, last = words.tokens[slot, start:end].tolist()
            if not before or output[-len(before) :] == before:
                logits[row, last] = -torch.inf


mask_bad_words = by_device(mask_bad_words_triton, mask_bad_words_reference)
