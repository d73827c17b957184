"""A block drafter in plain fp32 PyTorch, with no cache and none of vLLM's layers."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from transformers import Qwen3Config
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.kernels.burst.block_conv import block_conv_reference


class ReferenceDrafter:
    """`tensors` go by their public names, and include what the target lends.

    `table_scale` is the factor on the embedding where the draft's config gives none.
    """

    def __init__(
        self,
        draft: DraftDescription,
        tensors: Mapping[str, torch.Tensor],
        mask_embedding: torch.Tensor | None = None,
        table_scale: float = 1.0,
    ):
        self.draft, self.tensors = draft, tensors
        self.embedding_scale = draft.embedding_scale or table_scale
        self.d2t = tensors.get("d2t") if draft.reduces_vocabulary else None
        table = tensors["embed_tokens.weight"]
        mask = table[draft.mask_token_id] if mask_embedding is None else mask_embedding
        self.mask_embedding = mask.to(table)
        frequencies, self.rope_gain = _rope_frequencies(draft)
        self.frequencies = frequencies.to(table.device)

    def read(self, features: torch.Tensor) -> list[torch.Tensor]:
        """Each layer's keys and values of a text: [2, tokens, heads, head size]."""
        x = self._norm(self._linear(features, "fc"), "hidden_norm")
        positions = torch.arange(len(x), device=x.device)
        return [
            self._keys_and_values(x, positions, f"layers.{index}.self_attn")
            for index in range(len(self.draft.layers))
        ]

    def run_blocks(
        self,
        contexts: list[torch.Tensor],
        tokens: torch.Tensor,
        anchors: torch.Tensor,
        width: int,
    ) -> torch.Tensor:
        """[anchors, width, hidden size]. A block sees the text before its anchor."""
        table = self.tensors["embed_tokens.weight"]
        x = self.mask_embedding.repeat(len(anchors), width, 1)
        x[:, 0] = table[tokens[anchors].clamp(max=len(table) - 1)]
        x = x.flatten(0, 1) * self.embedding_scale
        offsets = torch.arange(width, device=x.device)
        positions = (anchors[:, None] + offsets).flatten()
        starts = anchors.repeat_interleave(width)[:, None]
        past = torch.arange(len(tokens), device=x.device)
        in_reach = torch.cat([past < starts, starts == starts.T], 1)
        distance = positions[:, None] - torch.cat([past, positions])

        for index, mask in enumerate(self.draft.layers):
            seen = in_reach & (distance >= 0) if mask.causal else in_reach
            if mask.window:
                seen = seen & (distance.abs() < mask.window)
            attend = partial(self._attend, contexts[index], positions, seen)
            for norm, conv, sublayer, name in (
                ("input_layernorm", "attention_conv", attend, "self_attn"),
                ("post_attention_layernorm", "mlp_conv", self._mlp, "mlp"),
            ):
                layer = f"layers.{index}"
                update = self._norm(x, f"{layer}.{norm}")
                if self.draft.convolution is None:
                    x = x + sublayer(update, f"{layer}.{name}")
                    continue
                base = self.tensors[f"{layer}.{conv}.base_kernel"]
                taps = self._linear(update, f"{layer}.{conv}.kernel_projection")
                before, after = taps.chunk(2, 1)
                update = block_conv_reference(update, base[0], before, width)
                update = sublayer(update, f"{layer}.{name}")
                x = x + block_conv_reference(update, base[1], after, width)
        return self._norm(x, "norm").unflatten(0, (-1, width))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """By the rows of the head, which `head_tokens` names."""
        logits = self._linear(hidden, "lm_head")
        if cap := self.draft.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        return logits.mul_(self.draft.logit_scale)

    @property
    def head_tokens(self) -> torch.Tensor:
        head = self.tensors["lm_head.weight"]
        rows = torch.arange(len(head), device=head.device)
        return rows if self.d2t is None else rows + self.d2t

    def path_inputs_of(self, hidden: torch.Tensor) -> tuple[Shortlist, BigramHead]:
        """Give what DFlash2 and DSpark choose from. `hidden` has anchors * K rows."""
        shape, tensors = self.draft.bigram, self.tensors
        assert shape is not None
        logits = self.logits(hidden)
        best, rows = logits.topk(min(shape.shortlist, logits.shape[1]))
        shortlist = Shortlist(rows, best, self.d2t)
        if shape.kind == BigramKind.SELECTOR:
            return shortlist, BigramHead(
                shape.kind,
                tensors["candidate_selector.predecessor_codebook"],
                tensors["candidate_selector.successor_codebook"],
                self._linear(hidden, "candidate_selector.hidden_projection"),
            )
        first, second = (tensors[f"markov_head.markov_w{n}.weight"] for n in (1, 2))
        bigram = BigramHead(shape.kind, first, second, scale=self.draft.logit_scale)
        if shape.kind == BigramKind.VANILLA:
            return shortlist, bigram
        size, rank, from_state = hidden.shape[1], shape.rank, None
        if shape.kind == BigramKind.GATED:
            name = "markov_head.gate_proj"
            parts = tensors[f"{name}.weight"].split([size, rank], 1)
            from_hidden, from_previous = parts
        else:
            name = "markov_head.joint_proj"
            parts = tensors[f"{name}.weight"].split([rank, rank, size], 1)
            from_state, from_previous, from_hidden = parts
        context = F.linear(hidden, from_hidden, tensors[f"{name}.bias"])
        return shortlist, bigram._replace(
            context=context, from_previous=from_previous, from_state=from_state
        )

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        bias = self.tensors.get(f"{name}.bias")
        return F.linear(x, self.tensors[f"{name}.weight"], bias)

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight = self.tensors[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, self.draft.norm_eps)

    def _mlp(self, x: torch.Tensor, name: str) -> torch.Tensor:
        gate = ACT2FN[self.draft.activation](self._linear(x, f"{name}.gate_proj"))
        inner = gate * self._linear(x, f"{name}.up_proj")
        return self._linear(inner, f"{name}.down_proj")

    def _heads(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return self._linear(x, name).unflatten(1, (-1, self.draft.head_dim))

    def _rotated(
        self, x: torch.Tensor, positions: torch.Tensor, name: str
    ) -> torch.Tensor:
        x = self._norm(self._heads(x, f"{name}_proj"), f"{name}_norm")
        pairs = len(self.frequencies)
        if self.draft.rope_is_neox:
            a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        else:
            a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        angles = positions[:, None, None] * self.frequencies
        turned = torch.complex(a, b) * torch.exp(1j * angles) * self.rope_gain
        a.copy_(turned.real)
        b.copy_(turned.imag)
        return x

    def _keys_and_values(
        self, x: torch.Tensor, positions: torch.Tensor, name: str
    ) -> torch.Tensor:
        values = self._heads(x, f"{name}.v_proj") * self.draft.value_scale
        return torch.stack([self._rotated(x, positions, f"{name}.k"), values])

    def _attend(
        self,
        context: torch.Tensor,
        positions: torch.Tensor,
        seen: torch.Tensor,
        x: torch.Tensor,
        name: str,
    ) -> torch.Tensor:
        keys, values = torch.cat(
            [context, self._keys_and_values(x, positions, name)], 1
        )
        groups = self.draft.num_kv_heads
        queries = self._rotated(x, positions, f"{name}.q").unflatten(1, (groups, -1))
        scores = torch.einsum("qghd,kgd->ghqk", queries / keys.shape[2] ** 0.5, keys)
        weights = scores.masked_fill_(~seen, -torch.inf).softmax(3)
        if self.draft.attention_sinks:
            # A sink is one more key, whose value is zero.
            sinks = self.tensors[f"{name}.attention_sink_bias"].view(groups, -1, 1, 1)
            weights *= torch.sigmoid(scores.logsumexp(3, keepdim=True) - sinks)
        mixed = torch.einsum("ghqk,kgd->qghd", weights, values)
        return self._linear(mixed.flatten(1), f"{name}.o_proj")


def _rope_frequencies(draft: DraftDescription) -> tuple[torch.Tensor, float]:
    """Give the frequency of each rotated pair, and the factor on the result."""
    rope = draft.rope
    if (kind := rope.get("rope_type", "default")) != "default":
        config = Qwen3Config(
            head_dim=draft.head_dim,
            max_position_embeddings=draft.max_positions,
            rope_parameters=dict(rope),
        )
        return ROPE_INIT_FUNCTIONS[kind](config)
    size = int(draft.head_dim * rope.get("partial_rotary_factor", 1))
    size = rope.get("rope_dim") or size
    return rope["rope_theta"] ** (-torch.arange(0, size, 2) / size), 1.0
