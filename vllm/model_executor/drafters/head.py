"""The draft head: a 4-bit pass over the vocabulary, then exact logits for a few."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.drafters.bigram import Shortlist
from vllm.model_executor.kernels.burst.head import (
    GROUP,
    PICKS_PER_BUCKET,
    Sketch,
    candidates,
    keep_best,
)
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
)

# Rows scored exactly: a few times those wanted, within these bounds.
MIN_SCORED, MAX_SCORED, SPARES = 32, 128, 4


def is_unquantized(head: nn.Module) -> bool:
    """The weight's dtype cannot tell: a 16-bit one may need a scale or a rotation."""
    method = getattr(head, "quant_method", None)
    return isinstance(method, UnquantizedEmbeddingMethod | UnquantizedLinearMethod)


class ShortlistHead(nn.Module):
    """Is called like the `LogitsProcessor` that it replaces, and gives a `Shortlist`.

    Each tensor-parallel rank searches its own rows, and only candidates are gathered.
    """

    def __init__(self, full: LogitsProcessor, tokens: int, size: int):
        super().__init__()
        self.scale, self.soft_cap = full.scale, full.soft_cap
        self.tokens, self.size = min(tokens, full.org_vocab_size), size
        self.scored = max(size, min(max(SPARES * size, MIN_SCORED), MAX_SCORED))
        self.sketches: dict[nn.Module, Sketch] = {}

    def why_not(self, head: Any) -> str | None:
        """What keeps this from serving `head`. Every rank has the same answer."""
        if not is_unquantized(head):
            return "it is quantized already"
        if getattr(head, "bias", None) is not None or self.scale <= 0:
            return "it has a bias or a negative scale"
        fewest = self.tokens - (head.tp_size - 1) * len(head.weight)
        if 2 * self._buckets(head) * PICKS_PER_BUCKET * GROUP.value > fewest:
            return f"its vocabulary is small for a shortlist of {self.scored}"
        return None

    def serve(self, heads: Iterable[nn.Module]) -> None:
        self.sketches = {head: Sketch.of(self._rows(head)) for head in heads}

    def refresh(self) -> None:
        for head, sketch in self.sketches.items():
            sketch.refresh(self._rows(head))

    # vLLM calls this after each reload of the draft, in kernel format too.
    process_weights_after_loading = refresh

    def forward(self, head: Any, hidden: torch.Tensor) -> Shortlist:
        rows, logits = candidates(
            hidden, self.sketches[head], self._rows(head), self._buckets(head)
        )
        if head.tp_size > 1:
            rows += head.shard_indices.org_vocab_start_index
            both = torch.stack([rows.int(), logits.view(torch.int32)])
            both = tensor_model_parallel_all_gather(both, 2).contiguous()
            rows, logits = both[0].long(), both[1].view(torch.float32)
        if rows.shape[1] > self.size:
            rows, logits = keep_best(rows, logits, self.size)
        if self.soft_cap:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        if self.scale != 1:
            logits *= self.scale
        return Shortlist(rows, logits)

    def _buckets(self, head: Any) -> int:
        return -(-self.scored // (PICKS_PER_BUCKET * head.tp_size))

    def _rows(self, head: Any) -> torch.Tensor:
        start = head.shard_indices.org_vocab_start_index
        return head.weight.data[: self.tokens - start]
