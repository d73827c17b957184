"""Train a DFlash2 or DSpark head on the blocks that record_blocks.py saved.

    python examples/train_heads.py blocks.pt --method dspark --draft my-draft --out head

It saves the new tensors and the whole config. See docs/training.md.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from record_blocks import DEVICE, DTYPE, MAX_CANDIDATES
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

RANK, WIDTH, DROPOUT, BATCH, HELD_OUT_EVERY = 32, 384, 0.2, 1024, 10
TARGET_TEMPERATURE, OFF_PATH = 0.25, 0.2
SHRINK = 0.7  # It scales the trained bigram scores. Held-out replies prefer it to 1.
SHORTLISTS = {"dflash2": 16, "dspark": MAX_CANDIDATES}
TAPS, GROUP = 2, 64


class Table(nn.Module):
    """A token's row is made from its features, so unseen tokens get one too."""

    def __init__(self, features, shrink=1.0):
        super().__init__()
        self.shrink = shrink
        self.features = (features - features.mean(0)) / features.std(0)
        self.rows = nn.Sequential(
            nn.Dropout(DROPOUT),
            nn.Linear(features.shape[1], WIDTH),
            nn.GELU(),
            nn.Linear(WIDTH, RANK),
        )

    def forward(self, tokens):
        unique, places = tokens.unique(return_inverse=True)
        with torch.autocast(DEVICE, DTYPE):
            rows = self.rows(self.features[unique])
        return F.embedding(places, rows.float() * (1 if self.training else self.shrink))

    def stored(self):
        return self(torch.arange(len(self.features))).to(torch.float8_e4m3fn)


class Head(nn.Module):
    def __init__(self, method, embedding, expectation):
        super().__init__()
        self.method, size = method, embedding.shape[1]
        self.previous = Table(torch.cat([embedding, expectation], 1))
        self.following = Table(embedding, SHRINK)
        self.projection = nn.Linear(size, RANK, bias=False)
        self.confidence = nn.Linear(size + RANK, 1)

    def forward(self, blocks):
        """Scores and confidences, where each position follows the right token."""
        hidden, size = blocks["hidden"].float(), SHORTLISTS[self.method]
        rows = self.previous(blocks["text"][:, :-1].clamp(min=0))
        query = rows * self.projection(hidden) if self.method == "dflash2" else rows
        following = self.following(blocks["candidates"][..., :size])
        bigram = (following * query[:, :, None]).sum(3)
        confidence = self.confidence(torch.cat([hidden, rows.detach()], 2))
        return blocks["logits"][..., :size] + bigram, confidence[..., 0]


def token_features(target):
    """Each token's embedding, and what the target expects after it alone."""
    embedding = target.model.embed_tokens.weight
    pairs = F.pad(torch.arange(len(embedding))[:, None], (1, 0))
    states = [target.model(part, use_cache=False)[0] for part in pairs.split(512)]
    return embedding.float(), torch.cat(states)[:, 1].float()


def hits(blocks, scores):
    chosen = blocks["candidates"].gather(2, scores.argmax(2, keepdim=True))
    return chosen[..., 0] == blocks["text"][:, 1:]


def step_starts(blocks, scores):
    """Which blocks an engine would draft: each begins where the last step ended."""
    lengths = (1 + hits(blocks, scores).cumprod(1).sum(1)).tolist()
    replies, starts, next_start = blocks["reply"].tolist(), [], 0
    for index, length in enumerate(lengths):
        starts.append(index == next_start or replies[index] != replies[index - 1])
        next_start = index + length if starts[-1] else next_start
    return torch.tensor(starts)


def loss_of(head, blocks):
    scores, confidence = head(blocks)
    size = scores.shape[2]
    correct = hits(blocks, scores).float()
    # A position counts only if the chosen path gets there.
    reached = F.pad(correct.cumprod(1)[:, :-1], (1, 0), value=1)
    weights = reached * (blocks["text"][:, 1:] >= 0) * blocks["weight"][:, None]
    taught = blocks["target_logits"][..., :size].float() / TARGET_TEMPERATURE
    choice = -(taught.softmax(2) * scores.log_softmax(2)).sum(2)
    foresight = F.binary_cross_entropy_with_logits(confidence, correct, reached)
    return (choice * weights).sum() / weights.sum() + foresight


def train(head, blocks, epochs, learning_rate):
    # Steps begin after a miss, in harder places than the average.
    blocks["weight"] = step_starts(blocks, blocks["logits"]).float().clamp(min=OFF_PATH)
    held_out = blocks["reply"] % HELD_OUT_EVERY == 0
    check = {name: x[held_out] for name, x in blocks.items()}
    places = (~held_out).nonzero()[:, 0]
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    steps = epochs * -(-len(places) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, steps, pct_start=0.1, anneal_strategy="linear"
    )
    for epoch in range(epochs):
        head.train()
        for batch in places[torch.randperm(len(places))].split(BATCH):
            loss_of(head, {name: x[batch] for name, x in blocks.items()}).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            before, after = (
                1 / step_starts(check, scores).float().mean()
                for scores in (check["logits"], head.eval()(check)[0])
            )
        print(f"epoch {epoch}: {before:.3f} tokens a step, {after:.3f} with the head")


def idle_convolutions(config):
    """DFlash2's format needs them. These pass each position on as it is."""
    size, tensors = config["hidden_size"], {}
    for layer in range(config["num_hidden_layers"]):
        for name in f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv":
            tensors[f"{name}.base_kernel"] = torch.zeros(2, TAPS, size)
            tensors[f"{name}.base_kernel"][:, 0] = 1
            projection = torch.zeros(2 * TAPS * size // GROUP, size)
            tensors[f"{name}.kernel_projection.weight"] = projection
    return tensors


def checkpoint(head, config):
    """The tensors that the head adds to the draft's, and the config of both."""
    previous, following = head.previous.stored(), head.following.stored()
    if head.method == "dflash2":
        tensors = {
            "candidate_selector.predecessor_codebook": previous,
            "candidate_selector.successor_codebook": following,
            "candidate_selector.hidden_projection.weight": head.projection.weight,
            **idle_convolutions(config),
        }
        config["architectures"] = ["DFlash2DraftModel"]
        config["dflash_config"] |= dict(
            conv_kernel_size=TAPS,
            conv_group_size=GROUP,
            selector_rank=RANK,
            selector_top_k=SHORTLISTS["dflash2"],
        )
    else:
        tensors = {
            "markov_head.markov_w1.weight": previous,
            "markov_head.markov_w2.weight": following,
            **head.confidence.state_dict(prefix="confidence_head.proj."),
        }
        config |= config.pop("dflash_config") | dict(
            architectures=["Qwen3DSparkModel"],
            sample_from_anchor=False,
            markov_rank=RANK,
            markov_head_type="vanilla",
            dspark_draft_topk=SHORTLISTS["dspark"],
            enable_confidence_head=True,
            confidence_head_with_markov=True,
        )
    return {
        name: (x if x.itemsize == 1 else x.bfloat16()).cpu()
        for name, x in tensors.items()
    }, config


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("blocks", type=Path)
    parser.add_argument("--method", choices=SHORTLISTS, required=True)
    parser.add_argument("--draft", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    args = parser.parse_args()
    config = json.loads((args.draft / "config.json").read_text("utf-8-sig"))
    blocks = torch.load(args.blocks, DEVICE, weights_only=True)
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(
        args.target, dtype=DTYPE, use_kernels=False
    )
    torch.set_default_device(DEVICE)

    head = Head(args.method, *token_features(target.requires_grad_(False).to(DEVICE)))
    train(head, blocks, args.epochs, args.learning_rate)
    with torch.no_grad():
        tensors, config = checkpoint(head, config)
    save_file(tensors, args.out / "head.safetensors", {"format": "pt"})
    (args.out / "head.safetensors").chmod(0o644)
    (args.out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
