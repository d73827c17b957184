"""Starts and stops the offline engines of the commands."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm import LLM
from vllm.config import VllmConfig
from vllm.config.burst.plan import find_plan
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.chat_request import ChatRequest, naming
from vllm.inputs import EngineInput, tokens_input
from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.renderers.inputs.preprocess import extract_prompt_len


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


def render(
    renderer: BaseRenderer, request: ChatRequest, max_tokens: int
) -> EngineInput:
    """Make the prompt as the server does, with the request's tools and media."""
    tokenizer, model = renderer.get_tokenizer(), renderer.model_config
    has_template = getattr(tokenizer, "chat_template", True)
    parsed = request.to_openai()
    with naming(request.place):
        if request.chat and has_template:
            tools = [tool.model_dump() for tool in parsed.tools or ()] or None
            tokenize = renderer.is_mistral_tokenizer
            params = renderer.resolve_chat_params(
                parsed.build_chat_params(),
                template_kwargs={"tools": tools, "tokenize": tokenize},
            )
            whole = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
            _, [prompt] = renderer.render_chat([parsed.messages], params, whole)
        elif request.tools:
            raise ValueError("tools need a chat template, and this prompt gets none")
        else:
            prompt = tokens_input(tokenizer.encode(request.text))
        length = extract_prompt_len(model, prompt)
        if length + max_tokens > (limit := model.max_model_len):
            raise ValueError(
                f"a prompt of {length} tokens and a reply of {max_tokens} do not fit "
                f"the model's context of {limit}"
            )
    return prompt


def encode(
    llm: LLM, request: ChatRequest, max_tokens: int, chat: bool = True
) -> list[int]:
    """The prompt's tokens, for a command that works on text alone."""
    prompt = render(
        llm.renderer, request if chat else replace(request, chat=False), max_tokens
    )
    if prompt["type"] != "token":
        raise ValueError(f"{request.place}: this command takes no images or audio.")
    return list(prompt["prompt_token_ids"])
