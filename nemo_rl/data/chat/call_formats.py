"""This module reads tool calls from text, in each of the formats in which models write them.

The reading is done by transformers' response parser, from a description of the format. That parser
closes a call that was cut off and skips what it does not recognize, so a call's shape is checked
here. transformers 5.27 has descriptions of its own only in its command line, and they strip the
indentation from a text argument.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from nemo_rl.data.chat import harmony
from nemo_rl.data.chat.tools import function_of, with_function

Call = dict[str, Any]
"""A call has the `name` of a tool and a map of `arguments`."""
Schemas = list[dict[str, Any]]

_MAX_DEPTH = 32
_XML_SHAPE = re.compile(
    r"<function=[^<>\n]++>"
    r"(?:\s*+<parameter=[^<>\n]++>(?:(?!<parameter=|</parameter>).)*+</parameter>)*+"
    r"\s*+</function>",
    re.DOTALL,
)
_JSON_FIELD = {"content": "json"}
_XML_FIELD = {
    "open_pattern": r"\A<function=(?P<name>[^>]+)>",
    "content": "xml-inline",
    # The template puts one line break on each side of a value. Any other white space is its own.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
_GLM_SHAPE = re.compile(
    r"[^<>\s]++"
    r"(?:\s*+<arg_key>[^<>\n]++</arg_key>"
    r"\s*+<arg_value>(?:(?!<arg_key>|</arg_value>).)*+</arg_value>)*+",
    re.DOTALL,
)
_GLM_FIELD = _XML_FIELD | {
    "open_pattern": r"\A(?P<name>[^<>\s]+)\s*<arguments>",
    "content_args": {
        "tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    },
}
_MISTRAL_TAGS = ("[CALL_ID]", "[ARGS]")
_GEMMA_QUOTE = '<|"|>'
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_DEEPSEEK_TAGS = tuple(map(_DEEPSEEK.format, ("call\u2581begin", "call\u2581end", "sep")))
_DEEPSEEK_LIST = tuple(map(_DEEPSEEK.format, ("calls\u2581begin", "calls\u2581end")))
_DEEPSEEK_SHAPE = re.compile(
    rf"(?P<fenced>function{_DEEPSEEK_TAGS[2]}(?!\s*\{{))?(?P<name>[^<>\s]+)"
    rf"(?(fenced)\s*```json|{_DEEPSEEK_TAGS[2]})(?P<json>.*)(?(fenced)```)",
    re.DOTALL,
)
_MINIMAX_CALL = re.compile(
    r'\s*+<invoke name="[^"<>\n]++">'
    r'(?:\s*+<parameter name="[^"<>\n]++">(?:(?!<parameter name=|</parameter>).)*+</parameter>)*+'
    r"\s*+</invoke>",
    re.DOTALL,
)
_MINIMAX_FIELD = _XML_FIELD | {
    "open_pattern": r'\A<invoke name="(?P<name>[^"]+)">',
    "content_args": {"tag_pattern": r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>'},
}


class MalformedCall(Exception):
    """The text holds a call that cannot be read. The message says why, in words for the model."""


@dataclass(frozen=True)
class CallFormat:
    """This is one way of writing calls. Without `tags`, a call is the whole reply.

    With only an opening tag, the calls are the rest of the reply.
    """

    tags: tuple[str, ...] | None
    read_block: Callable[[str, Schemas], list[Call]]
    example: str
    inner_tags: tuple[str, ...] = ()
    """These tags lie within a call, and may be special tokens."""

    def read(self, text: str, tools: Schemas) -> tuple[str, list[Call]]:
        """Return the text outside the calls, and the calls, or raise MalformedCall."""
        content, blocks = _between(text, *self.tags) if self.tags else _whole_reply(text, tools)
        return content, [call for block in blocks for call in self.read_block(block.strip(), tools)]


def _between(text: str, opening: str, closing: str | None = None) -> tuple[str, list[str]]:
    """Return the text outside the pairs of tags, and the text inside each pair."""
    content, *rest = text.split(opening)
    if closing is None:
        return content, rest
    pieces = [piece.split(closing) for piece in rest]
    if closing in content or any(len(piece) != 2 for piece in pieces):
        raise MalformedCall(f"each {opening} needs one {closing}")
    return content + "".join(after for _, after in pieces), [inside for inside, _ in pieces]


def _whole_reply(text: str, tools: Schemas) -> tuple[str, list[str]]:
    """Take the reply for a call if it looks like one, since it may also be an answer in JSON."""
    start = re.match(r'\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)"', text)
    names = [function_of(tool).get("name") for tool in tools]
    if start and (start[1] in names or '"parameters"' in text):
        return "", [text]
    return text, []


def _read_json(block: str, tools: Schemas) -> list[Call]:
    return [_checked(_parsed(block, _JSON_FIELD), "arguments")]


def _read_json_list(block: str, tools: Schemas) -> list[Call]:
    calls = _parsed(block, _JSON_FIELD)
    if not isinstance(calls, list):
        raise MalformedCall("it is not a list of calls")
    return [_checked(call, "arguments") for call in calls]


def _read_llama_json(block: str, tools: Schemas) -> list[Call]:
    return [_checked(_parsed(block, _JSON_FIELD), "parameters")]


def _read_xml(block: str, tools: Schemas) -> list[Call]:
    """Read a call whose arguments are all text, and give them the types that the schema names."""
    if not _XML_SHAPE.fullmatch(block):
        raise MalformedCall("its function and parameter tags do not match")
    call = _parsed(block, _XML_FIELD, list(map(_with_references_resolved, tools)))
    return [_checked(call["function"], "arguments")]


def _read_glm(block: str, tools: Schemas) -> list[Call]:
    """Read a call that is a name, and then keys and values. They are typed as in `_read_xml`."""
    if not _GLM_SHAPE.fullmatch(block):
        raise MalformedCall("it is not a name with pairs of arg_key and arg_value tags")
    # The parser needs a mark for the end of the name, where a call with no arguments has none.
    marked = re.sub(r"<|\Z", r"<arguments>\g<0>", block, count=1)
    call = _parsed(marked, _GLM_FIELD, list(map(_with_references_resolved, tools)))
    return [_checked(call["function"], "arguments")]


def _read_harmony(block: str, tools: Schemas) -> list[Call]:
    recipient, _, arguments = block.partition(harmony.MESSAGE)
    return [_named(recipient.removeprefix("functions."), arguments)]


def _read_deepseek(block: str, tools: Schemas) -> list[Call]:
    outside, written = _between(block, *_DEEPSEEK_TAGS[:2])
    found = [_DEEPSEEK_SHAPE.fullmatch(call.strip()) for call in written]
    if outside.strip() or not found or not all(found):
        raise MalformedCall("it is not a list of calls that each have a name and arguments")
    return [_named(it["name"], it["json"]) for it in found if it]


def _read_gemma(block: str, tools: Schemas) -> list[Call]:
    """Read a call whose arguments are like JSON, but with bare keys and a token for a quote."""
    if not (found := re.fullmatch(r"call:([^{}\s]+)(\{.*\})", block, re.DOTALL)):
        raise MalformedCall("it is not call:, a name, and arguments in braces")
    pieces = found[2].split(_GEMMA_QUOTE)
    if len(pieces) % 2 == 0:
        raise MalformedCall(f"a text lacks its closing {_GEMMA_QUOTE}")
    pieces[1::2] = map(json.dumps, pieces[1::2])
    for number in range(0, len(pieces), 2):
        quoted = re.sub(r'(?<=[{,])\s*+([^{}\[\],:"]++):', r'"\1":', pieces[number])
        pieces[number] = re.sub(r"(?<=[:,\[])None\b", "null", quoted)  # The template writes this.
    return [_named(found[1], "".join(pieces))]


def _read_mistral(block: str, tools: Schemas) -> list[Call]:
    """Read a call that is a name and its arguments. Some releases put an id between them."""
    header, separator, arguments = block.partition(_MISTRAL_TAGS[1])
    if not separator:
        raise MalformedCall(f"it has no {_MISTRAL_TAGS[1]}")
    return [_named(header.partition(_MISTRAL_TAGS[0])[0].strip(), arguments)]


def _named(name: str, written: str) -> Call:
    """Return the call of `name` with the `written` arguments."""
    values = _parsed(f"[{written}]", _JSON_FIELD) or []  # The parser would drop an empty map.
    arguments = values[0] if len(values) == 1 else None
    return _checked({"name": name, "arguments": arguments}, "arguments")


def _read_minimax(block: str, tools: Schemas) -> list[Call]:
    """Read calls that are each an `invoke` tag. Their arguments are typed as in `_read_xml`."""
    if not re.fullmatch(f"(?:{_MINIMAX_CALL.pattern})++", block, re.DOTALL):
        raise MalformedCall("its invoke and parameter tags do not match")
    schemas = list(map(_with_references_resolved, tools))
    calls = (_parsed(it.strip(), _MINIMAX_FIELD, schemas) for it in _MINIMAX_CALL.findall(block))
    return [_checked(call["function"], "arguments") for call in calls]


def _with_references_resolved(tool: dict[str, Any]) -> dict[str, Any]:
    """Give each parameter the schema that its `$ref` names, which the parser does not look up."""
    try:
        parameters = function_of(tool)["parameters"]
        named = {f"#/$defs/{name}": schema for name, schema in parameters["$defs"].items()}
        properties = {}
        for name, schema in parameters["properties"].items():
            choices = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
            properties[name] = {"anyOf": [named.get(each.get("$ref"), each) for each in choices]}
    except (KeyError, TypeError, AttributeError):  # It has no `$defs`, or is not a valid schema.
        return tool
    return with_function(tool, parameters={"properties": properties})


def _parsed(block: str, field: dict[str, Any], tools: Schemas | None = None) -> Any:
    description = {"start_anchor": "unused", "fields": {"call": field}}
    try:
        return parse_response(block, description, prefix="", tools=tools).get("call")
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        detail = f" ({error.__cause__})" if error.__cause__ else ""
        raise MalformedCall(f"it is not valid JSON{detail}") from error


def _checked(call: Any, key: str) -> Call:
    """Return a call if it has its two parts, and can be written into a later prompt."""
    fields = call if isinstance(call, dict) else {}
    name, arguments = fields.get("name"), fields.get(key)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedCall(f'it needs a "name" and an object of "{key}"')
    if _is_deeper_than(arguments, _MAX_DEPTH):
        raise MalformedCall(f"its arguments are nested more than {_MAX_DEPTH} deep")
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise MalformedCall("it holds NaN, infinity or half a surrogate pair") from error
    return {"name": name, "arguments": arguments}


def _is_deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(child, depth - 1) for child in children)


FORMATS = {
    # Qwen2.5, Qwen3, Qwen3-Next
    "Hermes JSON": CallFormat(
        ("<tool_call>", "</tool_call>"),
        _read_json,
        '<tool_call>\n{"name": "TOOL", "arguments": {"NAME": VALUE}}\n</tool_call>',
    ),
    # Qwen3.5, Nemotron 3
    "Qwen XML": CallFormat(
        ("<tool_call>", "</tool_call>"),
        _read_xml,
        "<tool_call>\n<function=TOOL>\n<parameter=NAME>\nVALUE\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    # GLM-4.5 and 4.6. GLM-4.7 leaves out the line breaks.
    "GLM XML": CallFormat(
        ("<tool_call>", "</tool_call>"),
        _read_glm,
        "<tool_call>TOOL\n<arg_key>NAME</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
    ),
    # Llama 3's template refuses a message with more than one call.
    "Llama 3 JSON": CallFormat(
        None,
        _read_llama_json,
        '{"name": "TOOL", "parameters": {"NAME": VALUE}}\nwith nothing else in the reply',
    ),
    # MiniMax-M2
    "MiniMax XML": CallFormat(
        ("<minimax:tool_call>", "</minimax:tool_call>"),
        _read_minimax,
        '<minimax:tool_call>\n<invoke name="TOOL">\n<parameter name="NAME">VALUE</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
    ),
    # Mistral 7B v0.3, Mixtral 8x22B
    "Mistral JSON": CallFormat(
        ("[TOOL_CALLS]",),
        _read_json_list,
        '[TOOL_CALLS] [{"name": "TOOL", "arguments": {"NAME": VALUE}}]',
    ),
    # Magistral, Devstral
    "Mistral ARGS": CallFormat(
        ("[TOOL_CALLS]",), _read_mistral, '[TOOL_CALLS]TOOL[ARGS]{"NAME": VALUE}', _MISTRAL_TAGS
    ),
    # gpt-oss. These tags are those of a decoded reply.
    "Harmony": CallFormat(
        (harmony.CALL_OPENING, harmony.CALL),
        _read_harmony,
        'a message to=functions.TOOL in the commentary channel, with only {"NAME": VALUE} in it',
    ),
    # DeepSeek-V3.1. V3 and R1 write "function", the separator, the name, and JSON in a code fence.
    "DeepSeek JSON": CallFormat(
        _DEEPSEEK_LIST,
        _read_deepseek,
        '{0}{2}TOOL{4}{{"NAME": VALUE}}{3}{1}'.format(*_DEEPSEEK_LIST, *_DEEPSEEK_TAGS),
        _DEEPSEEK_TAGS,
    ),
    "Gemma 4": CallFormat(
        ("<|tool_call>", "<tool_call|>"),
        _read_gemma,
        f"<|tool_call>call:TOOL{{NAME:{_GEMMA_QUOTE}TEXT{_GEMMA_QUOTE},NAME:1}}<tool_call|>",
        (_GEMMA_QUOTE,),
    ),
    # Nemotron Nano 2
    "Nemotron JSON": CallFormat(
        ("<TOOLCALL>", "</TOOLCALL>"),
        _read_json_list,
        '<TOOLCALL>[{"name": "TOOL", "arguments": {"NAME": VALUE}}]</TOOLCALL>',
    ),
}
