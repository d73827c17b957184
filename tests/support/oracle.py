"""What transformers and the DFlash authors' package compute, in fp32 with no cache."""

import torch
from dflash.model import DFlashDraftModel, extract_context_feature
from transformers import AutoModelForCausalLM


class Oracle:
    def __init__(self, target, draft=None):
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        if draft:
            self.draft = DFlashDraftModel.from_pretrained(draft, dtype=torch.float32)

    @torch.no_grad()
    def greedy(self, prompt, reply):
        """The target's choice at each place of `reply`, given all before it."""
        logits = self.target(torch.tensor([[*prompt, *reply]])).logits[0]
        return logits[len(prompt) - 1 : -1].argmax(-1).tolist()

    @torch.no_grad()
    def draft_logits(self, text, anchor, depth):
        """[depth, vocabulary] for the tokens after `text[anchor]`."""
        layers = self.target(torch.tensor([text[:anchor]]), output_hidden_states=True)
        block = torch.tensor([[text[anchor]] + [self.draft.mask_token_id] * depth])
        hidden = self.draft(
            torch.arange(anchor + depth + 1)[None],
            noise_embedding=self.target.get_input_embeddings()(block),
            target_hidden=extract_context_feature(
                layers.hidden_states, self.draft.target_layer_ids
            ),
        )
        return self.draft.compute_logits(hidden[0, 1:], self.target.lm_head)
