"""The tests of reading tool calls share this tool, a call of it, and their parsers."""

import functools
import tempfile
from pathlib import Path

import transformers

from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.data.chat.reply_parser import ReplyParser
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from tests.rendering import save_tokenizer

ARGUMENTS = {
    "code": "    return 'é'\n",
    "digits": "007",
    "empty": "",
    "count": 3,
    "ratio": 0.5,
    "flag": False,
    "items": [1, {"a": None}],
    "point": {"x": 1},
    "nothing": None,
}
TYPES = dict(
    zip(ARGUMENTS, ["string"] * 3 + ["integer", "number", "boolean", "array"], strict=False)
)
PARAMETERS = {
    "$defs": {"Point": {"type": "object"}},
    "properties": {name: {"type": kind} for name, kind in TYPES.items()}
    | {"point": {"$ref": "#/$defs/Point"}}
    | {"nothing": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
GOOD = '<tool_call>{"name": "f", "arguments": {"count": 1}}</tool_call>'
CALL = {"name": "f", "arguments": {"count": 1}}


@functools.cache
def chat_and_parser(template, special=()):
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, template)
        if special:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            tokenizer.add_tokens(list(special), special_tokens=True)
            tokenizer.save_pretrained(folder)
        chat = ChatTokenizer(Path(folder), TokenizerConfig())
    return chat, ReplyParser(chat)
