"""This module writes replies as a chat completion, whole or as the events of a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_rl.data.chat.messages import Message
from nemo_rl.rollouts.endpoint import MODEL
from nemo_rl.rollouts.episode import Completion


def chat_completion(completions: Sequence[Completion]) -> dict[str, Any]:
    """Return the answer to a request, with a choice for each of the replies to its messages."""
    prompt_tokens = completions[0].prompt_tokens
    completion_tokens = sum(len(completion.response.tokens) for completion in completions)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [
            {
                "index": index,
                "message": _message(completion.message),
                "logprobs": None,
                "finish_reason": completion.finish_reason,
            }
            for index, completion in enumerate(completions)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def event_stream(answer: dict[str, Any], include_usage: bool) -> str:
    """Return what `chat_completion` gave as server-sent events."""
    header = {key: answer[key] for key in ("id", "created", "model")}
    header |= {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})
    chunks = []
    for choice in answer["choices"]:
        place = {"index": choice["index"], "logprobs": None}
        parts = [{"delta": delta, "finish_reason": None} for delta in _deltas(choice["message"])]
        parts.append({"delta": {}, "finish_reason": choice["finish_reason"]})
        chunks += [header | {"choices": [place | part]} for part in parts]
    if include_usage:
        chunks.append(header | {"choices": [], "usage": answer["usage"]})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def _message(reply: Message) -> Message:
    message = {"role": "assistant", "content": reply["content"], "refusal": None}
    if reasoning := reply.get("reasoning_content"):
        # Clients know the field by one name or the other.
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := reply.get("tool_calls"):
        message |= {"content": reply["content"] or None, "tool_calls": [*map(_tool_call, calls)]}
    return message


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _deltas(message: Message) -> Iterator[Message]:
    yield {"role": "assistant"}
    if "reasoning" in message:
        yield {key: message[key] for key in ("reasoning_content", "reasoning")}
    if message["content"] is not None:
        yield {"content": message["content"]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index} | call]}
