"""Tokens a step of trees from DFlash2 and DSpark, with children scored by parent.

The baseline gives every branch the scores along the head's own path. Both sides run
the planner's PyTorch reference along the same recorded replies, with no engine.
"""

import argparse
from itertools import product
from pathlib import Path

import torch

from benchmarks.acceptance import read_prompts
from benchmarks.recorded_blocks import DEPTH, load_drafter, load_target, record
from benchmarks.report import Report
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.bigram import Shortlist
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.spec_decode.burst.messages import NUM_BINS
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import (
    Anchors,
    SelectedPath,
    select_path,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning import grow, sources
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.inputs import Texts

HEADS = {"dflash2": "DFlash2", "dspark": "DSpark"}
BUDGETS, TEMPERATURES = (8, 16, 32, 62), (0.0, 0.7)
SLOT = torch.zeros(1, dtype=torch.int64)


class Reply:
    """One recorded reply, and what a head drafts from each place in it."""

    def __init__(self, drafter, recorded, temperature):
        self.temperature, self.seed = temperature, recorded["seed"]
        self.text = torch.tensor(recorded["prompt"] + recorded["reply"])
        self.start, size = len(recorded["prompt"]), drafter.draft.bigram.shortlist
        self.vocab_size = drafter.draft.vocab_size
        parts = (recorded[name][:, :size].contiguous() for name in ("rows", "logits"))
        self.shortlist = Shortlist(*parts)
        _, self.bigram = drafter.path_inputs_of(recorded["hidden"])
        first = self.text[self.start :]
        self.path = SelectedPath(
            first.new_empty(len(first), DEPTH), torch.empty_like(self.shortlist.logits)
        )
        anchors = Anchors(first, 0 * first, 0 * first)
        select_path(self.shortlist, self.bigram, anchors, None, self.path)

    def drafter_source(self, anchor, found, by_parent):
        first = (anchor - self.start) * DEPTH
        at, bigram = slice(first, first + DEPTH), self.bigram
        shortlist = Shortlist(self.shortlist.rows[at], self.shortlist.logits[at])
        if not by_parent:
            source = sources.DrafterSource(1, DEPTH)
            source.record(shortlist._replace(logits=self.path.scores[at]))
            return source
        if bigram.context is not None:
            bigram = bigram._replace(context=bigram.context[at])
        source = sources.BigramSource(found)
        source.record(shortlist, bigram, self.text[anchor, None], self.path.scores[at])
        return source

    def count_steps(self, budget, has_lookup, by_parent):
        """Give the steps that write the reply after its first token."""
        tokens = SLOT.new_zeros(1, budget)
        trees = Trees(*SLOT.new_zeros(3, 1, budget + 1), SLOT)
        counts, masks = SLOT.new_zeros(2, NUM_BINS), SLOT.clone()
        lookup = sources.NoContinuation(tokens)
        if has_lookup:
            lookup = sources.ContextLookup(tokens, self.vocab_size, masks)
        sampling = torch.tensor([self.temperature]), torch.tensor([self.seed])
        anchor, num_sampled, steps = self.start, 1, 0
        while anchor < len(self.text) - 1:
            texts = Texts(self.text[None], SLOT + anchor + 1, SLOT, SLOT + num_sampled)
            given = texts, self.path.tokens[anchor - self.start, None], anchor + 1
            continuation = lookup.propose(*given)
            drafter = self.drafter_source(anchor, continuation.tokens, by_parent)
            grow.grow_trees(
                drafter.propose(*given),
                *continuation,
                grow.Requests(SLOT, SLOT.bool(), texts.lengths, *sampling),
                trees,
                tokens,
                grow.PlanStats(texts.num_sampled, counts[:1], counts[1], masks),
            )
            right = self.text[anchor + 1 :].tolist()
            num_sampled = 1 + count_accepted(trees.parents[0], tokens[0], right)
            anchor, steps = anchor + num_sampled, steps + 1
        return steps


def count_accepted(parents, tokens, right):
    edges = zip(parents[1:].tolist(), tokens.tolist(), strict=True)
    nodes, node = {edge: node for node, edge in enumerate(edges, 1)}, 0
    for depth, token in enumerate(right):
        if (node := nodes.get((node, token))) is None:
            return depth
    return len(right)


def paired_error(baseline, ours):
    """Give the standard error of the ratio of steps, with each reply as one draw."""
    residuals = baseline - ours * baseline.sum() / ours.sum()
    return float(residuals.std() * len(ours) ** 0.5 / ours.sum())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--prompts", type=positive, default=8, help="of each task")
    parser.add_argument("--max-tokens", type=positive, default=128)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the replies")
    args = parser.parse_args()
    prompts = [
        text
        for texts in read_prompts(args.gsm8k, args.spec_bench).values()
        for text in texts[:: max(len(texts) // args.prompts, 1)][: args.prompts]
    ]
    target, report = load_target()[0], Report("parents")
    for temperature in TEMPERATURES:
        name = f"{args.prompts}-{args.max_tokens}-{temperature:g}.pt"
        if args.cache and (args.cache / name).exists():
            records = torch.load(args.cache / name)
        else:
            records = record(prompts, temperature, args.max_tokens)
            if args.cache:
                args.cache.mkdir(parents=True, exist_ok=True)
                torch.save(records, args.cache / name)
        num_tokens = sum(len(each["reply"]) - 1 for each in records)
        for head, title in HEADS.items():
            drafter = load_drafter(head, target)
            replies = [Reply(drafter, each, temperature) for each in records]
            for has_lookup, budget in product((False, True), BUDGETS):
                baseline, ours = (
                    torch.tensor(
                        [r.count_steps(budget, has_lookup, side) for r in replies]
                    )
                    for side in (False, True)
                )
                parts = "trees and lookup" if has_lookup else "trees"
                report.add(
                    f"{title}, {parts}, budget {budget}, temperature {temperature:g}",
                    num_tokens / int(baseline.sum()),
                    num_tokens / int(ours.sum()),
                    "tokens a step",
                    more_is_better=True,
                    standard_error=paired_error(baseline, ours),
                    steps=int(ours.sum()),
                )


if __name__ == "__main__":
    main()
