"""Checkpoints of format 1 recognize their rows by these checksums, which version 0.1.0 computed."""

import base64
import io

import PIL.Image
import pytest

from fixtures import tiny
from nemo_rl.config.policy import TokenizerConfig
from tests.image_batches import chat_of
from tests.rendering import (
    THINKING,
    TOOLS,
    assistant,
    call,
    chat_with,
    examples,
    message,
    prompts,
    user,
)

TURNS = [message("system", "Be kind."), user("Hi"), assistant("Yo"), user("Hi"), assistant("Yo")]
CALLS = [
    user("Rain?", tool_calls=None),
    assistant(None, tool_calls=[call({"city": "Oslo"}), call('{"city": "Rome"}')]),
    {"role": "tool", "content": 7, "tool_call_id": "one", "name": "weather"},
    assistant("No.", reasoning_content="Dry.", weight=1),
]
CAPITALS = [
    message("User", "Hi"),
    message("ASSISTANT", 0),
    message("User", "Hi"),
    message("Assistant", "Yo"),
]
PARTS = [user([{"type": "text", "text": "Hi"}, {"type": "text", "text": " you"}]), assistant("Yo")]
SQUAD = {"context": "Passage", "question": "Why?", "answers": {"text": ["So"]}}

ROWS = {
    "text columns": ({"input": "Hi", "output": "Yo", "id": 3}, {}),
    "numbers": ({"input": 1.5, "output": 7}, {}),
    "named columns": ({"q": "Hi", "a": {"b": "Yo"}}, {"input_key": "q", "output_key": "a.b"}),
    "messages": ({"messages": TURNS, "tools": [], "system": None}, {}),
    "messages and output": ({"input": TURNS[:-1], "output": "Yo"}, {}),
    "messages and answer": ({"messages": TURNS, "output": "42"}, {}),
    "capitals": ({"Messages": CAPITALS}, {}),
    "parts": ({"messages": PARTS}, {}),
    "calls": ({"messages": CALLS}, {}),
    "squad": (SQUAD, {"dataset_name": "squad"}),
    "gsm8k": ({"question": "Why?", "answer": "So.\n#### 12"}, {"dataset_name": "GSM8K"}),
    "map answer": ({"input": "Hi", "output": {"tests": ["a", "b"]}}, {"env_name": "python"}),
    "tools": ({"messages": CALLS, "tools": TOOLS}, {}),
    "text": ({"text": "Hello", "prompt": "Greet."}, {}),
    "ids": ({"input_ids": [4, 5, 6], "attention_mask": [1, 1, 1]}, {}),
    "labels": ({"input_ids": [4, 5, 6], "labels": [-100, 5, 6]}, {}),
}
SFT_CHECKSUMS = {
    "text columns": 1281703135,
    "numbers": 1553455716,
    "named columns": 1281703135,
    "messages": 2577667484,
    "messages and output": 1278129823,
    "messages and answer": 2577667484,
    "capitals": 2714636802,
    "parts": 3042551041,
    "calls": 3637662461,
    "squad": 1649377268,
    "gsm8k": 2224931675,
    "tools": 2579493953,
    "text": 3064311196,
    "ids": 306760257,
    "labels": 3024077301,
}
GRPO_CHECKSUMS = {
    "text columns": 878866620,
    "numbers": 3779725036,
    "named columns": 878866620,
    "messages": 402980341,
    "messages and output": 402980341,
    "messages and answer": 1827531275,
    "capitals": 2910045463,
    "parts": 1878209307,
    "calls": 3292182722,
    "squad": 1662554739,
    "gsm8k": 3502970206,
    "map answer": 200244204,
}
IMAGE_CHECKSUMS = [2029850755, 3541541211]


def checksum(dataset):
    return int(dataset.sources[0].row_cache.checksums[0])


def image_row():
    picture = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), "red").save(picture, "BMP")
    uri = f"data:image/bmp;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return {"input": "colour", "output": "red", "images": [uri]}


def image_chat(folder):
    tiny.processor("qwen3_5").save_pretrained(folder)
    tiny.model_config("qwen3_5", images=True).save_pretrained(folder)
    return chat_of(folder, TokenizerConfig())


@pytest.mark.parametrize(
    ("load", "name", "expected"),
    [(examples, *case) for case in SFT_CHECKSUMS.items()]
    + [(prompts, *case) for case in GRPO_CHECKSUMS.items()],
)
def test_a_row_keeps_its_released_checksum(load, name, expected):
    row, source = ROWS[name]
    assert checksum(load([row], chat_with(THINKING), **source)) == expected


def test_a_row_with_an_image_keeps_its_released_checksum(tmp_path):
    chat = image_chat(tmp_path)
    assert [checksum(load([image_row()], chat)) for load in (examples, prompts)] == IMAGE_CHECKSUMS
