"""This module defines the errors that an agent is sent, in the shape of OpenAI's."""

from typing import Any


class ApiError(Exception):
    """The agent's call is refused. `param` names the parameter at fault."""

    def __init__(
        self, message: str, code: str | None = None, param: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def unknown_key() -> ApiError:
    message = "Incorrect API key provided. Each episode has its own, which ends with the episode."
    return ApiError(message, "invalid_api_key", status=401)


def context_length_exceeded(tokens: int, limit: int) -> ApiError:
    """Return the error for a full context. Frameworks recognize it by OpenAI's first sentence."""
    return ApiError(
        f"This model's maximum context length is {limit} tokens. However, your messages resulted "
        f"in {tokens} tokens, which leaves no room for a reply. Please reduce the length of the "
        "messages, or raise policy.max_total_sequence_length.",
        "context_length_exceeded",
        "messages",
    )
