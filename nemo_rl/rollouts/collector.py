"""The collector turns prompts into scored rollouts.

Each episode is a coroutine that goes back and forth between the generator and its environment.
The coroutines run on the cluster's event loop, so they can go on while the policy trains.
"""

import asyncio
import time
from collections.abc import Awaitable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_rl.cluster.actors import coroutine_result
from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Score
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.rollouts.balancer import Balancer
from nemo_rl.rollouts.episode import ChatCodec, parses_replies
from nemo_rl.rollouts.episode_groups import EpisodeGroups
from nemo_rl.rollouts.finish_order import Wave
from nemo_rl.rollouts.group_scorer import GroupScorer
from nemo_rl.rollouts.request import (
    EXPOSED,
    PendingRollouts,
    RolloutRequest,
    reply_limit,
    seed_from,
)
from nemo_rl.rollouts.tracebacks import TracebackLog
from nemo_rl.rollouts.types import Rollout, Turn
from nemo_rl.tracking.timer import Timer

# Each use of sampling puts one of these into its seed, so that their random streams differ.
TRAINING, VALIDATION, PROBING = range(3)


class Collector:
    """The collector runs rollouts on whatever weights the generator holds."""

    def __init__(
        self,
        generator: Generator,
        environments: Environments,
        chat: ChatTokenizer,
        config: RolloutRun,
    ) -> None:
        self.generator = generator
        self.token_texts = TokenTexts(chat.tokenizer)
        self.environments = environments
        self._config = config
        parses = any(map(parses_replies, config.env.own.values()))
        codec, tracebacks = ChatCodec(chat, generator.spec.stop_token_ids, parses), TracebackLog()
        self._decoder = codec.decoder
        self._scorer = GroupScorer(environments, codec.decoder, tracebacks)
        self._balancer = Balancer(generator.unfinished_samples)
        self._episodes = EpisodeGroups(
            generator, self._balancer, environments, codec, self._scorer, tracebacks, config
        )
        self._started: list[PendingRollouts] = []

    def start(self, request: RolloutRequest) -> PendingRollouts:
        """Send the prompts to the generator, and return without waiting for any reply."""
        version = self.generator.weights_version
        assert version is not None, "the generator has not been given any weights"
        pending = PendingRollouts(request, version)
        loop = self.generator.loop
        pending.future = loop.start(_joined(pending, loop.call(self._submit, pending)))
        self._started = [earlier for earlier in self._started if not earlier.future.done()]
        self._started.append(pending)
        return pending

    def next_wave(self, pending: PendingRollouts, min_tokens: int) -> Wave:
        """Block until `FinishOrder.next_wave` has the next groups of `pending`, and return them."""
        assert pending.request.in_waves
        return pending.wait_for(self.generator.loop.start(pending.order.next_wave(min_tokens)))

    def finish_older_than(self, version: int, timer: Timer) -> None:
        """Block until every rollout that began on earlier weights than `version` has ended."""
        with timer(EXPOSED):
            for pending in self._started:
                if pending.version != version:
                    coroutine_result(pending.future)

    def _submit(self, pending: PendingRollouts) -> list[Coroutine[Any, Any, list[Rollout]]]:
        """Submit all single replies together, and return a coroutine that finishes each group.

        A group's logical time is the decoding step in which it ends, unless there are episodes.
        """
        request = pending.request
        groups = range(len(request.prompts))
        single = [group for group in groups if not self._has_episodes(request, group)]
        engines = self._engines_for(request, single)
        pending.order.by_arrival = len(single) < len(groups)
        counts_steps = request.in_waves and not pending.order.by_arrival
        asked = []
        for group in single:
            on_steps = partial(pending.order.advance, group) if counts_steps else None
            asked.append(RoutedRequest(engines[group], self._ask(request, group), on_steps))
        coming = dict(zip(single, self.generator.submit(asked, request.seed), strict=True))
        return [
            self._score_single_turns(pending, group, coming[group])
            if group in coming
            else self._episodes.run(pending, group)
            for group in groups
        ]

    def _engines_for(self, request: RolloutRequest, groups: Sequence[int]) -> dict[int, int]:
        """Choose the engine of each of these groups of single replies."""
        if request.on_every_engine:
            return {group: group % len(self.generator) for group in groups}
        prompts = {group: request.prompts[group] for group in groups}
        return self._balancer.spread(prompts, request.samples)

    def _has_episodes(self, request: RolloutRequest, group: int) -> bool:
        """Say whether the group's samples are anything but one reply each to its prompt."""
        prompt = request.prompts[group]
        own = self._config.env.own.get(prompt.env_name)
        if request.unscored_tokens or not (own and own.kind):
            return False
        has_one_turn = own.turn_limit(self._config.rollouts.max_rollout_turns) == 1
        return not (own.class_path and has_one_turn) or self.environments.resets(prompt)

    def _ask(self, request: RolloutRequest, group: int) -> Request:
        """Build the request for all the replies to one prompt."""
        prompt, policy = request.prompts[group], self._config.policy
        room = policy.max_total_sequence_length - len(prompt.tokens)
        limit = reply_limit(room, policy.generation.max_new_tokens, request.unscored_tokens)
        seed = None
        if request.prompt_seeds:
            seed = seed_from(*request.seed, request.prompt_seeds[group], 0, len(prompt.tokens))
        sampling, priority = request.sampling, request.priority
        return Request(
            prompt.tokens, request.samples, limit, sampling, priority, prompt.images, seed
        )

    async def _score_single_turns(
        self, pending: PendingRollouts, group: int, coming: Awaitable[list[Response]]
    ) -> list[Rollout]:
        """Score a group's replies in one call, since no observation will follow any of them.

        If the request has `unscored_tokens`, or the prompt has no reward, no environment is called,
        and every reply gets 0.
        """
        prompt, decoder = pending.request.prompts[group], self._decoder
        responses = await coming
        pending.last_reply = time.perf_counter()
        texts = decoder.decode(prompt.tokens.tolist(), [it.tokens.tolist() for it in responses])
        turns = [Turn(prompt.tokens, response, images=prompt.images) for response in responses]
        rollouts = [
            Rollout(prompt, [turn], text, Score(0.0), turn.reply.truncated, pending.version)
            for turn, text in zip(turns, texts, strict=True)
        ]
        if pending.request.unscored_tokens or prompt.env_name == NO_REWARD:
            pending.last_score = time.perf_counter()
            return rollouts
        replies = [
            self._scorer.as_reply(rollout, text, [{"role": "assistant", "content": text}])
            for rollout, text in zip(rollouts, texts, strict=True)
        ]
        scores = await self._scorer.scores(pending, prompt, replies)
        return [replace(it, score=score) for it, score in zip(rollouts, scores, strict=True)]


async def _joined(
    pending: PendingRollouts, groups: Sequence[Awaitable[list[Rollout]]]
) -> list[Rollout]:
    async def reported(index: int) -> list[Rollout]:
        rollouts = await groups[index]
        if pending.request.on_group:
            pending.request.on_group(index, rollouts)
        pending.order.finish(index, rollouts)
        return rollouts

    try:
        finished = await asyncio.gather(*map(reported, range(len(groups))))
    except Exception as error:
        pending.order.fail(error)
        raise
    return [rollout for rollouts in finished for rollout in rollouts]
