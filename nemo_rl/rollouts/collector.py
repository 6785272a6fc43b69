"""The collector turns prompts into scored rollouts.

Each conversation is a coroutine that goes back and forth between the generator and its environment.
The coroutines run on the cluster's event loop, so they can go on while the policy trains.
"""

import asyncio
import time
from collections.abc import Awaitable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_rl.cluster.actors import coroutine_result
from nemo_rl.data.chat.observations import Observations
from nemo_rl.data.chat.reasoning import ReplyDecoder
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Score
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.rollouts.types import Rollout, Turn
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

# Each use of sampling puts one of these into its seed, so that their random streams differ.
TRAINING, VALIDATION, PROBING = range(3)

_EXPOSED = "exposed_generation"
_NO_TOKENS = np.empty(0, np.int32)


@dataclass(frozen=True)
class RolloutRequest:
    """This asks for one group of `samples` rollouts for each prompt."""

    prompts: Sequence[Prompt]
    samples: int
    sampling: Sampling
    seed: Sequence[int]
    priority: int = 0
    """In asynchronous training, the engines serve requests with a lower number first."""
    unscored_tokens: int | None = None
    """If this is set, each rollout is a single reply of up to so many tokens, and is not scored."""


@dataclass
class PendingRollouts:
    """This stands for the rollouts of one request, which may still be running."""

    request: RolloutRequest
    version: int
    """This is the version of the policy's weights when the rollouts began."""
    future: Future[list[Rollout]] = field(init=False)
    began: float = field(default_factory=time.perf_counter)
    last_reply: float = 0.0
    last_score: float = 0.0

    def wait(self, timer: Timer) -> list[Rollout]:
        """Wait for all the rollouts, add their times to `timer`, and return them group by group."""
        asked = time.perf_counter()
        rollouts = coroutine_result(self.future)
        timer.seconds["generation"] += self.last_reply - self.began
        timer.seconds[_EXPOSED] += max(self.last_reply - asked, 0)
        timer.seconds["reward_calculation"] += self.last_score - self.last_reply
        return rollouts


class Collector:
    """The collector runs rollouts on whatever weights the generator holds."""

    def __init__(
        self, generator: Generator, environments: Environments, chat: ChatTokenizer, max_turns: int
    ) -> None:
        self.generator = generator
        self.token_texts = TokenTexts(chat.tokenizer)
        self._environments = environments
        self._observations = Observations(chat)
        self._decoder = ReplyDecoder(chat)
        self._max_turns = max_turns
        self._max_length = generator.spec.policy.max_total_sequence_length
        self._max_new_tokens = generator.spec.policy.generation.max_new_tokens
        self._started: list[PendingRollouts] = []

    def start(self, request: RolloutRequest) -> PendingRollouts:
        """Send the prompts to the generator, and return without waiting for any reply."""
        version = self.generator.weights_version
        assert version is not None, "the generator has not been given any weights"
        pending = PendingRollouts(request, version)
        loop = self.generator.loop
        pending.future = loop.start(_joined(loop.call(self._submit, pending)))
        self._started = [earlier for earlier in self._started if not earlier.future.done()]
        self._started.append(pending)
        return pending

    def finish_older_than(self, version: int, timer: Timer) -> None:
        """Block until every rollout that began on earlier weights than `version` has ended."""
        with timer(_EXPOSED):
            for pending in self._started:
                if pending.version != version:
                    coroutine_result(pending.future)

    def _submit(self, pending: PendingRollouts) -> list[Coroutine[Any, Any, list[Rollout]]]:
        """Submit all first turns together, and return the coroutines that finish the rollouts."""
        request = pending.request
        first_turns: list[RoutedRequest] = []
        for group, prompt in enumerate(request.prompts):
            if self._may_converse(request, prompt):
                # A conversation must not wait for the rest of its group, so each one gets a request
                # of its own.
                first_turns += [self._ask(request, group, prompt.tokens, 1)] * request.samples
            else:
                first_turns.append(self._ask(request, group, prompt.tokens, request.samples))
        coroutines = []
        all_replies = self.generator.submit(first_turns, request.seed)
        for (group, _), replies in zip(first_turns, all_replies, strict=True):
            converses = self._may_converse(request, request.prompts[group])
            roll_out = self._converse if converses else self._score_single_turns
            coroutines.append(roll_out(pending, group, replies))
        return coroutines

    async def _score_single_turns(
        self, pending: PendingRollouts, group: int, coming: Awaitable[list[Response]]
    ) -> list[Rollout]:
        """Score a group's replies in one call, since no observation will follow any of them.

        If the request has `unscored_tokens`, no environment is called, and every reply gets 0.
        """
        prompt = pending.request.prompts[group]
        replies = await coming
        pending.last_reply = time.perf_counter()
        texts = self._decode(prompt.tokens, [reply.tokens for reply in replies])
        if pending.request.unscored_tokens:
            scores = [Score(0.0)] * len(replies)
        else:
            scores = await self._environments.score(prompt, texts)
        pending.last_score = time.perf_counter()
        rollouts = []
        for reply, text, score in zip(replies, texts, scores, strict=True):
            turns = [Turn(_NO_TOKENS, reply)]
            final = Score(score.reward, score.error)
            rollouts.append(Rollout(prompt, turns, text, final, reply.truncated, pending.version))
        return rollouts

    async def _converse(
        self, pending: PendingRollouts, group: int, coming: Awaitable[list[Response]]
    ) -> list[Rollout]:
        """Run one conversation, until its environment ends it or it runs out of turns or room."""
        prompt = pending.request.prompts[group]
        tokens = prompt.tokens
        observed = _NO_TOKENS
        turns: list[Turn] = []
        reward = 0.0
        state = None
        lacks_room = False
        while True:
            (reply,) = await coming
            pending.last_reply = time.perf_counter()
            (text,) = self._decode(observed if turns else prompt.tokens, [reply.tokens])
            turns.append(Turn(observed, reply))
            tokens = np.concatenate([tokens, reply.tokens])

            (score,) = await self._environments.score(prompt, [text], state)
            pending.last_score = time.perf_counter()
            reward += score.reward
            state = score.state
            observation = score.observation
            if observation is None or len(turns) == self._max_turns:
                break

            observed = self._observations.tokens(
                int(tokens[-1]), observation.text, observation.role
            )
            if len(tokens) + len(observed) >= self._max_length:
                lacks_room = True
                break
            tokens = np.concatenate([tokens, observed])
            coming = self.generator.generate(self._ask(pending.request, group, tokens, 1))

        (text,) = self._decode(prompt.tokens, [tokens[len(prompt.tokens) :]])
        truncated = lacks_room or any(turn.reply.truncated for turn in turns)
        final = Score(0.0 if score.error else reward, score.error)
        return [Rollout(prompt, turns, text, final, truncated, pending.version)]

    def _may_converse(self, request: RolloutRequest, prompt: Prompt) -> bool:
        is_scored = request.unscored_tokens is None
        return is_scored and self._max_turns > 1 and self._environments.may_answer(prompt)

    def _ask(
        self, request: RolloutRequest, group: int, tokens: np.ndarray, samples: int
    ) -> RoutedRequest:
        """Build a request for `samples` replies to `tokens`.

        All requests of a group go to the same engine.
        """
        room = self._max_length - len(tokens)
        limit = min(room, self._max_new_tokens or room, request.unscored_tokens or room)
        images = request.prompts[group].images
        return RoutedRequest(
            group, Request(tokens, samples, limit, request.sampling, request.priority, images)
        )

    def _decode(self, context: np.ndarray, replies: Sequence[np.ndarray]) -> list[str]:
        return self._decoder.decode(context.tolist(), [reply.tolist() for reply in replies])


async def _joined(coroutines: Sequence[Awaitable[list[Rollout]]]) -> list[Rollout]:
    return [rollout for rollouts in await asyncio.gather(*coroutines) for rollout in rollouts]
