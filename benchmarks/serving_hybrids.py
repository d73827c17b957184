"""What the serving benchmark asks of an engine only if its target is a hybrid."""

import time
from statistics import median
from unittest.mock import patch

from vllm import SamplingParams
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

REQUEST_TOKENS = 2048
STEP_BATCHES, STEP_PROMPT_TOKENS, STEPS = (1, 32), 256, 100


def requests_that_fit(llm, tokens=REQUEST_TOKENS):
    """Count them as vLLM does for its log, where a request has the longest length."""
    core = llm.llm_engine.engine_core.engine_core
    with patch.object(core.vllm_config.model_config, "max_model_len", tokens):
        return get_max_concurrency_for_kv_cache_config(
            core.vllm_config, core.scheduler.kv_cache_config
        )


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
