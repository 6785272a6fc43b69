"""This module turns a reply in harmony, gpt-oss's format, into the text that other models write.

Such a reply is several messages. Each is `<|start|>HEADER<|message|>BODY<|end|>`, and the prompt
has the start of the first. A header names a channel, and in a tool call also a recipient. The
`final` channel has the answer, and all else but a call is reasoning.
"""

import re

START, MESSAGE, END, CALL = "<|start|>", "<|message|>", "<|end|>", "<|call|>"
_CHANNEL = "<|channel|>"
TAGS = frozenset((START, MESSAGE, END, CALL, _CHANNEL, "<|constrain|>"))
CALL_OPENING = f"{START}assistant to="
_ANY_TAG = re.compile("|".join(map(re.escape, sorted(TAGS))))
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_REASONS = re.compile(rf"{re.escape(_CHANNEL)}\s*(?:analysis|commentary)")


def plain_reply(context: str, reply: str) -> str:
    """Return `reply` with its reasoning in `<think>` tags, and with no headers but a call's.

    Both texts must have their `TAGS`. A reply that makes a call has no answer, since the template
    cannot write both. So any other text in it counts as reasoning.
    """
    _, has_header, pending = context.rpartition(START)
    first_header = "".join(pending.partition(MESSAGE)[:2]) if has_header else ""
    if MESSAGE not in first_header + reply:
        return _ANY_TAG.sub("", reply)
    messages = [part.partition(MESSAGE) for part in (first_header + reply).split(START)]
    has_call = any(_RECIPIENT.search(header) for header, found, _ in messages if found)
    parts = []
    for header, found, body in messages:
        text = _ANY_TAG.sub("", body)
        if not found:  # The reply was cut off in a header.
            continue
        if recipient := _RECIPIENT.search(header):
            parts.append(
                f"{CALL_OPENING}{recipient[1]}{MESSAGE}{text}{CALL if CALL in body else ''}"
            )
        elif has_call or _REASONS.search(header):
            parts.append(f"<think>{text}{'</think>' if END in body else ''}")
        else:
            parts.append(text)
    return "".join(parts)


def written_reasoning(reasoning: str) -> str:
    """Return the text that the chat template writes for a `<think>` block of `plain_reply`."""
    return reasoning.replace("<think>", f"{_CHANNEL}analysis{MESSAGE}").replace("</think>", END)
