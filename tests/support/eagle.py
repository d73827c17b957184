"""Tiny random EAGLE and EAGLE-3 drafts, each of which is also its own oracle."""

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tests.support import tiny
from tests.support.oracle import Oracle

SIZE, VOCAB = tiny.SHAPE["hidden_size"], tiny.WIDE["vocab_size"]


class Eagle(nn.Module):
    method, model_class = "eagle", "EagleLlamaForCausalLM"
    extra = {}  # noqa: RUF012

    def __init__(self, target, folder):
        super().__init__()
        torch.manual_seed(3)
        self.oracle, self.folder = Oracle(target), str(folder)
        fields = tiny.SHAPE | tiny.WIDE | self.extra
        self.config = hf.LlamaConfig(
            **fields, num_hidden_layers=1, architectures=["LlamaForCausalLM"]
        )
        self.config._attn_implementation = "sdpa"
        self.rotary = llama.LlamaRotaryEmbedding(self.config)
        self.layers = nn.ModuleList([llama.LlamaDecoderLayer(self.config, 0)])
        self.build(self.layers[0])
        for name, weight in self.named_parameters():
            if weight.dim() == 1:
                weight.data.normal_(1, 0.3)
            elif "lm_head" not in name:
                weight.data.normal_(0, weight.shape[1] ** -0.5)
        self.config.save_pretrained(folder)
        save_file(self.state_dict(), f"{folder}/model.safetensors", {"format": "pt"})

    def spec(self, drafts=3, **options):
        given = dict(method=self.method, model=self.folder)
        return given | dict(num_speculative_tokens=drafts, **options)

    @property
    def live(self):
        return ["BurstEagleSpeculator", "BurstRejectionSampler", self.model_class]

    def build(self, layer):
        self.fc, layer.input_layernorm = nn.Linear(2 * SIZE, SIZE, False), nn.Identity()

    def features(self, output):
        return output.last_hidden_state

    def inputs(self, embedded, hidden):
        """Give what attention reads, and the residual."""
        return (self.fc(torch.cat([embedded, hidden], 2)),) * 2

    def logits(self, hidden):
        return self.oracle.target.lm_head(hidden)

    @torch.no_grad()
    def draft_scores(self, text, anchor, drafts, dropped=()):
        """Row p joins the features at p with the token at p + 1.

        No pass attends to the rows that are `dropped`.
        """
        target, layer = self.oracle.target.model, self.layers[0]
        context = torch.tensor([text[:anchor]])
        hidden = self.features(target(context, output_hidden_states=True))
        embedded = target.embed_tokens(torch.tensor([[*text[1 : anchor + 1], *drafts]]))
        for rows in range(anchor, anchor + len(drafts)):
            seen = torch.tensor([row for row in range(rows) if row not in dropped])
            x, residual = self.inputs(embedded[:, seen], hidden[:, seen])
            angles = self.rotary(x, seen[None])
            x = residual + layer.self_attn(x, angles, None)[0]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            hidden = torch.cat([hidden, x[:, -1:]], 1)
        return self.logits(hidden[0, anchor:])


class Eagle3(Eagle):
    """Its head has all but four of the target's tokens, in another order."""

    method, model_class = "eagle3", "Eagle3LlamaForCausalLM"
    extra = dict(draft_vocab_size=VOCAB - 4, eagle_aux_hidden_state_layer_ids=[1, 2, 3])  # noqa: RUF012

    def build(self, layer):
        self.fc, self.norm = nn.Linear(3 * SIZE, SIZE, False), llama.LlamaRMSNorm(SIZE)
        layer.hidden_norm = llama.LlamaRMSNorm(SIZE)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * SIZE, outputs, False))
        self.tokens = torch.randperm(VOCAB - 4)
        self.register_buffer("d2t", self.tokens - torch.arange(VOCAB - 4))
        self.lm_head = nn.Linear(SIZE, VOCAB - 4, False)
        self.lm_head.weight.data = self.oracle.target.lm_head.weight.data[self.tokens]

    def features(self, output):
        return self.fc(torch.cat(output.hidden_states[1:4], 2))

    def inputs(self, embedded, hidden):
        layer = self.layers[0]
        parts = layer.input_layernorm(embedded), layer.hidden_norm(hidden)
        return torch.cat(parts, 2), hidden

    def logits(self, hidden):
        logits = torch.full((len(hidden), VOCAB), -torch.inf)
        logits[:, self.tokens] = self.lm_head(self.norm(hidden))
        return logits
