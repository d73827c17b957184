"""Tokens a step of block verification against standard, on noisy synthetic drafts.

Both are ours. benchmarks.acceptance has the same for the real draft.
"""

import argparse
from itertools import product
from statistics import mean

import torch

from benchmarks.report import Report
from benchmarks.sampler_rig import Rig, model_like_logits
from vllm import SamplingParams


def tokens_a_step(rig, logits, steps):
    for step in range(steps):
        rig.draft(step)
        yield rig.verify(logits).num_sampled.float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--vocab", type=int, default=4096)
    args = parser.parse_args()
    report = Report("block_gain")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    params = [SamplingParams(seed=seed) for seed in range(args.requests)]
    for depth, noise in product((7, 15), (0.25, 0.5, 1.0, 2.0)):
        logits, guess = model_like_logits(
            args.requests, depth, args.vocab, device, draft_noise=noise
        )
        lengths = (
            mean(tokens_a_step(Rig(True, guess, params, True, m), logits, args.steps))
            for m in ("standard", "block")
        )
        case = f"temperature 1, K={depth}, draft noise {noise}"
        report.add(case, *lengths, "tokens a step", more_is_better=True)


if __name__ == "__main__":
    main()
