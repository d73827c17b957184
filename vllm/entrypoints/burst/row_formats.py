"""Finds the request in a row of an OpenAI log, a batch file or a public data set."""

import json
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field
from pydantic.alias_generators import to_snake

from vllm.entrypoints.burst.chat_request import NO_CATEGORY, ChatRequest, Json

# A log or a batch file keeps the request under one of these keys.
ENVELOPES = ("request", "request_body", "body", "responses_create_params")
# The first of these that a row has holds its conversation.
TEXT_KEYS = (
    *("messages", "conversations", "conversation", "turns"),
    *("prompt", "question", "instruction", "input"),
)
ENDPOINTS = ("/completions", "/responses")
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
MAX_TOKENS_KEYS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def _decoded(value: Any) -> Any:
    """A table keeps a list or an object in a cell as JSON text."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{value[:40]!r} is not JSON ({error.msg})") from error


InCell = BeforeValidator(_decoded)


class Sampling(BaseModel, allow_inf_nan=False):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: Annotated[int, Field(gt=0)] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int] | None, InCell] = None
    bad_words: Annotated[list[str] | None, InCell] = None
    logit_bias: Annotated[dict[str, float] | None, InCell] = None
    structured_outputs: Annotated[Json | None, InCell] = None


class Options(BaseModel):
    tools: Annotated[list[Json] | None, InCell] = None
    response_format: Annotated[Json | None, InCell] = None
    tool_choice: Annotated[str | Json | None, InCell] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Annotated[Json | None, InCell] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


def parse_row(place: str, row: Any) -> ChatRequest:
    fields = _unwrapped(_fields(row))
    url = str(fields.get("url", ""))
    if "custom_id" in fields and url and not url.endswith(ENDPOINTS):
        raise ValueError(f"a request to {url} generates no text")
    key = next((key for key in TEXT_KEYS if key in fields), None)
    if key is None:
        raise ValueError(
            f"it has none of the keys {', '.join(TEXT_KEYS)}, only "
            f"{', '.join(map(repr, fields)):.200}"
        )
    limits = (fields[name] for name in MAX_TOKENS_KEYS if name in fields)
    fields["max_tokens"] = next(limits, None)
    if str(fields.get("stop")).startswith('["'):
        fields["stop"] = _decoded(fields["stop"])
    fields.setdefault("tools", fields.get("functions"))  # The API's older name.
    options = Options.model_validate(fields).model_dump(exclude_none=True)
    tools = [*map(_tool, options.pop("tools", []))]

    messages = _conversation(key, fields)
    num_unsent_turns = 0
    if key == "turns" and all(message["role"] == "user" for message in messages):
        messages, num_unsent_turns = messages[:1], len(messages[1:])
    if not options.get("continue_final_message"):
        while messages and messages[-1]["role"] not in ("user", "tool"):
            messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise ValueError(f"{key!r} has no message from the user")
    last = messages[-1]
    if last["role"] == "user" and not (
        last["content"] and f"{last['content']}".strip()
    ):
        raise ValueError(f"{key!r} must hold text")
    system = fields.get("system") or fields.get("instructions")
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message("system", {"role": "system", "content": system}))
    return ChatRequest(
        place,
        messages,
        tools or None,
        options.pop("response_format", None),
        Sampling.model_validate(fields).model_dump(exclude_none=True),
        options,
        chat=not (key == "prompt" and url.endswith("/v1/completions")),
        category=str(fields.get("category", NO_CATEGORY)).strip(),
        answer=str(fields["answer"]) if "answer" in fields else None,
        num_unsent_turns=num_unsent_turns,
    )


def _fields(row: Any) -> Json:
    if not isinstance(row, dict):
        raise ValueError(f"expected a JSON object, not {row!r:.40}")
    given = {key: value for key, value in row.items() if value not in (None, "")}
    fields = {_snake_case(key): value for key, value in given.items()}
    if len(fields) < len(given):
        raise ValueError("two of its keys differ only in case or spaces")
    return fields


@lru_cache(maxsize=256)
def _snake_case(key: str) -> str:
    return "_".join(to_snake(key).split())


def _unwrapped(fields: Json) -> Json:
    """Lift the request out of its envelope, keeping the row's category and answer."""
    envelopes = () if any(key in fields for key in TEXT_KEYS) else ENVELOPES
    for key in (*envelopes, "extra_body"):
        if isinstance(inner := _decoded(fields.pop(key, None)), dict):
            return _unwrapped(fields | _fields(inner))
    return fields


def _conversation(key: str, fields: Json) -> list[Json]:
    value = fields[key]
    if key in ("messages", "conversations", "conversation", "turns"):
        value = _decoded(value)
    elif key == "instruction":
        # Alpaca calls the instruction's material `input`, and Dolly `context`.
        parts = value, fields.get("input") or fields.get("context")
        value = "\n\n".join(str(part) for part in parts if part)
    items = value if isinstance(value, list) else [value]
    if key == "prompt" and sum(isinstance(item, str) for item in items) > 1:
        raise ValueError("'prompt' holds several prompts. Give each its own row")
    history = _decoded(fields.get("history", [])) if key == "instruction" else []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise ValueError("'history' must hold pairs of a question and its reply")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [_message(key, item) for item in (*earlier, *items)]


def _message(key: str, item: Any) -> Json:
    fields = _fields(item) if isinstance(item, dict) else {"content": item}
    speaker = str(fields.get("role", fields.get("from", fields.get("type", "user"))))
    role = (ROLES | SHAREGPT_ROLES).get(speaker.strip().lower())
    if role is None:
        raise ValueError(f"{key!r} has a message from {speaker!r}, which is no role")
    content = fields.get("content", fields.get("value", ""))
    if isinstance(content, list) and all(isinstance(p, str | dict) for p in content):
        content = [*map(_content_part, content)]
    elif not isinstance(content, str):
        raise ValueError(f"{key!r} must hold text")
    extras = {name: fields[name] for name in MESSAGE_KEYS if fields.get(name)}
    if call := fields.get("function_call"):  # The API's older form of a tool call.
        extras["tool_calls"] = [{"id": "", "type": "function", "function": call}]
    if role == "tool":  # The API asks for an id, and data sets have none.
        extras.setdefault("tool_call_id", "")
    message = {"role": role, "content": content, **extras}
    # This refuses half a character, as a log holds that was cut inside an emoji.
    json.dumps(message, ensure_ascii=False, default=str).encode()
    return message


def _content_part(part: str | Json) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part.get("text", ""), str):
        raise ValueError("a content part's 'text' must hold text")
    if part.get("type") in ("input_text", "output_text"):  # The Responses API's names.
        return {"type": "text", "text": part.get("text", "")}
    return part


def _tool(tool: Json) -> Json:
    """Data sets and the Responses API give a function without OpenAI's wrapper."""
    if "function" in tool or "name" not in tool:
        return tool
    function = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
