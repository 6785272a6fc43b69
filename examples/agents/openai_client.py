"""This agent is a tool-calling loop, written with the official `openai` client."""

import json
from typing import Any

from openai import AsyncOpenAI
from shop import INSTRUCTIONS, grade, locate

MAX_TURNS = 3
PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "locate", "description": locate.__doc__, "parameters": PARAMETERS},
    }
]


async def run(base_url: str, api_key: str, model: str, row: dict[str, Any]) -> float:
    """Answer the row's question, and return the answer's grade."""
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": row["question"]},
    ]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(
                model=model, messages=messages, tools=TOOLS
            )
            message = completion.choices[0].message
            if not message.tool_calls:
                return grade(message.content or "", row["city"])
            messages.append(message)
            for call in message.tool_calls:
                result = call_tool(call.function.name, json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0


def call_tool(name: str, arguments: dict[str, Any]) -> str:
    if name != "locate" or arguments.keys() != {"order"}:
        return "The only tool is locate(order)."
    return locate(arguments["order"])
