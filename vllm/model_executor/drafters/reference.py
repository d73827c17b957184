"""A block drafter in plain PyTorch, with no cache and none of vLLM's layers.

The doctor runs it in fp32 on one text. Training differentiates it on a padded batch of
texts, which is the leading dimension that "..." stands for.
"""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from transformers import Qwen3Config
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, Shortlist
from vllm.model_executor.drafters.description import DraftDescription, LayerMask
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
        """Each layer's keys and values: [2, ..., tokens, heads, head size]."""
        x = self._norm(self._linear(features, "fc"), "hidden_norm")
        positions = torch.arange(x.shape[-2], device=x.device)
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
        """[..., anchors, width, hidden]. A block sees the text before its anchor."""
        table = self.tensors["embed_tokens.weight"]
        x = self.mask_embedding.repeat(*anchors.shape, width, 1)
        x[..., 0, :] = table[tokens.gather(-1, anchors).clamp(max=len(table) - 1)]
        x = x.flatten(-3, -2).float() * self.embedding_scale
        offsets = torch.arange(width, device=x.device)
        positions = (anchors[..., None] + offsets).flatten(-2)
        visible = {
            mask: _visible_keys(mask, positions, width, contexts[0].shape[-3])
            for mask in set(self.draft.layers)
        }

        for index, mask in enumerate(self.draft.layers):
            attend = partial(self._attend, contexts[index], positions, visible[mask])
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
                before, after = taps.chunk(2, -1)
                update = _convolve(update, base[0], before, width)
                update = sublayer(update, f"{layer}.{name}")
                x = x + _convolve(update, base[1], after, width)
        return self._norm(x, "norm").unflatten(-2, (-1, width))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """By the rows of the head, which `head_tokens` names."""
        logits = self._linear(hidden, "lm_head")
        if cap := self.draft.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        scale = self.draft.logit_scale
        return logits if scale == 1 else logits * scale

    @property
    def head_tokens(self) -> torch.Tensor:
        head = self.tensors["lm_head.weight"]
        rows = torch.arange(len(head), device=head.device)
        return rows if self.d2t is None else rows + self.d2t

    def path_inputs_of(self, hidden: torch.Tensor) -> tuple[Shortlist, BigramHead]:
        """Give what DFlash2 and DSpark choose from. `hidden` has anchors * K rows."""
        return self.shortlist(self.logits(hidden)), self.bigram_head(hidden)

    def shortlist(self, logits: torch.Tensor) -> Shortlist:
        assert self.draft.bigram is not None
        best, rows = logits.topk(min(self.draft.bigram.shortlist, logits.shape[-1]))
        return Shortlist(rows, best, self.d2t)

    def bigram_head(self, hidden: torch.Tensor) -> BigramHead:
        shape, tensors = self.draft.bigram, self.tensors
        assert shape is not None
        if shape.kind == BigramKind.SELECTOR:
            return BigramHead(
                shape.kind,
                tensors["candidate_selector.predecessor_codebook"],
                tensors["candidate_selector.successor_codebook"],
                self._linear(hidden, "candidate_selector.hidden_projection"),
            )
        first, second = (tensors[f"markov_head.markov_w{n}.weight"] for n in (1, 2))
        bigram = BigramHead(shape.kind, first, second, scale=self.draft.logit_scale)
        if shape.kind == BigramKind.VANILLA:
            return bigram
        size, rank, from_state = hidden.shape[-1], shape.rank, None
        if shape.kind == BigramKind.GATED:
            name = "markov_head.gate_proj"
            parts = tensors[f"{name}.weight"].split([size, rank], 1)
            from_hidden, from_previous = parts
        else:
            name = "markov_head.joint_proj"
            parts = tensors[f"{name}.weight"].split([rank, rank, size], 1)
            from_state, from_previous, from_hidden = parts
        context = F.linear(hidden, from_hidden, tensors[f"{name}.bias"])
        return bigram._replace(
            context=context, from_previous=from_previous, from_state=from_state
        )

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        bias = self.tensors.get(f"{name}.bias")
        return F.linear(x, self.tensors[f"{name}.weight"], bias)

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight = self.tensors[f"{name}.weight"]
        return F.rms_norm(x.float(), weight.shape, weight, self.draft.norm_eps)

    def _mlp(self, x: torch.Tensor, name: str) -> torch.Tensor:
        gate = ACT2FN[self.draft.activation](self._linear(x, f"{name}.gate_proj"))
        inner = gate * self._linear(x, f"{name}.up_proj")
        return self._linear(inner, f"{name}.down_proj")

    def _heads(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return self._linear(x, name).unflatten(-1, (-1, self.draft.head_dim))

    def _rotated(
        self, x: torch.Tensor, positions: torch.Tensor, name: str
    ) -> torch.Tensor:
        x = self._norm(self._heads(x, f"{name}_proj"), f"{name}_norm")
        pairs, is_neox = len(self.frequencies), self.draft.rope_is_neox
        turning, still = x[..., : 2 * pairs], x[..., 2 * pairs :]
        axis, shape = (-2, (2, pairs)) if is_neox else (-1, (pairs, 2))
        a, b = turning.unflatten(-1, shape).unbind(axis)
        angles = positions[..., None, None] * self.frequencies
        cos, sin = angles.cos() * self.rope_gain, angles.sin() * self.rope_gain
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned, still], -1) if still.numel() else turned

    def _keys_and_values(
        self, x: torch.Tensor, positions: torch.Tensor, name: str
    ) -> torch.Tensor:
        values = self._heads(x, f"{name}.v_proj") * self.draft.value_scale
        keys = self._rotated(x, positions, f"{name}.k")
        return torch.stack([keys.to(values.dtype), values])

    def _attend(
        self,
        context: torch.Tensor,
        positions: torch.Tensor,
        seen: torch.Tensor,
        x: torch.Tensor,
        name: str,
    ) -> torch.Tensor:
        both = torch.cat([context, self._keys_and_values(x, positions, name)], -3)
        mask = seen.unsqueeze(-3)
        if self.draft.attention_sinks:
            # A sink is one more key, whose score is the bias and whose value is zero.
            both = F.pad(both, (0, 0, 0, 0, 0, 1))
            sinks = self.tensors[f"{name}.attention_sink_bias"][:, None, None]
            is_sink = F.pad(seen.new_zeros(seen.shape[-1]), (0, 1), value=True)
            mask = sinks.where(is_sink, torch.where(F.pad(mask, (0, 1)), 0, -torch.inf))
        # The fused kernels that take a mask want as many KV heads as query heads.
        group = self.draft.num_heads // self.draft.num_kv_heads
        keys, values = both.repeat_interleave(group, -2).transpose(-3, -2)
        queries = self._rotated(x, positions, f"{name}.q").transpose(-3, -2)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
        return self._linear(mixed.transpose(-3, -2).flatten(-2), f"{name}.o_proj")


def _visible_keys(
    mask: LayerMask, positions: torch.Tensor, width: int, context_length: int
) -> torch.Tensor:
    """[..., block rows, context rows and then block rows]"""
    past = torch.arange(context_length, device=positions.device)
    blocks = torch.arange(positions.shape[-1], device=positions.device) // width
    anchors = positions[..., blocks * width, None]
    own = (blocks[:, None] == blocks).expand(*positions.shape, -1)
    seen = torch.cat([past < anchors, own], -1)
    keys = torch.cat([past.expand(*positions.shape[:-1], -1), positions], -1)
    keys, queries = keys[..., None, :], positions[..., None]
    if mask.causal:
        seen &= keys <= queries
    if mask.window:
        seen &= (keys > queries - mask.window) & (keys < queries + mask.window)
    return seen


def _convolve(
    x: torch.Tensor, base: torch.Tensor, taps: torch.Tensor, width: int
) -> torch.Tensor:
    rows = block_conv_reference(x.flatten(0, -2), base, taps.flatten(0, -2), width)
    return rows.view_as(x)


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
