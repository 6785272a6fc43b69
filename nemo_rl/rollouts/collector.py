"""From prompts to scored rollouts.

Each conversation goes between generator and environment by itself, in callbacks that run whenever
the controller waits. So it goes on while the policy trains, too.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nemo_rl.cluster.actors import wait_until
from nemo_rl.config.grpo import GRPOConfig
from nemo_rl.data.chat.observations import Observations
from nemo_rl.data.chat.reasoning import ReplyDecoder
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.scorer import Score
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Deliver, Generator
from nemo_rl.rollouts.types import Rollout, Turn
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

TRAINING, VALIDATION, PROBING = range(3)  # Separate streams of the seed.
_EXPOSED = "exposed_generation"


@dataclass(frozen=True)
class RolloutRequest:
    """For `samples` rollouts of each prompt."""

    prompts: Sequence[Prompt]
    samples: int
    sampling: Sampling
    seed: Sequence[int]
    priority: int = 0
    """The lowest is served first."""
    only_tokens: int | None = None
    """If set, a rollout is one reply of up to this many, which is not scored."""


@dataclass
class _Conversation:
    group: int
    tokens: np.ndarray
    """All so far."""
    turns: list[Turn] = field(default_factory=list)
    observed: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """Since the last reply."""
    reward: float = 0.0
    state: bytes | None = None
    rollout: Rollout | None = None
    """Once it has ended."""


class PendingRollouts:
    """The rollouts of one order, as they come about."""

    def __init__(self, order: RolloutRequest, version: int) -> None:
        self.order, self.version = order, version
        self.conversations = [
            _Conversation(group, prompt.tokens)
            for group, prompt in enumerate(order.prompts)
            for _ in range(order.samples)
        ]
        self.unfinished = len(self.conversations)
        self.began = self.last_reply = self.last_score = time.perf_counter()

    def wait(self, timer: Timer) -> list[Rollout]:
        """The rollouts, group by group."""
        asked = time.perf_counter()
        wait_until(lambda: not self.unfinished)
        timer.seconds["generation"] += self.last_reply - self.began
        timer.seconds[_EXPOSED] += max(self.last_reply - asked, 0)
        timer.seconds["reward_calculation"] += self.last_score - self.last_reply
        return [it.rollout for it in self.conversations if it.rollout]


class Collector:
    def __init__(
        self,
        config: GRPOConfig,
        generator: Generator,
        sync: WeightSync,
        environments: Environments,
        chat: ChatTokenizer,
    ) -> None:
        self._config, self.generator, self.sync = config, generator, sync
        self._environments, self._observations = environments, Observations(chat)
        self._decoder = ReplyDecoder(chat)
        self._policy = generator.spec.policy
        self._unfinished: set[PendingRollouts] = set()

    @contextmanager
    def generating(self, timer: Timer) -> Iterator[None]:
        """Inside, rounds can start, and do so from the policy's present weights."""
        if not self._config.async_grpo.in_flight_weight_updates:
            with timer(_EXPOSED):
                wait_until(lambda: all(it.version == self.sync.version for it in self._unfinished))
        with self.sync.generating(timer):
            yield

    def start(self, order: RolloutRequest) -> PendingRollouts:
        round_, jobs = PendingRollouts(order, self.sync.version), []
        for group, prompt in enumerate(order.prompts):
            members = round_.conversations[group * order.samples : (group + 1) * order.samples]
            # One that may go on must not wait for the rest of its group.
            alone = self._config.max_rollout_turns > 1 and self._environments.may_answer(prompt)
            jobs += [
                self._job(round_, it) for it in ([[it] for it in members] if alone else [members])
            ]
        self._unfinished.add(round_)
        self.generator.submit(jobs, order.seed)
        return round_

    def _job(self, round_: PendingRollouts, alike: list[_Conversation]) -> tuple[Request, Deliver]:
        order, tokens = round_.order, alike[0].tokens
        room = self._policy.max_total_sequence_length - len(tokens)
        limit = min(room, self._policy.generation.max_new_tokens or room, order.only_tokens or room)
        group, images = alike[0].group, order.prompts[alike[0].group].images
        request = Request(group, tokens, len(alike), limit, order.sampling, order.priority, images)
        return request, partial(self._on_replies, round_, alike)

    def _on_replies(
        self, round_: PendingRollouts, alike: list[_Conversation], replies: list[Response]
    ) -> None:
        round_.last_reply = time.perf_counter()
        for conversation, reply in zip(alike, replies, strict=True):
            conversation.turns.append(Turn(conversation.observed, reply))
            conversation.tokens = np.concatenate([conversation.tokens, reply.tokens])
        prompt = round_.order.prompts[alike[0].group]
        context = alike[0].observed if len(alike[0].turns) > 1 else prompt.tokens
        texts = self._decoder.decode(context.tolist(), [reply.tokens.tolist() for reply in replies])
        on_scores = partial(self._on_scores, round_, alike, texts)
        if round_.order.only_tokens:
            on_scores([Score(0.0)] * len(alike))
        else:
            self._environments.score(prompt, texts, alike[0].state).then(on_scores)

    def _on_scores(
        self,
        round_: PendingRollouts,
        alike: list[_Conversation],
        texts: list[str],
        scores: list[Score],
    ) -> None:
        round_.last_score = time.perf_counter()
        for it, text, score in zip(alike, texts, scores, strict=True):
            it.reward, it.state = it.reward + score.reward, score.state
            observation = (
                score.observation if len(it.turns) < self._config.max_rollout_turns else None
            )
            if observation:
                last = int(it.tokens[-1])
                it.observed = self._observations.tokens(last, observation.text, observation.role)
                if len(it.tokens) + len(it.observed) < self._policy.max_total_sequence_length:
                    it.tokens = np.concatenate([it.tokens, it.observed])
                    self.generator.submit([self._job(round_, [it])], seed=None)
                    continue
            self._end(round_, it, text, score.error, lacks_room=observation is not None)

    def _end(
        self,
        round_: PendingRollouts,
        it: _Conversation,
        text: str,
        error: str | None,
        lacks_room: bool,
    ) -> None:
        prompt = round_.order.prompts[it.group]
        if len(it.turns) > 1:
            following = it.tokens[len(prompt.tokens) :].tolist()
            (text,) = self._decoder.decode(prompt.tokens.tolist(), [following])
        truncated = lacks_room or any(turn.reply.truncated for turn in it.turns)
        score = Score(0.0 if error else it.reward, error)
        it.rollout = Rollout(prompt, it.turns, text, score, truncated, round_.version)
        round_.unfinished -= 1
        if not round_.unfinished:
            self._unfinished.remove(round_)
