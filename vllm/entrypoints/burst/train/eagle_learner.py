"""Trains EAGLE-3 drafts, through the model of `speculators`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig
from torch import nn

from vllm.entrypoints.burst.train.features import Example, Tables
from vllm.entrypoints.burst.train.learner import (
    DECAY,
    Learner,
    Outcome,
    initial_norm,
    stored,
)

FROZEN = "embed_tokens.weight", "lm_head.weight", "d2t", "t2d"


class EagleLearner(Learner):
    """The draft is unrolled for `depth` steps from every token of a reply."""

    # The texts of a batch are joined, under one dense attention mask.
    max_batch_tokens, joins_texts = 4096, True

    def __init__(
        self,
        config: Eagle3SpeculatorConfig,
        depth: int,
        tensors: Mapping[str, torch.Tensor],
        tables: Tables,
    ):
        """A new draft's `tensors` hold only `d2t`, which chooses its vocabulary."""
        device, self.depth = tables.head.device, depth
        head_tokens = torch.arange(config.draft_vocab_size, device=device)
        if "d2t" in tensors:
            head_tokens += tensors["d2t"].to(device)
        head = tensors.get("lm_head.weight")
        head = tables.head[head_tokens] if head is None else head.to(tables.head)
        embedding = tensors.get("embed_tokens.weight", tables.embedding).to(tables.head)
        # A head of the whole vocabulary is borrowed, and vLLM refuses a map for it.
        self.reduced_head: dict[str, torch.Tensor] = {}
        if len(head) < len(tables.head):
            tokens = torch.arange(len(tables.head), device=device)
            self.reduced_head = {
                "lm_head.weight": head,
                "d2t": head_tokens - tokens[: len(head)],
                "t2d": torch.isin(tokens, head_tokens),
            }

        self.model = model = build_model(config)
        learned = {n: x for n, x in tensors.items() if n not in FROZEN}
        if learned:
            model.load_state_dict(learned, strict=False)
        else:
            nn.init.constant_(model.norm.weight, initial_norm(head))
        model.embed_tokens = nn.Embedding.from_pretrained(embedding)
        self.head, model.lm_head = head, nn.Identity()
        model.to(device)
        weights = {n: x for n, x in model.named_parameters() if n not in FROZEN}
        super().__init__(weights, head_tokens, len(tables.head))

    def even_out_features(self, examples: Sequence[Example], is_new: bool) -> None:
        """A norm before `fc` would keep the scale from being folded into it."""
        if not (self.model.config.norm_before_fc or self.model.config.fc_norm):
            super().even_out_features(examples, is_new)

    def export(self) -> dict[str, torch.Tensor]:
        return super().export() | {n: stored(x) for n, x in self.reduced_head.items()}

    def run(self, batch: Sequence[Example]) -> Outcome:
        """The texts' anchors are joined, and step k of anchor n has label n + k."""
        counts = [each.num_anchors for each in batch]
        # The tokens of its reply that follow each anchor.
        left = torch.cat([torch.arange(count, 0, -1) for count in counts])
        left = left.to(self.device)
        right = torch.cat([each.tokens[each.prompt_length + 1 :] for each in batch])
        rows, shares = self.in_head(
            torch.cat([each.candidates[1:] for each in batch]),
            torch.cat([each.probabilities[1:] for each in batch]),
        )
        targets, coverage = self.target_logits(rows, shares), shares.sum(1)
        divergence, _ = self.losses["kl_div"]
        loss = total = num_accepted = torch.zeros((), device=self.device)
        unbroken = left > 0
        for step, hidden in enumerate(self._unroll(batch)[: len(left)]):
            count = len(left) - step
            logits, inside = F.linear(hidden[:count], self.head), left[:count] > step
            weights = inside * math.exp(-step / DECAY)
            losses = divergence(logits[None], targets[None, step:])[0] * coverage[step:]
            loss, total = loss + (losses * weights).sum(), total + weights.sum()
            hits = self.head_tokens[logits.argmax(1)] == right[step:]
            unbroken = unbroken[:count] & inside & hits
            num_accepted = num_accepted + unbroken.sum()
        return Outcome(loss / total, len(left), num_accepted)

    def _unroll(self, batch: Sequence[Example]) -> list[torch.Tensor]:
        """Give each step's input to the head, at the anchors.

        The model's own loss would run the head on the prompts too, and would wait for
        the GPU in every step.
        """
        # Row i has token i's features and token i + 1, and drafts token i + 2.
        sizes = torch.tensor([len(each.tokens) - 2 for each in batch])
        starts = torch.tensor([each.prompt_length - 1 for each in batch])
        texts = torch.arange(len(batch)).repeat_interleave(sizes)
        positions = torch.cat([torch.arange(size) for size in sizes.tolist()])
        anchors = (positions >= starts[texts]).nonzero()[:, 0].to(self.device)
        features = torch.cat([each.features[:-1] for each in batch])
        outputs: list[torch.Tensor] = []
        with (
            # On a GPU the model compiles itself, and would again for each new length.
            torch.compiler.set_stance("force_eager"),
            self.model.lm_head.register_forward_hook(lambda *x: outputs.append(x[2])),
        ):
            self.model(
                (features * self.feature_scale)[None],
                torch.cat([each.tokens[1:-1] for each in batch])[None],
                texts.to(self.device)[None],
                position_ids=positions.to(self.device)[None],
                ttt_steps=self.depth,
            )
        return [output[0].index_select(0, anchors) for output in outputs]


def build_model(config: Eagle3SpeculatorConfig) -> Any:
    config.transformer_layer_config._attn_implementation = "sdpa"  # noqa: SLF001
    model = cast(Any, Eagle3DraftModel(config))
    # The engine gives the target's logits, which these two would otherwise compute.
    model.verifier_norm, model.verifier_lm_head = nn.Identity(), nn.Identity()
    return model
