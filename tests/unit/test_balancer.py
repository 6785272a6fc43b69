"""A group goes to the engine that has the least work left, and stays there."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.environments.types import Observation, Score
from nemo_rl.rollouts.balancer import Balancer, EpisodePlacement
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.mismatch import MismatchProbe
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from tests.episodes import CLASS, HERMES, Game, ScriptedPolicy, question
from tests.rendering import chat_with


def prompts(lengths, sources="a"):
    """Group i has the length `lengths[i]`, and the `sources` take turns."""
    return {
        group: SimpleNamespace(tokens=np.zeros(length), source=sources[group % len(sources)])
        for group, length in enumerate(lengths)
    }


def test_new_groups_even_out_what_the_engines_have_left():
    engines = Balancer(lambda: [40, 0, 16]).spread(prompts([5] * 8), samples=8)
    assert Counter(engines.values()) == {1: 5, 2: 3}


def test_idle_engines_get_equal_shares_of_each_source():
    engines = Balancer(lambda: [0, 0]).spread(prompts([5] * 8, sources="ab"), samples=8)
    assert sorted(engines[group] for group in range(0, 8, 2)) == [0, 0, 1, 1]
    assert sorted(engines[group] for group in range(1, 8, 2)) == [0, 0, 1, 1]


def test_idle_engines_get_about_equal_numbers_of_prompt_tokens():
    lengths = [900, 100, 800, 200]
    engines = Balancer(lambda: [0, 0]).spread(prompts(lengths), samples=8)
    assert sum(lengths[group] for group in engines if engines[group] == 0) == 1000


def test_episodes_count_from_their_groups_first_request_until_they_end():
    balancer = Balancer(lambda: [0, 2])
    first, second, third = (EpisodePlacement(balancer, 4) for _ in range(3))
    second.end_episode()
    assert [first.engine(), second.engine(), first.engine()] == [0, 1, 0]
    assert balancer.open_episodes == [4, 3]
    for _ in range(3):
        second.end_episode()
    assert third.engine() == 1 and balancer.open_episodes == [4, 4]


class ScriptedEngines:
    """This stands in for a generator whose engines always have `left` samples."""

    weights_version = 0

    def __init__(self, loop, chat, left):
        self.loop, self.left, self.asked = loop, left, []
        self.spec = SimpleNamespace(stop_token_ids=[chat.tokenizer.eos_token_id])
        self._policy = ScriptedPolicy(chat, ["a</s>"] * 99)

    def __len__(self):
        return len(self.left)

    def unfinished_samples(self):
        return self.left

    def submit(self, requests, seed):
        return [self.generate(routed) for routed in requests]

    async def generate(self, routed):
        self.asked.append(routed.engine)
        self.left[routed.engine] += 100  # Any later request would be better off elsewhere.
        return [await self._policy(routed.request)]


@pytest.fixture
def collector():
    config = GRPORun(
        policy={"model_name": "unused", "max_total_sequence_length": 999},
        data={"train": {"data_path": "unused", "env_name": "mine"}},
        env={"mine": CLASS},
        grpo={"max_rollout_turns": 2, "val_period": 0},
    )
    chat = chat_with(HERMES)
    game = Game(*[Score(0.0, observations=[Observation("on")])] * 99)
    with background_loop() as loop:
        yield Collector(ScriptedEngines(loop, chat, [50, 0, 60]), game, chat, config)


def test_all_turns_of_a_groups_episodes_go_to_the_engine_that_was_least_busy(collector):
    request = RolloutRequest([question(chat_with(HERMES))], 3, Sampling(), [0])
    collector.start(request).wait(Timer())
    assert collector.generator.asked == [1] * 6
    assert collector._balancer.open_episodes == [0, 0, 0]


def test_the_mismatch_probe_reaches_busy_engines_too(collector):
    probe = MismatchProbe(collector, [question(chat_with(HERMES))], Sampling(), [0])
    probe._pending.wait(Timer())
    assert set(collector.generator.asked) == {0, 1, 2}
