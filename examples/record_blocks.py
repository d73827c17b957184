"""Run a frozen DFlash draft over its target's replies, for train_heads.py.

    python examples/record_blocks.py replies/*.jsonl --draft my-draft --out blocks.pt

From each place in a reply it saves the draft's hidden states, its best candidates, and
both models' logits for them. It wants a GPU, or a CPU with bf16. See docs/training.md.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, rotate_half

BLOCK, MAX_CANDIDATES = 8, 32
COMMON_TOKENS = 10240  # candidates come from these, and from the text's own prompt
ANCHORS = 32  # in one pass
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16


class Draft(Qwen3Model):
    def __init__(self, folder, target):
        super().__init__(Qwen3Config.from_pretrained(folder))
        size, self.options = self.config.hidden_size, self.config.dflash_config
        del self.embed_tokens
        self.fc = nn.Linear(len(self.options["target_layer_ids"]) * size, size, False)
        self.hidden_norm = Qwen3RMSNorm(size, self.config.rms_norm_eps)
        self.load_state_dict(load_file(folder / "model.safetensors"))
        self.embed_tokens = target.model.embed_tokens
        for part in (self.layers, self.norm, self.fc, self.hidden_norm):
            part.to(target.dtype)

    def heads(self, x, projection, norm=None, positions=None):
        x = projection(x).unflatten(1, (-1, self.config.head_dim)).transpose(0, 1)
        if norm is None:
            return x
        x, (cos, sin) = norm(x), self.rotary_emb(x, positions[None])
        return x * cos + rotate_half(x) * sin

    def keys_and_values(self, attention, x, positions):
        keys = self.heads(x, attention.k_proj, attention.k_norm, positions)
        return torch.stack([keys, self.heads(x, attention.v_proj)])

    def read(self, states):
        """Each layer's context, from the target's hidden states."""
        tapped = [states[index + 1][0] for index in self.options["target_layer_ids"]]
        x = self.hidden_norm(self.fc(torch.cat(tapped, 1)))
        positions = torch.arange(len(x))
        return [
            self.keys_and_values(layer.self_attn, x, positions) for layer in self.layers
        ]

    def attend(self, x, attention, context, positions, seen):
        queries = self.heads(x, attention.q_proj, attention.q_norm, positions)
        both = torch.cat([context, self.keys_and_values(attention, x, positions)], 2)
        mixed = F.scaled_dot_product_attention(
            queries[None], *both[:, None], seen, enable_gqa=True
        )
        return attention.o_proj(mixed[0].transpose(0, 1).flatten(1))

    def forward(self, tokens, anchors, contexts):
        """[anchors, BLOCK - 1, size]"""
        offsets, block = torch.arange(BLOCK), anchors.repeat_interleave(BLOCK)[:, None]
        mask = self.options["mask_token_id"]
        x = self.embed_tokens(tokens[anchors, None].where(offsets == 0, mask).flatten())
        positions = (anchors[:, None] + offsets).flatten()
        seen = torch.cat([torch.arange(len(tokens)) < block, block == block.T], 1)
        for layer, context in zip(self.layers, contexts, strict=True):
            normed = layer.input_layernorm(x)
            x = x + self.attend(normed, layer.self_attn, context, positions, seen)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x).unflatten(0, (-1, BLOCK))[:, 1:].contiguous()


def record(draft, target, common, prompt, reply):
    tokens = torch.tensor(prompt + reply)
    states = target.model(tokens[None], output_hidden_states=True, use_cache=False)
    contexts = draft.read(states.hidden_states)
    scored = torch.cat([common, tokens[: len(prompt)]]).unique()
    head = target.lm_head.weight[scored]
    taught = F.pad(
        states.last_hidden_state[0, len(prompt) :] @ head.T, (0, 0, 0, BLOCK)
    )
    padded = F.pad(tokens, (0, BLOCK), value=-1)
    for anchors in torch.arange(len(prompt), len(tokens) - 1).split(ANCHORS):
        places = anchors[:, None] + torch.arange(BLOCK)
        hidden = draft(tokens, anchors, contexts)
        logits, rows = (hidden @ head.T).topk(MAX_CANDIDATES)
        yield dict(
            text=padded[places],
            hidden=hidden,
            candidates=scored[rows].int(),
            logits=logits,
            target_logits=taught[places[:, :-1, None] - len(prompt), rows],
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("replies", type=Path, nargs="+")
    parser.add_argument("--draft", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    lines = "\n".join(path.read_text("utf-8-sig") for path in args.replies).split("\n")
    pairs = [json.loads(line) for line in lines if line.strip()]
    pairs = [pair for pair in pairs if len(pair["reply"]) > 1]
    target = AutoModelForCausalLM.from_pretrained(
        args.target, dtype=DTYPE, use_kernels=False
    ).to(DEVICE)
    draft = Draft(args.draft, target).to(DEVICE)
    torch.set_default_device(DEVICE)
    # Tokenizers number frequent tokens first, which settles ties between the counts.
    counts = torch.tensor([t for pair in pairs for t in pair["reply"]]).bincount(
        minlength=target.config.vocab_size
    )
    common = counts.argsort(descending=True, stable=True)[:COMMON_TOKENS]

    blocks = []
    for index, pair in enumerate(pairs):
        for block in record(draft, target, common, pair["prompt"], pair["reply"]):
            block["reply"] = torch.full([len(block["text"])], index)
            blocks.append({name: x.cpu() for name, x in block.items()})
        if index % 100 == 0:
            print(f"{index} of {len(pairs)} replies", flush=True)
    saved = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
    torch.save(saved, args.out)
    print(f"Saved {len(saved['text'])} blocks to {args.out}")


if __name__ == "__main__":
    main()
