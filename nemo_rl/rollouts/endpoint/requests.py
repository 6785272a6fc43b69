"""This module reads the body of a chat completion request.

A parameter is honored, or overridden and counted, or refused by name. The only ones that are passed
over are those of `_BOOKKEEPING`, which do not affect a reply.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from nemo_rl.data.chat.messages import (
    Message,
    Messages,
    read_messages,
    standardized,
)
from nemo_rl.data.chat.template import read_variables
from nemo_rl.rollouts.endpoint import MODEL
from nemo_rl.rollouts.endpoint.errors import ApiError
from nemo_rl.sampling import Sampling

_BOOKKEEPING = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_salt"),
}
_DEFAULTS: dict[str, Any] = {
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
"""These are supported only at the value that asks for nothing."""
_WAYS_OUT = {
    "response_format": "ask for the format in a message, and parse the reply",
    "reasoning_effort": "if the chat template reads it, pass it in chat_template_kwargs",
    "functions": "use tools",
    "function_call": "use tool_choice",
}
_WHERE = "the request"

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Call(BaseModel):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        """Parse them as strictly as the body, which rules out deep nesting and half a character."""
        return from_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Call


class _Message(BaseModel):
    """Clients send a reply back with fields of their own, so unknown fields are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    audio: None = None
    function_call: None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """This is a request whose parameters have the right types. A null counts as left out."""

    model_config = ConfigDict(extra="forbid")

    model: str = MODEL
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    stop: Annotated[list[_Stop], Field(max_length=64)] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[_Count, Field(le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    min_p: float = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[str, float] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        asked = {
            name: value
            for name, value in raw.items()
            if value not in (None, _DEFAULTS.get(name)) and name not in _BOOKKEEPING
        }
        if isinstance(asked.get("stop"), str):
            asked["stop"] = [asked["stop"]]
        return asked

    @model_validator(mode="after")
    def _has_the_tools_that_it_chooses(self) -> "ChatRequest":
        names = []
        for index, tool in enumerate(self.tools):
            try:
                names.append(_Tool.model_validate(tool).function.name)
            except ValidationError as error:
                raise _refusal(error, "tools", index) from None
        if self.tool_choice not in ("auto", "none") and not self.is_met_by(names):
            raise ApiError("tool_choice asks for a tool that is not in tools", param="tool_choice")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def is_met_by(self, called: list[str]) -> bool:
        """Say whether a reply that calls the tools with these names does as `tool_choice` asks."""
        if isinstance(self.tool_choice, _Tool):
            return self.tool_choice.function.name in called
        return bool(called) or self.tool_choice != "required"

    def overridden_by(self, sampling: Sampling) -> list[str]:
        """Return the sampling parameters that ask for something other than `sampling`."""
        in_use: dict[str, list[Any]] = {
            "temperature": [None, sampling.temperature],
            "top_p": [None, sampling.top_p],
            "top_k": [None, sampling.top_k] if sampling.top_k else [None, 0, -1],
            "seed": [None],
            "min_p": [0],
            "frequency_penalty": [0],
            "presence_penalty": [0],
            "repetition_penalty": [1],
            "logit_bias": [{}],
        }
        return [name for name, values in in_use.items() if getattr(self, name) not in values]

    def chat(self) -> tuple[Messages, dict[str, Any]]:
        """Return the messages and the template's variables, as `Episode.reply` takes them.

        This raises ApiError or UserError if they cannot be given to a chat template.
        """
        plain = [_with_text(message, index) for index, message in enumerate(self.messages)]
        messages = standardized(read_messages(plain, _WHERE), _WHERE)
        variables = read_variables({"chat_template_kwargs": self.chat_template_kwargs}, _WHERE)
        if self.tools and self.tool_choice != "none":
            return messages, variables | {"tools": self.tools}
        return messages, variables


def read_request(body: bytes) -> ChatRequest:
    """Parse the JSON of a request, or raise ApiError for its first fault."""
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError, *within: str | int) -> ApiError:
    fault = error.errors(include_url=False, include_input=False)[0]
    # Pydantic ends a location with the member of a union that it tried, such as `literal[...]`.
    path = [str(part) for part in (*within, *fault["loc"])]
    param = ".".join(part for part in path if part != "str" and "[" not in part)[:200]
    if fault["type"] in ("extra_forbidden", "none_required"):
        way_out = _WAYS_OUT.get(path[-1], "leave it out")
        return ApiError(f"{param} is not supported; {way_out}", "unsupported_parameter", param)
    return ApiError(f"{param or 'the body'}: {fault['msg']}", "invalid_value", param or None)


def _with_text(message: _Message, index: int) -> Message:
    """Return a message whose content is one string. Like vLLM, this puts each part on a line."""
    fields = message.model_dump(exclude_none=True)
    if not isinstance(message.content, list):
        return fields | {"content": message.content or ""}
    for number, part in enumerate(message.content):
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            param = f"messages.{index}.content.{number}"
            raise ApiError(
                f"{param} has the type {part.get('type')!r:.40}, and an agent can send only parts "
                'like {"type": "text", "text": "..."}',
                "unsupported_value",
                param,
            )
    return fields | {"content": "\n".join(part["text"] for part in message.content)}
