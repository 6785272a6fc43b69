"""The controller takes a class through a conversation, and answers a model's tool calls."""

import inspect
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nemo_rl.config.env import EnvConfig
from nemo_rl.config.grpo_sections import GRPOConfig
from nemo_rl.environments import Observation
from nemo_rl.environments.arguments import GroupArguments
from nemo_rl.environments.spec import RewardSpec, Target
from nemo_rl.environments.types import Problem, Reply, Score
from nemo_rl.errors import UserError
from nemo_rl.rollouts.metrics import count_metrics
from nemo_rl.rollouts.openings import first_contexts
from nemo_rl.rollouts.reward_shaping import scaled_rewards
from tests.episodes import AGENT, CLASS, HERMES, Game, collect
from tests.rendering import PLAIN, TOOLS, assistant, chat_with, message, prompts, user

JUDGED = {"rewards": [{"path": "exact_match"}]}
WITH_TOOLS = JUDGED | {"tools": ["tools.py:weather"]}
LOST = Score(0.0, "its process ended", is_lost=True)


def sees(*texts, reward=0.0):
    return Score(reward, observations=[Observation(text) for text in texts])


def play(game, **settings):
    return collect(chat_with(PLAIN), ["a</s>"] * 9, game, **settings)


@pytest.mark.parametrize("max_turns", [1, 2])
def test_a_class_speaks_first_and_gives_a_last_reward_when_the_turns_run_out(max_turns):
    steps = [sees("b", "c", reward=1)] * max_turns
    game = Game(sees("hall", reward=0.5), *steps, Score(4), resets=True, rewards=True)
    (rollout,) = play(game, env=CLASS | JUDGED, max_turns=max_turns)
    later = [user("b"), user("c"), assistant("a")] * (max_turns - 1)
    assert game.judged == [[user("q"), user("hall"), assistant("a"), *later]]
    assert game.calls[-2:] == [("finish", "max_turns"), ("close",)]
    assert (rollout.score.reward, rollout.truncated) == (4.5 + max_turns, False)
    assert rollout.turns[-1].reward == 5


def test_an_observation_that_does_not_fit_ends_the_conversation_without_it():
    game = Game(sees("b" * 99, reward=1), Score(2), rewards=True)
    (rollout,) = play(game, env=CLASS | JUDGED, max_length=99)
    assert game.judged == [[user("q"), assistant("a")]]
    assert game.calls[-2:] == [("finish", "max_length"), ("close",)]
    assert (rollout.score.reward, rollout.truncated) == (3, True)


@pytest.mark.parametrize(("last", "reward"), [(Score(2), 3), (Score(0, "broken"), 0)])
def test_a_class_that_ends_or_fails_is_closed_but_not_finished(last, reward):
    game = Game(sees("b", reward=1), last)
    (rollout,) = play(game)
    assert game.calls == [("open", False), ("step", "a"), ("step", "a"), ("close",)]
    assert (rollout.score.reward, rollout.score.error) == (reward, last.error)


def test_a_conversation_that_loses_its_process_starts_again_and_at_last_alone():
    game = Game(sees("b", reward=5), LOST, LOST, Score(1))
    (rollout,) = play(game)
    assert [call[1] for call in game.calls if call[0] == "open"] == [False, False, True]
    assert (rollout.score, len(rollout.turns)) == (Score(1), 1)
    assert rollout.counts["episode_restarts"] == 2


@pytest.mark.parametrize(
    ("first", "cause"), [(Score(0, "no room"), "no room"), (sees("b" * 999), "leaves no room")]
)
def test_an_episode_that_fails_before_any_reply_is_absent_from_its_group(first, cause):
    game = Game(first, Score(0), Score(-1), resets=True, rewards=True, most_open=1)
    failed, scored = play(game, env=CLASS | JUDGED, samples=2)
    assert cause in failed.score.error and len(game.judged) == 1
    assert [call[0] for call in game.calls] == ["open", "close", "open", "step", "close"]
    rewards = scaled_rewards([failed, scored], GRPOConfig(num_generations_per_prompt=2))
    assert rewards.nan_to_num(99).tolist() == [[99, -1]]


class Toolbox(Game):
    def tool_schemas(self, prompt):
        return TOOLS

    async def call_tool(self, prompt, name, arguments):
        self.calls.append(name)
        failure = None if name == "weather" else name
        return SimpleNamespace(text=f"{name} says", failure=failure, traceback=None)


def calling(*names):
    calls = [f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in names]
    return "".join(calls) + "</s>"


def test_every_kind_of_bad_call_becomes_an_observation_and_a_count():
    toolbox = Toolbox(rewards=True)
    replies = [calling("weather", "unknown", "arguments", "error"), "<tool_call>{</s>", "7</s>"]
    (rollout,) = collect(chat_with(HERMES), replies, toolbox, WITH_TOOLS)
    ((_, asked, *results, _, complaint, last),) = toolbox.judged
    assert [(it["tool_call_id"], it["content"]) for it in results] == [
        (call["id"], f"{call['function']['name']} says") for call in asked["tool_calls"]
    ]
    assert complaint["content"].startswith("Error: The call was not read")
    assert (last, rollout.score, len(rollout.branches)) == (assistant("7"), Score(1.0), 1)
    assert count_metrics("train", [rollout]) == {
        "train/tool_calls": 4,
        "train/unknown_tool_calls": 1,
        "train/invalid_tool_arguments": 1,
        "train/tool_errors": 1,
        "train/malformed_tool_calls": 1,
        "train/extra_branches": 0,
        "train/episode_restarts": 0,
    }


@pytest.mark.parametrize(
    ("max_rollout_turns", "own", "turns"), [(3, None, 3), (1, 1, 1), (1, None, 100)]
)
def test_no_tool_runs_for_a_reply_that_nothing_can_follow(max_rollout_turns, own, turns):
    toolbox, replies = Toolbox(rewards=True), [calling("weather")] * 101
    env = WITH_TOOLS | {"max_turns": own}
    (rollout,) = collect(chat_with(HERMES), replies, toolbox, env, 1, max_rollout_turns, 99_999)
    assert (len(rollout.turns), len(toolbox.calls)) == (turns, turns - 1)


def test_tools_are_refused_as_the_rows_are_read_if_the_template_has_none():
    with pytest.raises(UserError, match=r"env\.mine has tools, but .* does not show tools"):
        prompts([{"input": "q"}], chat_with(PLAIN), WITH_TOOLS, env_name="mine")


def test_an_agents_rows_need_no_prompt_and_none_is_dropped_for_its_length():
    rows = [{"task": "a" * 999 + last} for last in "xy"] + [{"input": "q" * 999, "system": "s"}]
    first, second, asked = prompts(rows, chat_with(PLAIN), AGENT, env_name="mine")
    assert first.text != second.text and first.text.startswith('{"task": "aaa')
    assert first.row["task"] == rows[0]["task"] and first.messages == []
    assert asked.messages == [message("system", "s"), user("q" * 999)] and len(asked.tokens) == 512


@pytest.mark.parametrize("row", [{"input": {"a": 1}}, {"input": [1, 2]}, {"tools": ["search"]}])
def test_an_agents_columns_may_hold_what_a_prompts_could_not(row):
    (prompt,) = prompts([row], chat_with(PLAIN), AGENT, env_name="mine")
    assert prompt.row == row and prompt.text == json.dumps(row) and prompt.messages == []


def test_a_preview_has_the_tools_and_warns_that_an_agent_writes_its_own_messages(tmp_path, caplog):
    (tmp_path / "tools.py").write_text("def weather(city: str): ...")
    chat, tools = chat_with(HERMES), JUDGED | {"tools": [f"{tmp_path}/tools.py:weather"]}
    rows = [
        *prompts([{"input": "q", "output": "7"}], chat, tools, env_name="mine"),
        *prompts([{"task": "q"}], chat, AGENT, env_name="free"),
    ]
    shown, _ = first_contexts(rows, EnvConfig(mine=tools, free=AGENT), chat)
    schemas, rest = chat.tokenizer.decode(shown).split("user:")
    assert json.loads(schemas)[0]["function"]["name"] == "weather" and rest == "q</s>assistant:"
    assert "env.free writes its own messages" in caplog.text


def test_a_group_reward_gets_an_agents_opening_as_the_prompt():
    openings = [[message("system", "s"), user(text)] for text in "xy"]
    said = [assistant("a"), user("more"), assistant("b")]
    replies = [replace(Reply.of_text("b"), messages=[*opening, *said]) for opening in openings]
    spec = RewardSpec(Target("key", "unused"))
    arguments = GroupArguments(inspect.signature(lambda prompts, completions: None), spec)
    given = arguments(Problem("row", None), replies, {})
    assert given == {"prompts": openings, "completions": [said, said]}
