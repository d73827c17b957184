"""Holds every draft that an engine makes against an oracle's.

A random draft is never accepted, so such engines accept by synthetic rates.
"""

import torch

from tests.support import relative_error, tiny
from tests.support.engines import (
    EXACT,
    ON_GPU,
    counter,
    generate,
    greedy,
    record,
    replies,
)

TOLERANCE = 2e-2 if ON_GPU else 1e-4
SYNTHETIC = dict(
    rejection_sample_method="synthetic",
    synthetic_acceptance_length=3.0,
    speculator_options=EXACT,
)
WINDOWED = dict(
    use_sliding_window=True,
    sliding_window=16,
    layer_types=["sliding_attention", "full_attention"],
)


def score_error(ours, expected):
    """Over the candidates that both have, and up to a shift if they are a few."""
    both = ours.isfinite() & expected.isfinite()
    either = ours.isfinite() | expected.isfinite()
    assert both.sum() >= (0.8 if ON_GPU else 0.97) * either.sum()
    if both.all():
        return relative_error(ours, expected)
    ours, expected = (x.where(both, torch.nan) for x in (ours, expected))
    return relative_error(*((x - x.nanmean(1, True))[both] for x in (ours, expected)))


def check(llm, oracle, run, eager=True, limit=256, script=None):
    outputs, drafted = record(llm, run, eager, script)
    # At the length limit a block is cut short, and the oracle's is not.
    drafted = [(text, d) for text, d in drafted if d.anchor + len(d.tokens) < limit]
    assert len(drafted) >= 3 * len(outputs)
    for text, draft in drafted:
        expected = oracle.draft_scores(text, draft.anchor, draft.tokens)
        if draft.logits is not None:
            assert score_error(draft.logits, expected) < TOLERANCE, draft.anchor
        chosen = expected.gather(1, torch.tensor(draft.tokens)[:, None])[:, 0]
        # Rounding can decide which token is a shortlist's last.
        assert chosen.isfinite().sum() >= len(chosen) - ON_GPU, draft.anchor
        gaps = (expected.amax(1) - chosen)[chosen.isfinite()]
        assert (gaps > 4 * TOLERANCE).sum() <= ON_GPU * expected.isinf().any()
    return outputs, [draft for _, draft in drafted]


def mean_error(llm, oracle):
    """Of the draft's scores, for engines that round too coarsely for `check`."""
    _, drafted = record(llm, lambda: generate(llm, tiny.prompts(40, 7), greedy(10)))
    errors = [
        relative_error(d.logits, oracle.draft_scores(text, d.anchor, d.tokens))
        for text, d in drafted
    ]
    return sum(errors) / len(errors)


def regret(llm, oracle, run=None, eager=False):
    """By how many standard deviations a draft falls short of the oracle's best.

    That is about 3.8 for a token at random.
    """
    run = run or (lambda: generate(llm, tiny.prompts(40, 7), greedy(10)))
    gaps = []
    for text, drafted in record(llm, run, eager)[1]:
        scores = oracle.draft_scores(text, drafted.anchor, drafted.tokens)
        chosen = scores.gather(1, torch.tensor(drafted.tokens)[:, None])[:, 0]
        spread = scores[scores.isfinite()].std()
        gaps.append(((scores.amax(1) - chosen) / spread).clamp(max=4))
    return float(torch.cat(gaps).mean())


def check_with_rollback(llm, oracle, prompts, tokens=24):
    """Drafts are accepted up to any depth, and the text and drafts stay right."""
    script = [oracle.continued(prompt, tokens) for prompt in prompts]
    counts = ["spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"]
    before = [counter(llm, name) for name in counts]
    outputs, _ = check(
        llm, oracle, lambda: generate(llm, prompts, greedy(tokens)), script=script
    )
    assert [p + r for p, r in zip(prompts, replies(outputs), strict=True)] == script
    accepted, drafted = (
        counter(llm, name) - n for name, n in zip(counts, before, strict=True)
    )
    assert len(prompts) * tokens / 3 < accepted < 0.8 * drafted
    return outputs


def staggered(llm, prompts, tokens=20):
    """A request joins every other step, and each leaves at its own time."""
    core, waiting, finished = llm.llm_engine, list(enumerate(prompts)), []
    while waiting or core.has_unfinished_requests():
        if waiting:
            index, prompt = waiting.pop(0)
            params = greedy(tokens + 5 * (index % 3))
            core.add_request(f"r{index}", {"prompt_token_ids": prompt}, params)
        for _ in range(2):
            finished += [output for output in core.step() if output.finished]
    return finished
