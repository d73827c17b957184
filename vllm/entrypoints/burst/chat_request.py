"""One request of a user's traffic, and what vLLM's server would make of it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from jinja2 import TemplateError
from pydantic import ValidationError

from vllm.exceptions import VLLMClientError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

Json = dict[str, Any]

NO_CATEGORY = "other"


def cause_of(error: Exception) -> str:
    """The error's message, without what pydantic wraps around it."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    names = [part for part in first["loc"] if isinstance(part, str)]
    if not names and (raised := first.get("ctx", {}).get("error")):
        return cause_of(raised)
    # An item of a list is checked alone, and its path ends with the field at fault.
    name = names and names[0 if names[0] == first["loc"][0] else -1]
    subject = f"{name!r} is invalid: " if name else ""
    return f"{subject}{first['msg']} (found {first['input']!r:.60})."


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn whatever refuses a request into one line that says where the request is."""
    try:
        yield
    except (ValueError, VLLMClientError, TemplateError) as error:
        raise ValueError(f"{place}: {cause_of(error).rstrip('.')}.") from error


@dataclass(frozen=True)
class ChatRequest:
    """The fields have the names and forms of OpenAI's chat completions API."""

    place: str  # The file and the line or row, for messages.
    messages: list[Json]
    tools: list[Json] | None = None
    response_format: Json | None = None
    # Only what the row itself sets, such as `temperature`, `max_tokens` and `stop`.
    sampling: Json = field(default_factory=dict)
    # What else shapes the prompt, such as `tool_choice` and `chat_template_kwargs`.
    options: Json = field(default_factory=dict)
    # False for a completions request, whose text gets no chat template.
    chat: bool = True
    category: str = NO_CATEGORY
    answer: str | None = None
    # A benchmark's follow-up questions are left out, having no replies between them.
    num_unsent_turns: int = 0

    @classmethod
    def from_text(cls, place: str, text: str) -> Self:
        return cls(place, [{"role": "user", "content": text}])

    @property
    def text(self) -> str:
        """The messages' text, joined for a model that has no chat template."""
        contents = (message.get("content") or [] for message in self.messages)
        return "\n\n".join(
            each if isinstance(each, str) else "".join(p.get("text", "") for p in each)
            for each in contents
        )

    @property
    def body(self) -> Json:
        """The fields to send to a server, beside the messages or the text."""
        given = {"tools": self.tools, "response_format": self.response_format}
        return {k: v for k, v in given.items() if v} | self.options | self.sampling

    def to_openai(self, **overrides: Any) -> "ChatCompletionRequest":
        """The request as vLLM's server parses it, with the server's checks."""
        # This takes seconds to import, which --help should not wait for.
        from vllm.entrypoints.openai.chat_completion import protocol

        fields = copy.deepcopy({"messages": self.messages} | self.body | overrides)
        with naming(self.place):
            return protocol.ChatCompletionRequest.model_validate(fields)

    def sampling_params(
        self, defaults: Mapping[str, Any], **overrides: Any
    ) -> "SamplingParams":
        """Lay the row's sampling over `defaults`, and `overrides` over both.

        A model's defaults are `llm.model_config.get_diff_sampling_param()`. Where
        nothing gives `max_tokens`, the reply may fill the context. `response_format`
        and a `tool_choice` that forces a call become structured outputs.
        """
        from vllm.sampling_params import StructuredOutputsParams
        from vllm.tool_parsers.utils import get_json_schema_from_tools

        request = self.to_openai(**overrides)
        limit: Any = ({**defaults} | self.sampling | overrides).get("max_tokens")
        with naming(self.place):
            if call := get_json_schema_from_tools(
                request.tool_choice or "none",
                list(request.tools or ()),
                request.parallel_tool_calls,
            ):
                request.structured_outputs = StructuredOutputsParams(json=call)
                request.response_format = None
            return request.to_sampling_params(limit, {**defaults})
