"""Finds the request in a row of an OpenAI log, a batch file or a public data set."""

import json
import re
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
SYSTEM_KEYS = ("system", "system_prompt", "instructions")
URL_KEYS = ("url", "path", "endpoint")
ENDPOINTS = ("/completions", "/responses")
# A server's log has these too, and their bodies look like requests for text.
OTHER_ENDPOINTS = ("/v1/embeddings", "/v1/moderations", "/tokenize")
# Text that is a list of messages, in JSON or as Python prints one.
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']:.*\]\s*""", re.S)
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
        raise ValueError(
            f"{value[:40]!r} is not JSON ({error.msg}). Write cells with json.dumps"
        ) from error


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
    url = str(_first(fields, URL_KEYS) or "").partition("?")[0]
    is_batch = "custom_id" in fields and "url" in fields
    if url.endswith(OTHER_ENDPOINTS) or (is_batch and not url.endswith(ENDPOINTS)):
        raise ValueError(f"a request to {url} generates no text")
    is_completion = url.endswith("/completions") and "/chat/" not in url
    if (key := _text_key(fields)) is None:
        raise ValueError(
            f"it has none of the keys {', '.join(TEXT_KEYS)}, only "
            f"{', '.join(map(repr, fields)):.200}"
        )
    fields["max_tokens"] = _first(fields, MAX_TOKENS_KEYS)
    if str(fields.get("stop")).startswith(('["', "['", "[]")):
        fields["stop"] = _decoded(fields["stop"])
    fields = _under_other_names(fields) | fields
    options = Options.model_validate(fields).model_dump(exclude_none=True)
    tools = [*map(_tool, options.pop("tools", []))]
    if isinstance(choice := options.get("tool_choice"), dict):
        options["tool_choice"] = _tool(choice)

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
    system = _first(fields, SYSTEM_KEYS)
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message("system", {"role": "system", "content": system}))
    return ChatRequest(
        place,
        messages,
        tools or None,
        options.pop("response_format", None),
        Sampling.model_validate(fields).model_dump(exclude_none=True),
        options,
        chat=not (key == "prompt" and is_completion),
        category=str(fields.get("category", NO_CATEGORY)).strip(),
        answer=str(fields["answer"]) if "answer" in fields else None,
        num_unsent_turns=num_unsent_turns,
    )


def _first(fields: Json, keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _text_key(fields: Json) -> str | None:
    return next((key for key in TEXT_KEYS if key in fields), None)


def _under_other_names(fields: Json) -> Json:
    """The options that the older chat API and the Responses API name differently."""
    found = {
        "tools": fields.get("functions"),
        "tool_choice": fields.get("function_call"),
    }
    match fields.get("reasoning"):
        case {"effort": effort}:
            found["reasoning_effort"] = effort
    match fields.get("text"):
        case {"format": {"type": "json_schema" as kind, **schema}}:
            found["response_format"] = {"type": kind, kind: schema}
        case {"format": form}:
            found["response_format"] = form
    return found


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
    for key in (*ENVELOPES, "extra_body"):
        value = fields.pop(key, None)
        if isinstance(value, dict) or str(value).lstrip().startswith("{"):
            inner = _unwrapped(_fields(_decoded(value)))
            if _text_key(inner):  # A log may note the prompt's start beside it.
                fields = {k: v for k, v in fields.items() if k not in TEXT_KEYS}
            fields |= inner
    return fields


def _conversation(key: str, fields: Json) -> list[Json]:
    value = fields[key]
    is_list = key in ("messages", "conversations", "conversation", "turns")
    if is_list or (isinstance(value, str) and MESSAGES_AS_TEXT.fullmatch(value)):
        value = _decoded(value)
    elif key in ("instruction", "question") and isinstance(value, str):
        # Alpaca calls the material `input`, and Dolly and SQuAD `context`.
        parts = value, fields.get("input") or fields.get("context")
        value = "\n\n".join(str(part) for part in parts if part)
    items = value if isinstance(value, list) else [value]
    if key != "turns" and sum(isinstance(item, str) for item in items) > 1:
        raise ValueError(
            f"{key!r} holds several texts with no roles. Give each prompt its own "
            "row, or each message a role"
        )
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
        extras["tool_calls"] = [{"function": call}]
    if calls := _decoded(extras.pop("tool_calls", None)):
        extras["tool_calls"] = (
            [*map(_tool_call, calls)] if isinstance(calls, list) else calls
        )
    if role == "tool":  # The API asks for an id, and data sets have none.
        extras.setdefault("tool_call_id", "")
    message = {"role": role, "content": content, **extras}
    # This refuses half a character, as a log holds that was cut inside an emoji.
    json.dumps(message, ensure_ascii=False, default=str).encode()
    return message


def _tool_call(call: Any) -> Any:
    """In the form that transformers takes, a call has no id, and parsed arguments."""
    if not isinstance(call, dict) or not isinstance(call.get("function"), dict):
        return call
    function = {"arguments": {}} | call["function"]
    if not isinstance(arguments := function["arguments"], str):
        function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    return {"id": "", "type": "function"} | call | {"function": function}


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
