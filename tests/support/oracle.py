"""What transformers and the DFlash authors' package compute, in fp32 with no cache."""

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from transformers import AutoConfig, AutoModelForCausalLM


class Oracle:
    def __init__(self, target, draft=None):
        self.target = AutoModelForCausalLM.from_pretrained(
            target, dtype=torch.float32, use_kernels=False
        )
        if draft:
            second = AutoConfig.from_pretrained(draft).architectures == [
                "DFlash2DraftModel"
            ]
            model = DFlash2DraftModel if second else DFlashDraftModel
            self.draft = model.from_pretrained(
                draft, dtype=torch.float32, use_kernels=False
            )

    @torch.no_grad()
    def greedy(self, prompt, reply):
        """The target's choice at each place of `reply`, given all before it."""
        logits = self.target(torch.tensor([[*prompt, *reply]])).logits[0]
        return logits[len(prompt) - 1 : -1].argmax(-1).tolist()

    @torch.no_grad()
    def continued(self, prompt, tokens):
        text = list(prompt)
        for _ in range(tokens):
            text.append(int(self.target(torch.tensor([text])).logits[0, -1].argmax()))
        return text

    @torch.no_grad()
    def draft_logits(self, text, anchor, depth):
        """[depth, vocabulary] for the tokens after `text[anchor]`, each on its own."""
        hidden = self.draft_hidden(text, anchor, depth)
        return self.draft.compute_logits(hidden, self.target.lm_head)

    @torch.no_grad()
    def draft_scores(self, text, anchor, drafts):
        """The same, given the `drafts` before each. -inf for what is no candidate."""
        hidden = self.draft_hidden(text, anchor, len(drafts))
        logits = self.draft.compute_logits(hidden, self.target.lm_head)
        if not hasattr(self.draft, "candidate_selector"):
            return logits
        previous = torch.tensor([text[anchor], *drafts[:-1]])
        _, candidates, q = self.draft.candidate_selector.select(
            hidden[:, None], logits[:, None], previous, temperature=1.0
        )
        empty = torch.full_like(logits, -torch.inf)
        return empty.scatter(1, candidates[:, 0], q[:, 0].log())

    def dropped(self, length):
        """The positions that a block which ends at `length` does not see."""
        return ()

    def draft_hidden(self, text, anchor, depth):
        layers = self.target(torch.tensor([text[:anchor]]), output_hidden_states=True)
        block = torch.tensor([[text[anchor]] + [self.draft.mask_token_id] * depth])
        scale = self.draft.config.dflash_config.get("input_embedding_scale", 1)
        dropped = self.dropped(anchor + depth + 1)
        seen = torch.tensor([p for p in range(anchor + depth + 1) if p not in dropped])
        hidden = self.draft(
            seen[None],
            noise_embedding=self.target.get_input_embeddings()(block) * scale,
            target_hidden=extract_context_feature(
                layers.hidden_states, self.draft.target_layer_ids
            )[:, seen[seen < anchor]],
        )
        return hidden[0, 1:]
