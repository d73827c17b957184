"""The target's hidden states, from tqdm import tqdm
from transformers: the engine has no part in them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from vllm.config import ModelConfig
from vllm.model_executor.drafters.description import DraftDescription


@dataclass(frozen=True)
class Text:
    prompt: list[int]
    reply: list[int]

    def anchors(self, depth: int) -> range:
        """The places in the reply that `depth` more of its tokens follow."""
        return range(len(self.prompt), len(self.prompt) + len(self.reply) - depth)


@dataclass(frozen=True, eq=False)
class Recording:
    text: Text
    tokens: torch.Tensor
    # By the number of layers passed: the residual stream, [tokens, hidden size].
    streams: dict[int, torch.Tensor]
    depth: int
    normed: torch.Tensor  # the last stream, after the final norm

    def features(self, draft: DraftDescription) -> torch.Tensor:
        normed = {self.depth: self.normed} if draft.last_tap_is_normed else {}
        streams = self.streams | normed
        return torch.cat([streams[n] for n in draft.tapped_layers], 1).float()


@dataclass(frozen=True, eq=False)
class Lent:
    """What a draft borrows from its target, unless it has its own."""

    tensors: dict[str, torch.Tensor]
    embedding_scale: float


class Recorder:
    def __init__(self, source: ModelConfig, device: torch.device):
        target = AutoModelForCausalLM.from_pretrained(
            source.model,
            revision=source.revision,
            dtype=source.dtype,
            trust_remote_code=source.trust_remote_code,
            use_kernels=False,  # On a GPU, the default needs a package that vLLM lacks.
        )
        self.target = cast(Any, target).to(device).requires_grad_(False)

    @property
    def lent(self) -> Lent:
        embedding = self.target.get_input_embeddings()
        tensors = {
            "embed_tokens.weight": embedding.weight,
            "lm_head.weight": self.target.get_output_embeddings().weight,
        }
        if any(x.itemsize == 1 or not x.is_floating_point() for x in tensors.values()):
            raise ValueError("it does not read a quantized embedding or head.")
        return Lent(tensors, float(getattr(embedding, "embed_scale", 1)))

    def record(self, texts: Sequence[Text], taps: Collection[int]) -> list[Recording]:
        """The tapped layers, and their neighbours."""
        decoder, recordings = self.target.get_decoder(), []
        # transformers only returns the last stream with the norm applied.
        last: list[torch.Tensor] = []
        with decoder.norm.register_forward_pre_hook(lambda _, x: last.append(x[0])):
            for text in tqdm(texts, "Recording the target", unit="reply"):
                tokens = torch.tensor(text.prompt + text.reply).to(self.target.device)
                *inner, normed = decoder(
                    input_ids=tokens[None], output_hidden_states=True, use_cache=False
                ).hidden_states
                streams = {
                    n: stream[0]
                    for n, stream in enumerate([*inner, last.pop()])
                    if any(abs(n - tap) <= 1 for tap in taps)
                }
                recordings.append(
                    Recording(text, tokens, streams, len(inner), normed[0])
                )
        return recordings
