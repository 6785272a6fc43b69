"""This agent is written with the OpenAI Agents SDK, which is the package `openai-agents`."""

from typing import Any

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from shop import INSTRUCTIONS, grade, locate

set_tracing_disabled(True)  # The SDK would otherwise upload every conversation to OpenAI.
TOOLS = [function_tool(locate)]


async def run(base_url: str, api_key: str, model: str, row: dict[str, Any]) -> float:
    """Answer the row's question, and return the answer's grade."""
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        clerk = Agent(
            name="Clerk",
            instructions=INSTRUCTIONS,
            tools=TOOLS,
            model=OpenAIChatCompletionsModel(model, client),
        )
        try:
            result = await Runner.run(clerk, row["question"], max_turns=3)
        except (MaxTurnsExceeded, ModelBehaviorError):
            return 0.0
    return grade(result.final_output, row["city"])
