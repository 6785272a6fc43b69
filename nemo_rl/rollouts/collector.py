"""The collector turns prompts into scored rollouts.

Each conversation is a coroutine that goes back and forth between the generator and its environment.
The coroutines run on the cluster's event loop, so they can go on while the policy trains.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np

from nemo_rl.cluster.actors import coroutine_result
from nemo_rl.data.chat.observations import Observations
from nemo_rl.data.chat.reasoning import ReplyDecoder
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Message, Reply, Score
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.rollouts.tracebacks import TracebackLog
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
    prompt_seeds: Sequence[int] = ()
    """If these are given, each prompt has a random stream of its own, from `seed` and its number.

    Its samples then do not depend on which other prompts are sampled with it.
    """
    on_group: Callable[[int, list[Rollout]], None] | None = None
    """This gets each prompt's index and rollouts as soon as they end, on the loop's thread."""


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
        self.environments = environments
        self._observations = Observations(chat)
        self._decoder = ReplyDecoder(chat)
        self._tracebacks = TracebackLog()
        self._max_turns = max_turns
        self._max_length = generator.spec.policy.max_total_sequence_length
        self._max_new_tokens = generator.spec.policy.generation.max_new_tokens
        self._started: list[PendingRollouts] = []
        self._conversations = count()

    def start(self, request: RolloutRequest) -> PendingRollouts:
        """Send the prompts to the generator, and return without waiting for any reply."""
        version = self.generator.weights_version
        assert version is not None, "the generator has not been given any weights"
        pending = PendingRollouts(request, version)
        loop = self.generator.loop
        pending.future = loop.start(_joined(request, loop.call(self._submit, pending)))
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
        """Submit all first turns together, and return a coroutine that finishes each group."""
        request = pending.request
        first_turns: list[RoutedRequest] = []
        for group, prompt in enumerate(request.prompts):
            if self._may_converse(request, prompt):
                # A conversation must not wait for the rest of its group, so each one gets a request
                # of its own.
                first_turns += [
                    self._ask(request, group, prompt.tokens, 1, sample)
                    for sample in range(request.samples)
                ]
            else:
                first_turns.append(self._ask(request, group, prompt.tokens, request.samples))
        all_replies = iter(self.generator.submit(first_turns, request.seed))
        coroutines = []
        for group, prompt in enumerate(request.prompts):
            if self._may_converse(request, prompt):
                coming = list(islice(all_replies, request.samples))
                coroutines.append(self._score_conversations(pending, group, coming))
            else:
                coroutines.append(self._score_single_turns(pending, group, next(all_replies)))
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
        rollouts = [
            Rollout(
                prompt,
                [Turn(_NO_TOKENS, reply)],
                text,
                Score(0.0),
                reply.truncated,
                pending.version,
                messages=[{"role": "assistant", "content": text}],
            )
            for reply, text in zip(replies, texts, strict=True)
        ]
        if pending.request.unscored_tokens:
            pending.last_score = time.perf_counter()
            return rollouts
        return await self._with_scores(pending, rollouts)

    async def _score_conversations(
        self, pending: PendingRollouts, group: int, coming: Sequence[Awaitable[list[Response]]]
    ) -> list[Rollout]:
        """Run a group's conversations, and then add what any `rewards` give them."""
        rollouts = await asyncio.gather(
            *(self._converse(pending, group, sample, it) for sample, it in enumerate(coming))
        )
        if not self.environments.has_rewards(pending.request.prompts[group]):
            return rollouts
        return await self._with_scores(pending, rollouts, [rollout.score for rollout in rollouts])

    async def _converse(
        self, pending: PendingRollouts, group: int, sample: int, coming: Awaitable[list[Response]]
    ) -> Rollout:
        """Run one conversation, until its environment ends it or it runs out of turns or room."""
        prompt, number = pending.request.prompts[group], next(self._conversations)
        opened = await self.environments.open(prompt, number)
        tokens = prompt.tokens
        observed = _NO_TOKENS
        turns: list[Turn] = []
        messages: list[Message] = []
        reward = 0.0
        lacks_room = False
        while True:
            (reply,) = await coming
            pending.last_reply = time.perf_counter()
            (text,) = self._decode(observed if turns else prompt.tokens, [reply.tokens])
            messages.append({"role": "assistant", "content": text})
            tokens = np.concatenate([tokens, reply.tokens])

            score = opened if opened.error else await self.environments.step(prompt, number, text)
            pending.last_score = time.perf_counter()
            self._tracebacks.show_if_new(score, prompt)
            turns.append(Turn(observed, reply, score.reward))
            reward += score.reward
            if not score.observations or len(turns) == self._max_turns:
                break

            (observation,) = score.observations
            observed = self._observations.tokens(
                int(tokens[-1]), observation.text, observation.role
            )
            if len(tokens) + len(observed) >= self._max_length:
                lacks_room = True
                break
            messages.append({"role": observation.role, "content": observation.text})
            tokens = np.concatenate([tokens, observed])
            coming = self.generator.generate(self._ask(pending.request, group, tokens, 1, sample))

        await self.environments.close(prompt, number)
        (text,) = self._decode(prompt.tokens, [tokens[len(prompt.tokens) :]])
        truncated = lacks_room or any(turn.reply.truncated for turn in turns)
        final = Score(0.0 if score.error else reward, score.error)
        return Rollout(prompt, turns, text, final, truncated, pending.version, messages)

    async def _with_scores(
        self,
        pending: PendingRollouts,
        group: Sequence[Rollout],
        earned: Sequence[Score] | None = None,
    ) -> list[Rollout]:
        """Return a group's rollouts with their final scores."""
        prompt = group[0].prompt
        replies = [self._as_reply(rollout) for rollout in group]
        scores = await self.environments.score(prompt, replies, earned)
        pending.last_score = time.perf_counter()
        for score in scores:
            self._tracebacks.show_if_new(score, prompt)
        return [replace(rollout, score=score) for rollout, score in zip(group, scores, strict=True)]

    def _as_reply(self, rollout: Rollout) -> Reply:
        """Return what a reward sees of a rollout."""
        token_ids = completion_ids = rollout.turns[-1].reply.tokens.tolist()
        if len(rollout.turns) > 1:
            parts = [part for turn in rollout.turns for part in (turn.observed, turn.reply.tokens)]
            completion_ids = np.concatenate(parts).tolist()
        reads_raw_text = self.environments.reads_raw_text(rollout.prompt)
        return Reply(
            text=rollout.messages[-1]["content"],
            raw_text=self._decoder.with_special_tokens(token_ids) if reads_raw_text else "",
            token_ids=token_ids,
            truncated=rollout.truncated,
            messages=rollout.messages,
            completion_ids=completion_ids,
        )

    def _may_converse(self, request: RolloutRequest, prompt: Prompt) -> bool:
        is_scored = request.unscored_tokens is None
        return is_scored and self._max_turns > 1 and self.environments.may_answer(prompt)

    def _ask(
        self, request: RolloutRequest, group: int, tokens: np.ndarray, samples: int, first: int = 0
    ) -> RoutedRequest:
        """Build a request for `samples` replies to `tokens`, from sample `first` of their group on.

        All requests of a group go to the same engine.
        """
        room = self._max_length - len(tokens)
        limit = min(room, self._max_new_tokens or room, request.unscored_tokens or room)
        images = request.prompts[group].images
        seed = None
        if request.prompt_seeds:  # The length tells the turns of a conversation apart.
            entropy = (*request.seed, request.prompt_seeds[group], first, len(tokens))
            seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        return RoutedRequest(
            group, Request(tokens, samples, limit, request.sampling, request.priority, images, seed)
        )

    def _decode(self, context: np.ndarray, replies: Sequence[np.ndarray]) -> list[str]:
        return self._decoder.decode(context.tolist(), [reply.tolist() for reply in replies])


async def _joined(
    request: RolloutRequest, groups: Sequence[Awaitable[list[Rollout]]]
) -> list[Rollout]:
    async def reported(index: int) -> list[Rollout]:
        rollouts = await groups[index]
        if request.on_group:
            request.on_group(index, rollouts)
        return rollouts

    finished = await asyncio.gather(*map(reported, range(len(groups))))
    return [rollout for rollouts in finished for rollout in rollouts]
