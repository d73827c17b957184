"""Times a plain step, by which a widened hybrid is compared with its public shape."""

import time
from statistics import median

from vllm import SamplingParams

STEP_BATCHES, STEP_PROMPT_TOKENS, STEPS = (1, 32), 256, 60


def plain_step_ms(llm, prompts, steps=STEPS):
    """Give the median of the steps in which every request decodes one token."""
    engine, times = llm.llm_engine, []
    params = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        tokens = {"prompt_token_ids": prompt[-STEP_PROMPT_TOKENS:]}
        engine.add_request(f"step {index}", tokens, params)
    while engine.has_unfinished_requests():
        began = time.perf_counter()
        lengths = [len(output.outputs[0].token_ids) for output in engine.step()]
        if len(lengths) == len(prompts) and min(lengths) > 1:
            times.append(time.perf_counter() - began)
    return 1e3 * median(times)


def plain_steps_ms(llm, prompts):
    return {size: plain_step_ms(llm, prompts[:size]) for size in STEP_BATCHES}
