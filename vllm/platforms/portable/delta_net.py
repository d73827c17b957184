"""A gated delta net's prefill in PyTorch.

Decoding, and with it the rollback of rejected drafts, stays on vLLM's kernels.
"""

from itertools import pairwise
from typing import Any

import torch

from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    ChunkGatedDeltaRule,
)


@ChunkGatedDeltaRule.register_oot
class PortableDeltaRule(ChunkGatedDeltaRule):
    def forward(
        self,
        *,
        q: torch.Tensor,  # [1, tokens, key heads, key size], of unit length like `k`
        k: torch.Tensor,
        v: torch.Tensor,  # [1, tokens, heads, value size]
        g: torch.Tensor,  # [1, tokens, heads] the logarithm of the decay
        beta: torch.Tensor,
        initial_state: torch.Tensor,  # [sequences, heads, value size, key size]
        cu_seqlens: torch.Tensor,
        **unused: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        head_of = torch.arange(v.shape[2]) // (v.shape[2] // k.shape[2])
        queries = q[0, :, head_of, :, None].float() / q.shape[3] ** 0.5
        keys, values = k[0, :, head_of, :, None].float(), v[0, ..., None].float()
        decays, rates = g[0, ..., None, None].exp(), beta[0, ..., None, None]
        read, final = torch.zeros_like(values), []
        for memory, span in zip(
            initial_state.float(), pairwise(cu_seqlens.tolist()), strict=True
        ):
            for at in range(*span):
                memory = memory * decays[at]
                error = values[at].baddbmm(memory, keys[at], alpha=-1)
                memory = memory.baddbmm(error * rates[at], keys[at].mT)
                read[at] = memory @ queries[at]
            final.append(memory)
        return read.view_as(v).to(v.dtype), torch.stack(final)


def read_states(
    cache: torch.Tensor, places: torch.Tensor, has_state: torch.Tensor
) -> torch.Tensor:
    return cache[places].where(has_state[:, None, None, None], 0)


def write_states(
    cache: torch.Tensor, states: torch.Tensor, places: torch.Tensor
) -> None:
    cache.index_copy_(0, places.long(), states.to(cache.dtype))
