"""An agent's episode has a time limit, and a fault of the policy is not the agent's.

The agents here are coroutines on the endpoint's own loop, and not processes.
"""

import asyncio
import gc
from contextlib import suppress

import aiohttp
import pytest

from nemo_rl.cluster.actors import ActorDied, ActorFailed, coroutine_result, watching_actors
from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.environments.types import Score
from nemo_rl.rollouts import agent as agent_module
from nemo_rl.rollouts.agent import Agents
from nemo_rl.rollouts.episode import Episode
from tests.episodes import AGENT, HERMES, codec_of, start
from tests.rendering import user


class Host:
    """This stands in for `Environments`. It runs `agent(ask)`, where `ask` returns a status."""

    controller_address = "127.0.0.1"

    def __init__(self, agent):
        self._agent = agent

    async def run_agent(self, prompt, base_url, api_key, model):
        self._task = asyncio.current_task()
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as http:

            async def ask(text="hi"):
                body = {"messages": [user(text)]}
                async with http.post(f"{base_url}/chat/completions", json=body) as answer:
                    return answer.status

            ask.api_key = api_key
            try:
                return await self._agent(ask)
            except asyncio.CancelledError:
                return Score(0.0, "killed")

    async def stop_agent(self, prompt, api_key):
        self._task.cancel()


@pytest.fixture(autouse=True)
def _frequent_checks(monkeypatch):
    monkeypatch.setattr(agent_module, "_CHECK_SECONDS", 0.01)


def run(agent, before_reply=None, seconds=600, hang_seconds=600):
    """Return the ending and the episode. The policy awaits `before_reply()` for each reply."""
    scripted, policy = start(
        HERMES, ["ok</s>"] * 9, AGENT | {"timeout_seconds": seconds}, max_length=50
    )

    async def generate(request):
        if before_reply:
            await before_reply()
        return await policy(request)

    episode = Episode(scripted.prompt, scripted.settings, codec_of(policy.chat), generate)
    with background_loop() as loop, watching_actors(hang_seconds):
        return coroutine_result(loop.start(Agents(Host(agent)).run(episode))), episode


def test_refused_calls_do_not_keep_an_agent_alive():
    async def insists(ask):
        while await ask("x" * 50) == 400:
            pass

    ending, _ = run(insists, seconds=0.3)
    assert "neither ended nor got a reply within 0.3 s" in ending.score.error
    assert "env.mine.timeout_seconds" in ending.score.error


@pytest.mark.slow
def test_neither_waiting_for_the_policy_nor_earlier_turns_count_against_the_time_limit():
    delays = iter([3, 0, 0, 0])

    async def works(ask):
        for _ in range(4):
            assert await ask() == 200
            await asyncio.sleep(0.7)
        return Score(1.0)

    ending, _ = run(works, lambda: asyncio.sleep(next(delays)), seconds=2)
    assert ending.score == Score(1.0)


@pytest.mark.slow
def test_an_agent_at_work_is_no_hang_but_a_silent_policy_is():
    async def works(ask):
        await asyncio.sleep(2)
        return Score(await ask())

    assert run(works, hang_seconds=1)[0].score == Score(200)
    with pytest.raises(ActorFailed, match="hang_timeout_seconds=1"):
        run(works, asyncio.Event().wait, hang_seconds=1)


@pytest.mark.parametrize("then", ["returns", "hangs", "has left"])
def test_a_failure_of_the_engine_stops_the_run_whatever_the_agent_does(then):
    sampling, has_left = asyncio.Event(), asyncio.Event()

    async def fail():
        sampling.set()
        if then == "has left":
            await has_left.wait()
        raise ActorDied("generator 0 died")

    async def shrugs(ask):
        call = asyncio.create_task(ask())
        await sampling.wait()
        if then == "has left":
            call.cancel()
            asyncio.get_running_loop().call_later(0.05, has_left.set)
        with suppress(asyncio.CancelledError):
            await call
        if then == "hangs":
            await asyncio.Future()
        return Score(1.0)

    with pytest.raises(ActorDied, match="generator 0 died"):
        run(shrugs, fail)


def test_a_call_that_is_repeated_after_hanging_up_gets_the_reply_that_was_begun():
    sampling, resumed = asyncio.Event(), asyncio.Event()

    async def paused():
        sampling.set()
        await resumed.wait()

    async def retries(ask):
        impatient = asyncio.create_task(ask())
        await sampling.wait()
        impatient.cancel()
        await asyncio.sleep(0.05)
        resumed.set()
        return Score(sum([await ask(), await ask()]))

    ending, episode = run(retries, paused)
    assert ending.score == Score(400) and len(episode.turns) == 2


@pytest.mark.parametrize(
    ("texts", "lacks_room"), [(["a", "x" * 50], True), (["x" * 50, "a"], False)]
)
def test_an_episode_lacks_room_unless_its_agent_recovers_from_a_full_context(texts, lacks_room):
    async def asks(ask):
        return Score(sum([await ask(text) for text in texts]))

    assert run(asks)[0] == (Score(600), lacks_room)


def test_the_key_is_hidden_in_what_the_agent_reports():
    async def quotes(ask):
        text = f"--key {ask.api_key}"
        return Score(0.0, text, notes={"command": text}, traceback=text)

    score = run(quotes)[0].score
    assert score.error == score.traceback == score.notes["command"] == "--key <hidden>"


def test_a_scorer_s_death_is_raised_once_and_not_logged_for_each_episode(monkeypatch, caplog):
    async def dies(*_):
        await asyncio.sleep(0.1)
        raise ActorDied("mine environment died")

    monkeypatch.setattr(Host, "stop_agent", dies)
    with pytest.raises(ActorDied):
        run(dies, seconds=0.01)
    gc.collect()
    assert "never retrieved" not in caplog.text
