"""Records the target's replies, and what the shipped heads see at each place in them.

It needs no engine: transformers runs the target, and the reference drafter the draft.
"""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.reference import ReferenceDrafter
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS, fetch_target
from vllm.v1.worker.gpu.spec_decode.burst.verify.noise import gumbel

DEPTH, TOP_K, MAX_CANDIDATES = 7, 20, 32
REPLIES_AT_A_TIME, BLOCKS_AT_A_TIME = 12, 32


def load_target():
    folder = fetch_target()
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False
    )
    return model, AutoTokenizer.from_pretrained(folder, padding_side="left")


def load_drafter(name, target):
    folder = SHIPPED_DRAFTS[name]
    tensors = {n: x.float() for n, x in load_file(folder / "model.safetensors").items()}
    tensors["embed_tokens.weight"] = target.get_input_embeddings().weight
    tensors["lm_head.weight"] = target.get_output_embeddings().weight
    draft = DraftDescription.parse(Qwen3Config.from_pretrained(folder))
    return ReferenceDrafter(draft, tensors)


def write_replies(target, tokenizer, prompts, seeds, temperature, max_tokens):
    """Give each prompt's tokens and its reply's, drawn with vLLM's seeded noise."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    width, lengths = batch["input_ids"].shape[1], batch["attention_mask"].sum(1)

    def add_noise(so_far, logits):
        best, tokens = logits.topk(TOP_K)
        positions = lengths + so_far.shape[1] - width - 1
        noise = gumbel(seeds[:, None], positions[:, None], tokens, False)
        noisy = best + temperature * noise
        return torch.full_like(logits, -torch.inf).scatter(1, tokens, noisy)

    texts = target.generate(
        **batch,
        max_new_tokens=max_tokens,
        do_sample=False,
        logits_processor=[add_noise],
    )
    for text, length in zip(texts.tolist(), lengths.tolist(), strict=True):
        reply = [*text[width:], tokenizer.eos_token_id]
        end = min(reply.index(tokenizer.eos_token_id) + 1, max_tokens)
        yield text[width - length : width], reply[:end]


def draft_blocks(target, drafter, prompt, reply):
    """Give the draft's hidden states and candidates, from each place in a reply."""
    tokens = torch.tensor(prompt + reply)
    states = target.model(tokens[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[n][0] for n in drafter.draft.tapped_layers], 1)
    contexts, parts = drafter.read(features), []
    for anchors in torch.arange(len(prompt), len(tokens)).split(BLOCKS_AT_A_TIME):
        hidden = drafter.run_blocks(contexts, tokens, anchors, DEPTH + 1)[:, 1:]
        hidden = hidden.flatten(0, 1)
        parts.append((hidden, *drafter.logits(hidden).topk(MAX_CANDIDATES)))
    columns = map(torch.cat, zip(*parts, strict=True))
    return dict(zip(("hidden", "logits", "rows"), columns, strict=True))


@torch.no_grad()
def record(prompts, temperature, max_tokens):
    """Give one record for each prompt. Both heads sit on DFlash's backbone."""
    target, tokenizer = load_target()
    drafter, records = load_drafter("dflash", target), []
    prompts = sorted(prompts, key=len)  # A batch then has little padding.
    for seeds in torch.arange(len(prompts)).split(REPLIES_AT_A_TIME):
        some = [prompts[seed] for seed in seeds]
        texts = write_replies(target, tokenizer, some, seeds, temperature, max_tokens)
        for seed, (prompt, reply) in zip(seeds.tolist(), texts, strict=True):
            blocks = draft_blocks(target, drafter, prompt, reply)
            records.append(dict(prompt=prompt, reply=reply, seed=seed) | blocks)
    return records
