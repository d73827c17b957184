"""DSpark: the backbone under a Markov head, and a head that foresees acceptance."""

from collections.abc import Iterable

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.model_executor.drafters.bigram import BigramHead, BigramKind
from vllm.model_executor.drafters.description import BigramShape, DraftDescription
from vllm.model_executor.drafters.dflash import DFlashDrafter
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

# A quantized table is read back by multiplying it with PROBE times the identity. Under
# a dynamic scale or a scale of 1, FP8, int8 and FP4 activations all hold 6 exactly.
PROBE = 6
# The table sees no other input, so these values replace its calibrated ones.
NEUTRAL_INPUT = {
    "markov_head.markov_w2.input_scale": 1,
    "markov_head.markov_w2.input_global_scale": 1,
    "markov_head.markov_w2.input_zero_point": 0,
}


class MarkovHead(nn.Module):
    """Each tensor-parallel rank has all of it, so a path needs no collective."""

    def __init__(
        self,
        draft: DraftDescription,
        shape: BigramShape,
        quantization: QuantizationConfig | None,
    ):
        super().__init__()
        self.kind, self.rank, self.scale = shape.kind, shape.rank, draft.logit_scale
        hidden, rank = draft.hidden_size, shape.rank
        self.markov_w1 = nn.Embedding(draft.vocab_size, rank)
        self.markov_w2 = ParallelLMHead(
            draft.head_vocab_size,
            rank,
            quant_config=quantization if draft.is_quantized else None,
            prefix="markov_head.markov_w2",
            disable_tp=True,
        )
        # `select_path` reads single rows, so a quantized table is kept unpacked too.
        self.widened: torch.Tensor | None = None
        if any("scale" in name for name, _ in self.markov_w2.named_parameters()):
            self.widened = torch.empty(self.markov_w2.num_embeddings_padded, rank)
        if self.kind == BigramKind.GATED:
            self.gate_proj = nn.Linear(hidden + rank, rank)
        if self.kind == BigramKind.RNN:
            self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank)

    def process_weights_after_loading(self) -> None:
        if (table := self.widened) is not None:
            probe = PROBE * torch.eye(self.rank, dtype=table.dtype, device=table.device)
            product = self.markov_w2.quant_method.apply(self.markov_w2, probe)
            table.copy_(product.T).div_(PROBE)

    def forward(self, hidden: torch.Tensor) -> BigramHead:
        """Works out for all positions at once what no draft has a part in."""
        table = self.markov_w2.weight if self.widened is None else self.widened
        assert isinstance(table, torch.Tensor)
        following = table[: self.markov_w2.org_vocab_size]
        bigram = BigramHead(
            self.kind, self.markov_w1.weight, following, scale=self.scale
        )
        size, from_state = hidden.shape[1], None
        if self.kind == BigramKind.GATED:
            layer = self.gate_proj
            from_hidden, from_previous = layer.weight.split([size, self.rank], 1)
        elif self.kind == BigramKind.RNN:
            layer = self.joint_proj
            from_state, from_previous, from_hidden = layer.weight.split(
                [self.rank, self.rank, size], 1
            )
        else:
            return bigram
        return bigram._replace(
            context=nn.functional.linear(hidden, from_hidden, layer.bias),
            from_previous=from_previous,
            from_state=from_state,
        )


class DSparkDrafter(DFlashDrafter):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = ""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        draft = self.draft
        if draft.bigram:
            self.markov_head = MarkovHead(draft, draft.bigram, self.quantization)
            self.markov_head.requires_grad_(False)
        if draft.confidence_inputs:
            proj = nn.Linear(draft.confidence_inputs, 1, dtype=torch.float32)
            self.confidence_head = nn.ModuleDict({"proj": proj}).requires_grad_(False)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().load_weights(
            (n, torch.full_like(x, NEUTRAL_INPUT[n]) if n in NEUTRAL_INPUT else x)
            for n, x in weights
        )

    def compute_bigram(self, hidden: torch.Tensor) -> BigramHead:
        return self.markov_head(hidden)

    def compute_confidence(
        self, hidden: torch.Tensor, previous: torch.Tensor
    ) -> torch.Tensor:
        """Each draft's chance of acceptance, if the `previous` token is accepted."""
        if self.draft.confidence_inputs > self.draft.hidden_size:
            known = previous.clamp(0, self.draft.vocab_size - 1)
            hidden = torch.cat([hidden, self.markov_head.markov_w1(known)], 1)
        return self.confidence_head["proj"](hidden.float()).sigmoid().flatten()
