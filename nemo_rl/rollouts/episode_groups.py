"""This module runs the episodes of one prompt, and turns them into scored rollouts."""

import asyncio
import time
from dataclasses import replace
from functools import partial

import numpy as np

from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.environments.group import Environments
from nemo_rl.generation.engine import Request, Response
from nemo_rl.generation.generator import Generator, RoutedRequest
from nemo_rl.rollouts.balancer import Balancer, EpisodePlacement
from nemo_rl.rollouts.conversation import Ending
from nemo_rl.rollouts.drivers import Drivers
from nemo_rl.rollouts.episode import ChatCodec, Episode, EpisodeSettings
from nemo_rl.rollouts.group_scorer import GroupScorer
from nemo_rl.rollouts.request import PendingRollouts
from nemo_rl.rollouts.tracebacks import TracebackLog
from nemo_rl.rollouts.types import Rollout, branches_of


class EpisodeGroups:
    """This runs the collector's groups whose samples are more than one reply to the prompt."""

    def __init__(
        self,
        generator: Generator,
        balancer: Balancer,
        environments: Environments,
        codec: ChatCodec,
        scorer: GroupScorer,
        tracebacks: TracebackLog,
        config: RolloutRun,
    ) -> None:
        self._generator = generator
        self._balancer = balancer
        self._environments = environments
        self._codec = codec
        self._scorer = scorer
        self._drivers = Drivers(environments, tracebacks)
        self._config = config

    async def run(self, pending: PendingRollouts, group: int) -> list[Rollout]:
        """Run a group's episodes, and then add what any `rewards` give them.

        No episode waits for the rest of its group until it has ended.
        """
        prompt = pending.request.prompts[group]
        placement = EpisodePlacement(self._balancer, pending.request.samples)

        async def run_episode(sample: int) -> tuple[Episode, Ending]:
            start = partial(self._episode, pending, group, sample, placement)
            try:
                return await self._drivers.run(prompt, start)
            finally:
                placement.end_episode()

        ended = await asyncio.gather(*map(run_episode, range(pending.request.samples)))
        pending.last_score = time.perf_counter()
        rollouts = [self._rollout_of(episode, ending, pending.version) for episode, ending in ended]
        answered = [index for index, rollout in enumerate(rollouts) if rollout.turns]
        if not (answered and self._environments.has_rewards(prompt)):
            return rollouts
        opening = ended[0][0].opening
        replies = []
        for index in answered:
            messages, completion = ended[index][0].last_exchange
            said = [*messages[len(opening) :], completion.message]
            replies.append(self._scorer.as_reply(rollouts[index], completion.text, said))
        earned = [rollouts[index].score for index in answered]
        gives_reward = self._config.env.own[prompt.env_name].gives_reward
        scores = await self._scorer.scores(
            pending, replace(prompt, messages=opening), replies, earned if gives_reward else None
        )
        for index, score in zip(answered, scores, strict=True):
            if gives_reward or not rollouts[index].score.error:
                rollouts[index] = replace(rollouts[index], score=score)
        return rollouts

    def _episode(
        self, pending: PendingRollouts, group: int, sample: int, placement: EpisodePlacement
    ) -> Episode:
        request, config = pending.request, self._config
        prompt = request.prompts[group]
        own = config.env.own[prompt.env_name]
        settings = EpisodeSettings(
            own,
            request.sampling,
            (*request.seed, request.prompt_seeds[group] if request.prompt_seeds else group, sample),
            own.turn_limit(config.rollouts.max_rollout_turns),
            config.policy.max_total_sequence_length,
            config.policy.generation.max_new_tokens,
            request.priority,
        )

        async def generate(asked: Request) -> Response:
            (response,) = await self._generator.generate(RoutedRequest(placement.engine(), asked))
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
