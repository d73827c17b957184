"""Trains EAGLE-3 drafts, through the model of `speculators`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig
from torch import nn

from vllm.entrypoints.burst.train.features import Example, Tables
from vllm.entrypoints.burst.train.learner import Learner, Outcome, initial_norm, stored

FROZEN = "embed_tokens.weight", "lm_head.weight", "d2t", "t2d"


class EagleLearner(Learner):
    """The draft is unrolled for `depth` steps from every token of a reply."""

    # The texts of a batch are joined, under one dense attention mask.
    max_batch_tokens = 4096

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
        model.lm_head.weight = nn.Parameter(head, requires_grad=False)
        model.to(device)
        weights = {n: x for n, x in model.named_parameters() if n not in FROZEN}
        super().__init__(weights, head_tokens, len(tables.head))

    def even_out_features(self, examples: Sequence[Example], is_new: bool) -> None:
        """A norm before `fc` would keep the scale from being folded into it."""
        if not (self.model.config.norm_before_fc or self.model.config.fc_norm):
            super().even_out_features(examples, is_new)

    def export(self) -> dict[str, torch.Tensor]:
        return super().export() | {n: stored(x) for n, x in self.reduced_head.items()}

    def run(
        self, batch: Sequence[Example], max_anchors: int, generator: torch.Generator
    ) -> Outcome:
        # Row i has token i's features and token i + 1, and drafts token i + 2.
        def joined(name: str, part: slice) -> torch.Tensor:
            return torch.cat([getattr(each, name)[part] for each in batch])

        def from_reply(name: str) -> torch.Tensor:
            return torch.cat(
                [
                    F.pad(getattr(each, name)[1:], (0, 0, each.prompt_length - 1, 0))
                    for each in batch
                ]
            )

        sizes = [len(each.tokens) - 2 for each in batch]
        texts = torch.arange(len(batch)).repeat_interleave(torch.tensor(sizes))
        positions = torch.cat([torch.arange(size) for size in sizes])
        texts, probabilities = texts.to(self.device), from_reply("probabilities")
        rows, shares = self.in_head(from_reply("candidates"), probabilities)
        # On a GPU the model compiles itself, and would again for each new length.
        with torch.compiler.set_stance("force_eager"):
            drafts, loss, _ = self.model(
                (joined("features", slice(-1)) * self.feature_scale)[None],
                joined("tokens", slice(1, -1))[None],
                texts[None],
                loss_mask=(shares.sum(1) > 0)[None],
                position_ids=positions.to(self.device)[None],
                verifier_last_hidden_states=self.target_logits(rows, shares)[None],
                ttt_steps=self.depth,
                loss_config=self.losses,
            )
        right, unbroken = joined("tokens", slice(2, None)), probabilities.sum(1) > 0
        num_accepted = torch.zeros((), device=self.device)
        for step, drafted in enumerate(drafts):
            is_right = self.head_tokens[drafted[0]] == right.roll(-step)
            unbroken = (
                unbroken
                & is_right
                & (F.pad(texts, (0, step), value=-1)[step:] == texts)
            )
            num_accepted += unbroken.sum()
        num_anchors = sum(each.num_anchors for each in batch)
        return Outcome(loss / self.depth, num_anchors, num_accepted)


def build_model(config: Eagle3SpeculatorConfig) -> Any:
    config.transformer_layer_config._attn_implementation = "sdpa"  # noqa: SLF001
    model = cast(Any, Eagle3DraftModel(config))
    # The engine gives the target's logits, which these two would otherwise compute.
    model.verifier_norm, model.verifier_lm_head = nn.Identity(), nn.Identity()
    return model
