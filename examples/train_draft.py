"""Train a DFlash draft on its target's own replies. This made the shipped draft.

    python examples/write_replies.py replies/0.jsonl --questions gsm8k_train.jsonl
    python examples/train_draft.py replies/*.jsonl --out my-draft

It needs a GPU, and a target with Llama's or Qwen3's layers. See docs/training.md.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, rotate_half

BLOCK, GAMMA = 8, 4
ROWS, ROW_TOKENS, ANCHORS = 8, 4096, 768  # a step: packed rows, and anchors in each
SCORED_TOKENS = 10240  # the softmax covers a step's labels and a sample of the rest
DEVICE = "cuda"
TILE = 128  # of flex attention


def tiled_mask(rule, first, last, own_tile=False):
    """Applies `rule` in the tiles that hold each query's keys, `first` to `last`."""
    first, last = (x.unflatten(1, (-1, TILE)) // TILE for x in (first, last))
    tiles = torch.arange(ROW_TOKENS // TILE, device=DEVICE)
    seen = (tiles >= first.amin(2, True)) & (tiles <= last.amax(2, True))
    if own_tile:
        own = torch.eye(seen.shape[1], dtype=torch.bool, device=DEVICE)
        seen = torch.cat([seen, own.expand(ROWS, -1, -1)], 2)
    seen = seen[:, None].int()
    order = seen.argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(seen.sum(-1).int(), order, mask_mod=rule)


@torch.compile(dynamic=False)
def run_layer(layer, x, context, rope, mask):
    """A decoder layer of either model. The draft's also attends to `context`."""
    attention, normed = layer.self_attn, layer.input_layernorm(x)
    source = normed if context is None else torch.cat([context, normed], 1)
    q, k, v = (
        y.unflatten(-1, (-1, attention.head_dim))
        for y in (
            attention.q_proj(normed),
            attention.k_proj(source),
            attention.v_proj(source),
        )
    )
    if hasattr(attention, "q_norm"):
        q, k = attention.q_norm(q), attention.k_norm(k)
    cos, sin = (part[:, :, None] for part in rope)
    q, k = (
        y * cos[:, -y.shape[1] :] + rotate_half(y) * sin[:, -y.shape[1] :]
        for y in (q, k)
    )
    heads = (y.transpose(1, 2) for y in (q, k, v))
    mixed = flex_attention(*heads, block_mask=mask, enable_gqa=True)
    x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
    return x + layer.mlp(layer.post_attention_layernorm(x))


@torch.compile(dynamic=False)
def block_loss(norm, x, head, labels, weights):
    """Weighted cross-entropy, and the tokens that a step would give at each anchor."""
    logits = (norm(x.unflatten(1, (-1, BLOCK))[:, :, 1:]) @ head.T).float()
    losses = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none")
    hits = (logits.argmax(-1) == labels) & (weights > 0)
    length = 1 + hits.int().cumprod(-1).sum() / (weights[..., 0] > 0).sum()
    return (losses * weights.flatten()).sum() / weights.sum(), length


@torch.no_grad()
def target_features(target, tokens, positions, taps):
    def own_past(row, head, query, key):
        return (key <= query) & (key >= query - positions[row, query])

    places = torch.arange(ROW_TOKENS, device=DEVICE).expand_as(positions)
    mask = tiled_mask(own_past, places - positions, places)
    x = target.model.embed_tokens(tokens)
    rope, tapped = target.model.rotary_emb(x, positions), []
    for index, layer in enumerate(target.model.layers[: taps[-1] + 1]):
        x = run_layer(layer, x, None, rope, mask)
        tapped += [x] if index in taps else []
    return torch.cat(tapped, -1)


def draft_loss(draft, target, features, tokens, positions, remaining, prior):
    # Anchors are reply tokens that have a successor, where a row has enough of them.
    lots = torch.rand_like(remaining, dtype=torch.float32) + (remaining > 0)
    anchors = lots.topk(ANCHORS).indices.sort().values
    offsets = torch.arange(BLOCK, device=DEVICE)
    places = (anchors[..., None] + offsets).clamp(max=ROW_TOKENS - 1)
    blocks = tokens.gather(1, places.flatten(1)).view_as(places)
    anchor_positions = positions.gather(1, anchors)
    weights = torch.exp(-offsets[:-1] / GAMMA) * (
        offsets[1:] <= remaining.gather(1, anchors)[..., None]
    )
    starts = anchors - anchor_positions

    def context_and_block(row, head, query, key):
        block = query // BLOCK
        in_context = (key >= starts[row, block]) & (key < anchors[row, block])
        return in_context | (
            (key >= ROW_TOKENS) & ((key - ROW_TOKENS) // BLOCK == block)
        )

    spans = (x.repeat_interleave(BLOCK, 1) for x in (starts, anchors))
    mask = tiled_mask(context_and_block, *spans, own_tile=True)
    mask_token = draft.config.dflash_config["mask_token_id"]
    x = target.model.embed_tokens(blocks.where(offsets == 0, mask_token).flatten(1))
    x.requires_grad_()  # So that the first layer compiles like the others.
    block_positions = (anchor_positions[..., None] + offsets).flatten(1)
    rope = target.model.rotary_emb(x, torch.cat([positions, block_positions], 1))
    context = draft.hidden_norm(draft.fc(features))
    for layer in draft.layers:
        x = run_layer(layer, x, context, rope, mask)

    lots = (prior / torch.empty_like(prior).exponential_()).index_fill_(
        0, blocks.flatten(), torch.inf
    )
    scored = lots.topk(SCORED_TOKENS).indices.sort().values
    labels = torch.searchsorted(scored, blocks[..., 1:].contiguous()).clamp(
        max=SCORED_TOKENS - 1
    )
    return block_loss(draft.norm, x, target.lm_head.weight[scored], labels, weights)


def batches(texts):
    """Endless tokens, positions and reply tokens to come, each [ROWS, ROW_TOKENS]."""
    batch, used = torch.zeros(3, ROWS, ROW_TOKENS, dtype=torch.int64), [0] * ROWS
    while True:
        for tokens, prompt_length in random.sample(texts, len(texts)):
            size = len(tokens)
            row = next((i for i in range(ROWS) if used[i] + size <= ROW_TOKENS), None)
            if row is None:
                yield batch.pin_memory().to(DEVICE, non_blocking=True)
                batch, used, row = torch.zeros_like(batch), [0] * ROWS, 0
            span = batch.numpy()[:, row, used[row] : used[row] + size]
            span[0], span[1] = tokens, torch.arange(size)
            span[2, prompt_length:] = size - 1 - span[1, prompt_length:]
            used[row] += size


def new_draft(target, args):
    shared = (
        "vocab_size hidden_size num_attention_heads num_key_value_heads head_dim "
        "rms_norm_eps rope_parameters max_position_embeddings"
    )
    config = Qwen3Config(
        **{key: getattr(target.config, key) for key in shared.split()},
        architectures=["DFlashDraftModel"],
        num_hidden_layers=args.layers,
        intermediate_size=args.intermediate_size,
        num_target_layers=target.config.num_hidden_layers,
        block_size=BLOCK,
        dflash_config={"mask_token_id": args.mask_token, "target_layer_ids": args.taps},
        dtype="bfloat16",
    )
    draft, width = Qwen3Model(config), config.hidden_size
    del draft.embed_tokens
    draft.fc = torch.nn.Linear(len(args.taps) * width, width, bias=False)
    draft.hidden_norm = Qwen3RMSNorm(width, config.rms_norm_eps)
    draft.norm.weight.data.fill_(0.5)
    return draft.to(DEVICE, torch.bfloat16)


def stored(name, weight):
    """Layer matrices are kept in 8 bits, which loaders widen like any other dtype."""
    small = name.startswith("layers.") and weight.dim() == 2
    return weight.to(torch.float8_e4m3fn if small else torch.bfloat16)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("replies", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--taps", type=int, nargs="+", default=[1, 8, 15, 22, 28])
    parser.add_argument(
        "--mask-token", type=int, default=16, help="an id that text never has"
    )
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--intermediate-size", type=int, default=1024)
    parser.add_argument("--minutes", type=float, default=7)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--resume", type=Path, help="a draft to continue from")
    args = parser.parse_args()
    args.taps.sort()
    args.out.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    torch.manual_seed(0)

    lines = (
        line
        for path in args.replies
        for line in path.read_text("utf-8-sig").split("\n")
    )
    pairs = [json.loads(line) for line in lines if line.strip()]
    texts = [(torch.tensor(p["prompt"] + p["reply"]), len(p["prompt"])) for p in pairs]
    print(f"{len(pairs)} replies, {sum(len(p['reply']) for p in pairs)} tokens")
    target = AutoModelForCausalLM.from_pretrained(
        args.target, dtype=torch.bfloat16, use_kernels=False
    )
    target.to(DEVICE).requires_grad_(False)
    counts = torch.cat([t[n:] for t, n in texts]).bincount(
        minlength=target.config.vocab_size
    )
    prior, stream = (counts + 1).sqrt().to(DEVICE), batches(texts)

    # Channels differ 500-fold in scale. Train on even ones, and fold that into fc.
    tokens, positions, remaining = next(stream)
    sample = target_features(target, tokens, positions, args.taps)[remaining > 0]
    evenly = sample.float().square().mean(0).rsqrt().bfloat16()
    draft = new_draft(target, args)
    if args.resume:
        draft.load_state_dict(load_file(args.resume / "model.safetensors"))
        draft.fc.weight.data /= evenly
    masters = {name: p.detach().float() for name, p in draft.named_parameters()}
    matrices, vectors = ([m for m in masters.values() if m.dim() == n] for n in (2, 1))
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, betas=(0.9, 0.95), weight_decay=0),
    ]

    step, progress, began = 0, 0.0, 0.0
    while progress < 1:
        tokens, positions, remaining = next(stream)
        features = target_features(target, tokens, positions, args.taps) * evenly
        loss, length = draft_loss(
            draft, target, features, tokens, positions, remaining, prior
        )
        loss.backward()
        for name, parameter in draft.named_parameters():
            masters[name].grad, parameter.grad = parameter.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters.values(), 1.0)
        rate = args.learning_rate * min((step + 1) / 100, 1, (1 - progress) / 0.7)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        # The last fifth trains through the rounding of the saved weights.
        for name, parameter in draft.named_parameters():
            parameter.data.copy_(
                stored(name, masters[name]) if progress > 0.8 else masters[name]
            )
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}, {length:.2f} tokens a step")
        began = began or time.monotonic()  # The first step compiles.
        step, progress = step + 1, (time.monotonic() - began) / 60 / args.minutes

    masters["fc.weight"] *= evenly
    weights = {name: stored(name, weight).cpu() for name, weight in masters.items()}
    save_file(weights, args.out / "model.safetensors", {"format": "pt"})
    (args.out / "model.safetensors").chmod(0o644)
    draft.config.save_pretrained(args.out)
    print(f"Saved {args.out} after {step} steps")


if __name__ == "__main__":
    main()
