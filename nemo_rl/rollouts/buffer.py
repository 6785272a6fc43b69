"""The rollout buffer decides which groups of rollouts a step trains on.

A draw is the next `num_prompts_per_step` prompts, and a step takes one draw. Under dynamic
sampling, a draw is `batch_multiplier` times as large, and a step takes as many as it needs, up to
`dynamic_sampling_max_gen_batches`. Asynchronous training starts later draws early, but does not
count their rows as used until a step takes them. So the position in the rows, which a checkpoint
keeps, moves just as it does in synchronous training.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import fmean

from torch import Tensor

from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.data.sources.sampler import RowSampler
from nemo_rl.errors import RunStopped
from nemo_rl.generation.settings import training_sampling
from nemo_rl.losses.advantages import are_equal
from nemo_rl.rollouts.collector import TRAINING, Collector
from nemo_rl.rollouts.metrics import environment_metrics, mean_reward, rollout_metrics
from nemo_rl.rollouts.request import EXPOSED, PendingRollouts, RolloutRequest
from nemo_rl.rollouts.reward_shaping import scaled_rewards, shaped_rewards
from nemo_rl.rollouts.types import Rollout, report_errors
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class ScoredGroups:
    """These are some or all of the groups that one step trains on."""

    numbers: Sequence[int]
    """[groups] This is each group's place in the step."""
    rollouts: list[Rollout]
    rewards: Tensor
    """[groups, samples] These are the rewards after scaling and shaping, or NaN if unscored."""
    ages: list[int]
    """For each rollout, this is how many steps the policy has taken since the rollout began."""


@dataclass(frozen=True)
class StepRollouts(ScoredGroups):
    """These are all the groups that one step trains on, with the metrics of all that it sampled."""

    metrics: dict[str, float]


class RolloutBuffer:
    """The buffer starts draws on the collector, and hands them out oldest first.

    `steps_left` estimates how many steps will follow the present one. The buffer never starts more
    draws ahead than that. If the run ends sooner than estimated, some draws that were started may
    go unused.
    """

    def __init__(
        self,
        config: PolicyGradientRun,
        collector: Collector,
        rows: RowSampler[Prompt],
        steps_left: Callable[[], int],
    ) -> None:
        self._config = config
        self._collector = collector
        self._rows = rows
        self._steps_left = steps_left
        self._in_flight: deque[PendingRollouts] = deque()
        self._priorities = count(1)
        self._started: Counter[int] = Counter()
        """This counts the draws that each step has started, so that no two get one seed."""

    @property
    def oldest(self) -> PendingRollouts | None:
        """This is the draw that the next step will take first, if it has been started early."""
        return self._in_flight[0] if self._in_flight else None

    def waves(self, step: int, min_tokens: int, timer: Timer) -> Iterator[ScoredGroups]:
        """Start the draw of `step`, and yield all its groups in waves, as they finish.

        Call `take` afterwards, which checks the whole draw and returns it. The step must use just
        that one draw, as `trains_while_generating` ensures. `FinishOrder` decides the waves.
        """
        assert not self._in_flight
        self._start(self._rows.peek(0), step, in_waves=True)
        while True:
            with timer.marking(EXPOSED):  # `take` adds up the seconds.
                wave = self._collector.next_wave(self._in_flight[0], min_tokens)
            if not wave:
                return
            rollouts = [rollout for group in wave.values() for rollout in group]
            rewards = shaped_rewards(rollouts, self._config)
            yield ScoredGroups(list(wave), rollouts, rewards, ages=[0] * len(rollouts))

    def take(self, step: int, timer: Timer) -> StepRollouts:
        """Block until there are enough groups for `step`, and return them.

        Any further usable groups in the step's draws are discarded. This raises `RunStopped` if
        dynamic sampling reaches its limit of draws first, or if the reward fails on a whole draw.
        """
        settings = self._config.rollouts
        rollouts = self._next_draw(step, timer)
        draws = 1
        while len(usable := self._usable_groups(rollouts)) < settings.num_prompts_per_step:
            if draws == settings.dynamic_sampling_max_gen_batches:
                raise self._too_few_groups(step, len(usable), rollouts)
            rollouts = rollouts + self._next_draw(step, timer)
            draws += 1
        return self._keep(usable[: settings.num_prompts_per_step], rollouts, draws)

    def _next_draw(self, step: int, timer: Timer) -> list[Rollout]:
        """Return the rollouts of the oldest draw, and start up to `max_age` later draws early.

        Every step uses at least one draw, so each of those later draws is used within `max_age`
        steps. That is what limits a rollout's age.
        """
        prompts = self._rows.draw()
        if not self._in_flight:
            self._start(prompts, step)
        ahead = min(self._config.rollouts.asynchrony.max_age, self._steps_left())
        while len(self._in_flight) <= ahead:
            self._start(self._rows.peek(len(self._in_flight) - 1), step)
        rollouts = self._in_flight.popleft().wait(timer)
        report_errors(rollouts)
        return rollouts

    def _start(self, prompts: Sequence[Prompt], step: int, in_waves: bool = False) -> None:
        settings = self._config.rollouts
        request = RolloutRequest(
            prompts,
            settings.num_generations_per_prompt,
            training_sampling(self._config.policy.generation),
            seed=(settings.seed, TRAINING, step, self._started[step]),
            priority=next(self._priorities),
            # While earlier draws run, timing decides a group's engine, but must not pick its seed.
            prompt_seeds=range(len(prompts)) if settings.asynchrony.max_age else (),
            in_waves=in_waves,
        )
        self._started[step] += 1
        self._in_flight.append(self._collector.start(request))

    def _usable_groups(self, rollouts: Sequence[Rollout]) -> list[int]:
        """Return the indices of the groups that may be trained on.

        That is all of them, except that dynamic sampling drops a group whose rewards are all equal
        after scaling and before any penalty for length.
        """
        rewards = scaled_rewards(rollouts, self._config.rollouts)
        if not self._config.rollouts.use_dynamic_sampling:
            return list(range(len(rewards)))
        return (~are_equal(rewards, rewards)).nonzero()[:, 0].tolist()

    def _keep(self, groups: list[int], rollouts: list[Rollout], draws: int) -> StepRollouts:
        settings = self._config.rollouts
        size = settings.num_generations_per_prompt
        kept = [rollouts[group * size + sample] for group in groups for sample in range(size)]
        version = self._collector.generator.weights_version
        assert version is not None
        ages = [version - rollout.version for rollout in kept]
        rewards = shaped_rewards(rollouts, self._config)
        metrics = rollout_metrics(rollouts, rewards)
        metrics |= environment_metrics("train", rollouts, self._config.data.env_names)
        if settings.use_dynamic_sampling:
            metrics["train/filtered_reward"] = rewards[groups].nanmean().item()
            metrics["train/dynamic_sampling_num_gen_batches"] = draws
        if settings.asynchrony.enabled:
            metrics["train/avg_trajectory_age"] = fmean(ages)
            metrics["train/max_trajectory_age"] = max(ages)
        return StepRollouts(range(len(groups)), kept, rewards[groups], ages, metrics)

    def _too_few_groups(self, step: int, usable: int, rollouts: Sequence[Rollout]) -> RunStopped:
        settings = self._config.rollouts
        name, reward = self._config.algorithm, mean_reward(rollouts)
        return RunStopped(
            f"at step {step}, {name}.dynamic_sampling_max_gen_batches="
            f"{settings.dynamic_sampling_max_gen_batches} draws gave {usable} of the "
            f"{settings.num_prompts_per_step} groups with unequal rewards that a step needs. The "
            f"mean reward was {reward:.3g}, so the prompts may be too easy or too hard; change "
            f"them, or raise that limit or {name}.batch_multiplier"
        )
