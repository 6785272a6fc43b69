"""These loops drive an episode: one talks to an environment class, and one calls tools."""

import asyncio
from itertools import count
from typing import NamedTuple

from nemo_rl.data.chat.messages import Message, Messages
from nemo_rl.environments.group import Environments
from nemo_rl.environments.instances import FinishReason
from nemo_rl.environments.types import Score
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import ContextFull, Episode
from nemo_rl.rollouts.tracebacks import TracebackLog

_conversation_numbers = count()
_TOOL_FAILURES = {
    "unknown": "unknown_tool_calls",
    "arguments": "invalid_tool_arguments",
    "error": "tool_errors",
}


class Ending(NamedTuple):
    """This says how a conversation ended."""

    score: Score
    """This is what the conversation itself earned, before any of `env.NAME.rewards`."""
    lacks_room: bool = False


async def talk_to_class(episode: Episode, environments: Environments, alone: bool) -> Ending:
    """Converse with a new instance of the prompt's class, and then close it.

    With `alone`, the instance gets a process to itself.
    """
    conversation = next(_conversation_numbers)
    ending = await _take_turns(episode, environments, conversation, alone)
    await environments.close(episode.prompt, conversation)
    return ending


async def _take_turns(
    episode: Episode, environments: Environments, conversation: int, alone: bool
) -> Ending:
    prompt = episode.prompt
    messages = list(episode.opening)
    # Without a `reset`, the first reply need not wait until the instance has been built.
    is_open = environments.resets(prompt)
    score = await environments.open(prompt, conversation, alone) if is_open else Score(0.0)
    earned = score.reward
    reason: FinishReason = "max_turns"
    while not score.error and episode.turns_left:
        messages += [{"role": seen.role, "content": seen.text} for seen in score.observations]
        try:
            completion = await episode.reply(messages, variables=prompt.variables)
        except ContextFull as full:
            if not episode.turns:
                return Ending(Score(0.0, str(full)), lacks_room=True)
            reason = "max_length"
            break
        messages.append(completion.message)
        if not is_open:
            score, is_open = await environments.open(prompt, conversation, alone), True
        if not score.error:
            score = await environments.step(prompt, conversation, completion.text)
        episode.reward_last_turn(score.reward)
        earned += score.reward
        if not (score.error or score.observations):
            return Ending(Score(earned))
    if not score.error:
        score = await environments.finish(prompt, conversation, reason)
        episode.reward_last_turn(score.reward)
    return Ending(score if score.error else Score(earned + score.reward), reason == "max_length")


async def call_tools(
    episode: Episode, environments: Environments, tracebacks: TracebackLog
) -> Ending:
    """Answer each reply's tool calls, until a reply has none or the turns or the room run out."""
    prompt = episode.prompt
    episode.counts.update(dict.fromkeys(_TOOL_FAILURES.values(), 0))
    messages = list(episode.opening)
    variables = prompt.variables | {"tools": environments.tool_schemas(prompt)}

    async def result_of(call: Message) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        result = await environments.call_tool(prompt, name, arguments)
        if result.failure:
            episode.counts[_TOOL_FAILURES[result.failure]] += 1
            tracebacks.show_if_new(result.traceback, prompt, f"The tool {name!r}")
        return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result.text}

    while True:
        try:
            completion = await episode.reply(messages, variables=variables)
        except ContextFull as full:
            return Ending(Score(0.0, None if episode.turns else str(full)), lacks_room=True)
        except UserError as error:
            if not episode.turns:
                raise
            return Ending(Score(0.0, str(error)))  # The template cannot write this reply's calls.
        calls = completion.message.get("tool_calls", [])
        if not (calls or completion.malformed) or not episode.turns_left:
            return Ending(Score(0.0))
        results: Messages = await asyncio.gather(*map(result_of, calls))
        if completion.malformed:
            results = [{"role": "tool", "content": f"Error: {completion.malformed}"}]
        messages += [completion.message, *results]
