"""The collector turns prompts into scored rollouts.

Each episode is a coroutine that goes back and forth between the generator and its environment.
The coroutines run on the cluster's event loop, so they can go on while the policy trains.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from nemo_rl.cluster.actors import coroutine_result
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.chat.contexts import shared_length
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Message, Reply, Score
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.rollouts.conversation import Ending
from nemo_rl.rollouts.drivers import Drivers
from nemo_rl.rollouts.episode import ChatCodec, Episode, EpisodeSettings
from nemo_rl.rollouts.tracebacks import TracebackLog
from nemo_rl.rollouts.types import Branch, Rollout, Turn, branches_of, chain_to
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

# Each use of sampling puts one of these into its seed, so that their random streams differ.
TRAINING, VALIDATION, PROBING = range(3)

_EXPOSED = "exposed_generation"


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
    last_reply: float = field(default_factory=time.perf_counter)
    last_score: float = field(default_factory=time.perf_counter)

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
        self, generator: Generator, environments: Environments, chat: ChatTokenizer, config: GRPORun
    ) -> None:
        self.generator = generator
        self.token_texts = TokenTexts(chat.tokenizer)
        self.environments = environments
        self._config = config
        self._codec = ChatCodec(chat, generator.spec.stop_token_ids)
        self._tracebacks = TracebackLog()
        self._drivers = Drivers(environments, self._tracebacks)
        self._started: list[PendingRollouts] = []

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
        """Submit all single replies together, and return a coroutine that finishes each group."""
        request = pending.request
        groups = range(len(request.prompts))
        single = [group for group in groups if not self._has_episodes(request, group)]
        asked = [RoutedRequest(group, self._ask(request, group)) for group in single]
        coming = dict(zip(single, self.generator.submit(asked, request.seed), strict=True))
        return [
            self._score_single_turns(pending, group, coming[group])
            if group in coming
            else self._score_episodes(pending, group)
            for group in groups
        ]

    def _has_episodes(self, request: RolloutRequest, group: int) -> bool:
        """Say whether the group's samples are anything but one reply each to its prompt."""
        prompt = request.prompts[group]
        own = self._config.env.own.get(prompt.env_name)
        if request.unscored_tokens or not (own and own.kind):
            return False
        has_one_turn = own.turn_limit(self._config.grpo.max_rollout_turns) == 1
        return not (own.class_path and has_one_turn) or self.environments.resets(prompt)

    def _ask(self, request: RolloutRequest, group: int) -> Request:
        """Build the request for all the replies to one prompt."""
        prompt, policy = request.prompts[group], self._config.policy
        room = policy.max_total_sequence_length - len(prompt.tokens)
        limit = min(room, policy.generation.max_new_tokens or room, request.unscored_tokens or room)
        seed = None
        if request.prompt_seeds:
            entropy = (*request.seed, request.prompt_seeds[group], 0, len(prompt.tokens))
            seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        sampling, priority = request.sampling, request.priority
        return Request(
            prompt.tokens, request.samples, limit, sampling, priority, prompt.images, seed
        )

    async def _score_single_turns(
        self, pending: PendingRollouts, group: int, coming: Awaitable[list[Response]]
    ) -> list[Rollout]:
        """Score a group's replies in one call, since no observation will follow any of them.

        If the request has `unscored_tokens`, no environment is called, and every reply gets 0.
        """
        prompt, decoder = pending.request.prompts[group], self._codec.decoder
        responses = await coming
        pending.last_reply = time.perf_counter()
        texts = decoder.decode(prompt.tokens.tolist(), [it.tokens.tolist() for it in responses])
        turns = [Turn(prompt.tokens, response, images=prompt.images) for response in responses]
        rollouts = [
            Rollout(prompt, [turn], text, Score(0.0), turn.reply.truncated, pending.version)
            for turn, text in zip(turns, texts, strict=True)
        ]
        if pending.request.unscored_tokens:
            pending.last_score = time.perf_counter()
            return rollouts
        replies = [
            self._as_reply(rollout, text, [{"role": "assistant", "content": text}])
            for rollout, text in zip(rollouts, texts, strict=True)
        ]
        scores = await self._scores(pending, prompt, replies)
        return [replace(it, score=score) for it, score in zip(rollouts, scores, strict=True)]

    async def _score_episodes(self, pending: PendingRollouts, group: int) -> list[Rollout]:
        """Run a group's episodes, and then add what any `rewards` give them.

        No episode waits for the rest of its group until it has ended.
        """
        prompt = pending.request.prompts[group]
        starts = [
            partial(self._episode, pending, group, it) for it in range(pending.request.samples)
        ]
        ended = await asyncio.gather(*(self._drivers.run(prompt, start) for start in starts))
        pending.last_score = time.perf_counter()
        rollouts = [self._rollout_of(episode, ending, pending.version) for episode, ending in ended]
        answered = [index for index, rollout in enumerate(rollouts) if rollout.turns]
        if not (answered and self.environments.has_rewards(prompt)):
            return rollouts
        opening = ended[0][0].opening
        replies = []
        for index in answered:
            messages, completion = ended[index][0].last_exchange
            said = [*messages[len(opening) :], completion.message]
            replies.append(self._as_reply(rollouts[index], completion.text, said))
        earned = [rollouts[index].score for index in answered]
        gives_reward = self._config.env.own[prompt.env_name].gives_reward
        scores = await self._scores(
            pending, replace(prompt, messages=opening), replies, earned if gives_reward else None
        )
        for index, score in zip(answered, scores, strict=True):
            if gives_reward or not rollouts[index].score.error:
                rollouts[index] = replace(rollouts[index], score=score)
        return rollouts

    def _episode(self, pending: PendingRollouts, group: int, sample: int) -> Episode:
        """Return a new episode. All requests of a group go to the same engine."""
        request, config = pending.request, self._config
        prompt = request.prompts[group]
        own = config.env.own[prompt.env_name]
        settings = EpisodeSettings(
            own,
            request.sampling,
            (*request.seed, request.prompt_seeds[group] if request.prompt_seeds else group, sample),
            own.turn_limit(config.grpo.max_rollout_turns),
            config.policy.max_total_sequence_length,
            config.policy.generation.max_new_tokens,
            request.priority,
        )

        async def generate(asked: Request) -> Response:
            (response,) = await self.generator.generate(RoutedRequest(group, asked))
            pending.last_reply = time.perf_counter()
            return response

        return Episode(prompt, settings, self._codec, generate)

    def _rollout_of(self, episode: Episode, ending: Ending, version: int) -> Rollout:
        branches = branches_of(episode.turns)
        texts = []
        for branch in branches:
            context, *rest = branch.parts[2 * branch.inherited :]
            texts += self._codec.decoder.decode(context.tolist(), [np.concatenate(rest).tolist()])
        truncated = ending.lacks_room or any(turn.reply.truncated for turn in episode.turns)
        counts = {**episode.counts, "extra_branches": len(branches[1:])}
        text = "\n\n".join(texts)
        return Rollout(
            episode.prompt, episode.turns, text, ending.score, truncated, version, counts
        )

    async def _scores(
        self,
        pending: PendingRollouts,
        prompt: Prompt,
        replies: Sequence[Reply],
        earned: Sequence[Score] | None = None,
    ) -> list[Score]:
        scores = await self.environments.score(prompt, replies, earned)
        pending.last_score = time.perf_counter()
        for score in scores:
            self._tracebacks.show_if_new(score.traceback, prompt)
        return scores

    def _as_reply(self, rollout: Rollout, text: str, messages: Sequence[Message]) -> Reply:
        """Return what a reward sees of a rollout, whose last reply is `text`."""
        turns = rollout.turns
        token_ids = completion_ids = turns[-1].reply.tokens.tolist()
        if len(turns) > 1:
            tokens = np.concatenate(Branch(chain_to(len(turns) - 1, turns), 0).parts)
            completion_ids = tokens[shared_length(tokens, turns[0].observed) :].tolist()
        reads_raw_text = self.environments.reads_raw_text(rollout.prompt)
        return Reply(
            text=text,
            raw_text=self._codec.decoder.with_special_tokens(token_ids) if reads_raw_text else "",
            token_ids=token_ids,
            truncated=rollout.truncated,
            messages=messages,
            completion_ids=completion_ids,
        )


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
