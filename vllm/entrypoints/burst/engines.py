"""Starts and stops the offline engines of the commands."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from vllm import LLM
from vllm.config import VllmConfig
from vllm.config.burst.plan import find_plan
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.prompt_file import Prompt


def speculation_of(arguments: EngineArgs) -> dict[str, Any]:
    """The speculative config, from whichever of vLLM's flags gave it."""
    short = {
        "method": arguments.spec_method,
        "model": arguments.spec_model,
        "num_speculative_tokens": arguments.spec_tokens,
    }
    given = (arguments.speculative_config or {}) | {k: v for k, v in short.items() if v}
    return {key.replace("-", "_"): value for key, value in given.items()}


def with_speculation(arguments: EngineArgs, spec: dict[str, Any] | None) -> EngineArgs:
    """Fresh arguments, since vLLM writes into those that it is given."""
    changed = copy.deepcopy(arguments)
    changed.spec_method = changed.spec_model = changed.spec_tokens = None
    changed.speculative_config = copy.deepcopy(spec)
    changed.per_request_spec_decode_metrics = "detailed" if spec else "none"
    changed.use_tqdm_on_load = False
    return changed


def draft_depth(config: VllmConfig) -> int:
    """Give the user's K, which under a budget is not the K that vLLM is told."""
    plan = find_plan(config.speculative_config)
    return plan.depth if plan else config.num_speculative_tokens


@contextmanager
def running(arguments: EngineArgs) -> Iterator[LLM]:
    llm = LLM.from_engine_args(arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        # The caller's name for it would keep the weights in memory.
        vars(llm).clear()
        gc.collect()
        cleanup_dist_env_and_memory()


def encode(llm: LLM, prompt: Prompt, max_tokens: int, chat: bool = True) -> list[int]:
    tokenizer = cast(Any, llm.get_tokenizer())
    if chat and getattr(tokenizer, "chat_template", True):
        tokens = tokenizer.apply_chat_template(
            prompt.messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=False,
        )
    else:
        tokens = tokenizer.encode(prompt.text)
    if len(tokens) + max_tokens > (limit := llm.model_config.max_model_len):
        raise ValueError(
            f"{prompt.place}: a prompt of {len(tokens)} tokens and a reply of "
            f"{max_tokens} do not fit the model's context of {limit}."
        )
    return list(tokens)
