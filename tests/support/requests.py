"""A mix of requests for the predictable pair, and what plain decoding answers."""

from functools import cache

from tests.support import tiny
from tests.support.engines import NO_DRAFT, engine, generate, greedy, replies
from vllm import SamplingParams

SMALL = dict(dtype="float32", skip_tokenizer_init=True, block_size=16)


def seeded(seed, tokens=14, **fields):
    return SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True, **fields)


# The length of a prompt, and how it is continued.
MIX = [
    (1, greedy(12)),
    (17, greedy(20)),
    (33, greedy(9, logprobs=2)),
    (49, seeded(1)),
    (70, greedy(16)),
    (5, seeded(2, temperature=1.5, top_k=3, top_p=0.9)),
    (20, seeded(3, frequency_penalty=0.5)),
    (32, seeded(4, repetition_penalty=1.2, min_p=0.1)),
    (9, greedy(24, allowed_token_ids=[3, 5, 8])),
    (12, seeded(5, logit_bias={2: -100.0})),
    (40, seeded(6, 30, temperature=2, stop_token_ids=[3])),
    (3, seeded(7, 1)),
    (25, greedy(6, prompt_logprobs=1)),
    (6, seeded(8, min_tokens=5, stop_token_ids=[0, 1])),
]
PROMPTS = tiny.prompts(*(length for length, _ in MIX))


@cache
def plain_replies(target):
    with engine(target, None, NO_DRAFT, **SMALL) as llm:
        return replies(generate(llm, PROMPTS, [params for _, params in MIX]))


def serve(llm, arrivals):
    """`arrivals` has the step at which a request joins, and its place in the mix."""
    core, waiting, done = llm.llm_engine, [*enumerate(arrivals)], {}
    for step in range(2000):
        while waiting and waiting[0][1][0] <= step:
            number, (_, index) = waiting.pop(0)
            prompt = {"prompt_token_ids": PROMPTS[index]}
            core.add_request(str(number), prompt, MIX[index][1].clone())
        for output in core.step() if core.has_unfinished_requests() else ():
            if output.finished:
                done[int(output.request_id)] = list(output.outputs[0].token_ids)
        if len(done) == len(arrivals):
            return [done[number] for number in range(len(arrivals))]
    raise AssertionError(f"Only {len(done)} of {len(arrivals)} requests finished.")
