"""Turns replies into training examples, by running them through the engine again.

A token's features are thousands of times its size, so they are never stored. Each pass
over the replies gets them from a prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from vllm import LLM, SamplingParams
from vllm.entrypoints.burst.train.reply_log import Reply
from vllm.inputs import tokens_input
from vllm.plugins.burst.patches import FEATURE_METHOD

WORKER_EXTENSION = "vllm.entrypoints.burst.train.feature_worker.FeatureWorker"


@dataclass(frozen=True)
class Taps:
    """Which of the target's hidden states a draft reads."""

    layers: tuple[int, ...]  # Entry n is the residual stream after n layers.
    last_is_normed: bool = False  # The last is the target's output, after its norm.

    @property
    def speculative_config(self) -> dict[str, Any]:
        """Under this, a target gives these hidden states and nothing is drafted."""
        layers = {"eagle_aux_hidden_state_layer_ids": list(self.layers)}
        return {
            "method": FEATURE_METHOD,
            # vLLM refuses a K of 0, but takes it in a schedule. The last entry holds
            # for larger batches too.
            "num_speculative_tokens": 1,
            "num_speculative_tokens_per_batch_size": [(1, 1, 0)],
            "draft_model_config": {"hf_config": layers},
        }


@dataclass(frozen=True, eq=False)
class Tables:
    """What a draft borrows from its target."""

    embedding: torch.Tensor
    embedding_scale: float
    head: torch.Tensor


@dataclass(frozen=True, eq=False)
class Example:
    tokens: torch.Tensor  # The prompt and the reply.
    prompt_length: int
    features: torch.Tensor  # [tokens but the last, feature size]
    # Row i is the distribution that the reply's token i was drawn from.
    candidates: torch.Tensor  # [reply tokens, candidates]
    probabilities: torch.Tensor  # [reply tokens, candidates]
    anchors: range  # The draft runs from these tokens of the reply.

    @property
    def num_anchors(self) -> int:
        return len(self.anchors)


class FeatureSource:
    """`llm` has `taps.speculative_config`, and the worker extension."""

    def __init__(self, llm: LLM, taps: Taps, device: torch.device):
        self.llm, self.taps, self.device = llm, taps, device

    def tables(self) -> Tables:
        lent = self._call("lend_tables")
        embedding, head = lent["embedding"], lent["head"]
        if self.device.type == "cpu":  # Training has no autocast there.
            embedding, head = embedding.float(), head.float()
        return Tables(embedding, float(lent["embedding_scale"]), head)

    def examples(self, replies: Sequence[Reply]) -> list[Example]:
        texts = [reply.prompt + reply.tokens for reply in replies]
        sizes = [len(text) - 1 for text in texts]
        spans = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        named = {f"text{index}": span for index, span in enumerate(spans)}
        self.llm.collective_rpc("start_recording", args=(named,))
        engine = self.llm.llm_engine
        # A row that the prefix cache served would have no features.
        params = SamplingParams(
            temperature=0,
            max_tokens=1,
            detokenize=False,
            skip_reading_prefix_cache=True,
        )
        for name, text in zip(named, texts, strict=True):
            engine.add_request(name, tokens_input(text[:-1]), params)
        while engine.has_unfinished_requests():
            engine.step()

        lengths = [len(reply.tokens) for reply in replies]
        scored = [span[-n:] for span, n in zip(spans, lengths, strict=True)]
        recorded = self._call("take_recording", scored, self.taps.last_is_normed)
        taught = _distributions(replies, recorded["candidates"], recorded["logits"])
        tokens = torch.tensor([t for text in texts for t in text], device=self.device)
        return [
            *map(
                Example,
                tokens.split([len(text) for text in texts]),
                (len(reply.prompt) for reply in replies),
                recorded["features"].split(sizes),
                *(each.split(lengths) for each in taught),
                (range(reply.num_anchors) for reply in replies),
            )
        ]

    def _call(self, method: str, *args: Any) -> dict[str, torch.Tensor]:
        by_rank: list[Any] = self.llm.collective_rpc(method, args=args)
        return {name: tensor.to(self.device) for name, tensor in by_rank[0].items()}


def _distributions(
    replies: Sequence[Reply], candidates: torch.Tensor, logits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply each reply's sampling to its rows, whose candidates are best first."""
    device, size = logits.device, logits.shape[1]
    settings = torch.tensor(
        [(r.temperature, r.top_k if r.top_k > 0 else size, r.top_p) for r in replies]
    ).repeat_interleave(torch.tensor([len(r.tokens) for r in replies]), 0)
    temperature, top_k, top_p = settings.to(device).split(1, 1)
    ranks, is_exact = torch.arange(size, device=device), temperature == 0
    scaled = logits.float() / temperature.masked_fill(is_exact, 1)
    scaled.masked_fill_(ranks >= top_k.masked_fill(is_exact, 1), -torch.inf)
    shares = scaled.softmax(1)
    scaled.masked_fill_(shares.cumsum(1) - shares >= top_p, -torch.inf)
    written = torch.tensor([t for r in replies for t in r.tokens], device=device)
    return torch.where(is_exact, written[:, None], candidates), scaled.softmax(1)
