"""Tiny drafts that `speculators` saves itself, and what its trainer computes."""

import torch
from speculators import DFlash2DraftModel, DFlashDraftModel, DSparkDraftModel
from transformers import Qwen3Config

from tests.support import tiny
from tests.support.oracle import Oracle

MODELS = dict(
    dflash=DFlashDraftModel, dflash2=DFlash2DraftModel, dspark=DSparkDraftModel
)


class SpeculatorsOracle(Oracle):
    """Saves its draft to `folder`. `shortlist` is how many candidates DSpark keeps."""

    def __init__(
        self, target, folder, method, layers=None, shortlist=tiny.VOCAB, **options
    ):
        super().__init__(target)
        torch.manual_seed(2)
        defaults = dict(
            verifier_name_or_path=target,
            draft_vocab_size=tiny.VOCAB,
            target_layer_ids=[1, 3],
            mask_token_id=tiny.MASK,
            draft_attn_impl="eager",
            markov_rank=24,
            **tiny.DFLASH2,
        )
        if (rows := options.get("draft_vocab_size")) is not None:
            ids = torch.randperm(tiny.VOCAB)[:rows].sort().values
            defaults["d2t"] = ids - torch.arange(rows)
            defaults["t2d"] = torch.isin(torch.arange(tiny.VOCAB), ids)
        config = Qwen3Config(**tiny.SHAPE, num_hidden_layers=2, **layers or {})
        self.draft = MODELS[method].from_training_args(config, **defaults | options)
        self.folder, self.shortlist = tiny.save(self.draft, folder), shortlist
        self.draft.load_verifier_weights()

    @torch.no_grad()
    def run(self, text, anchor, drafts):
        """The hidden state and logits for each of `drafts`, and the token before it."""
        tokens = torch.tensor([text[: anchor + 1] + [0] * 2 * self.draft.block_size])
        layers = self.target(tokens, output_hidden_states=True).hidden_states
        hidden, logits, *_ = self.draft._backbone_forward(
            torch.cat([layers[n] for n in self.draft.target_layer_ids], -1),
            tokens,
            torch.arange(tokens.shape[1])[None] == anchor,
            layers[-1],
            torch.zeros_like(tokens),
            max_anchors=1,
        )
        assert (
            len(drafts)
            == self.draft.block_size - 1 + self.draft.config.sample_from_anchor
        )
        previous = torch.tensor([text[anchor], *drafts[:-1]])
        return hidden[0, -len(drafts) :], logits[0, -len(drafts) :], previous

    @torch.no_grad()
    def draft_scores(self, text, anchor, drafts):
        hidden, logits, previous = self.run(text, anchor, drafts)
        rows = logits.topk(min(self.shortlist, logits.shape[1])).indices
        if selector := getattr(self.draft, "candidate_selector", None):
            rows, scores = selector.select(logits, hidden, previous)
        elif head := getattr(self.draft, "markov_head", None):
            bias = head.block_bias(
                prev_token_ids=previous[None], hidden_states=hidden[None]
            )
            scores = (logits + bias[0]).gather(1, rows)
        else:
            scores = logits.gather(1, rows)
        ids = rows + self.draft.d2t[rows] if self.draft.use_draft_vocab else rows
        return torch.full((len(drafts), tiny.VOCAB), -torch.inf).scatter(1, ids, scores)

    @torch.no_grad()
    def confidence(self, text, anchor, drafts):
        hidden, _, previous = self.run(text, anchor, drafts)
        if self.draft.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.draft.markov_head.markov_w1(previous)], 1)
        return self.draft.confidence_head(hidden).sigmoid()
