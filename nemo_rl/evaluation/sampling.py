"""This module says how each validation set is sampled, and draws its samples."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.errors import UserError
from nemo_rl.generation.settings import top_k_limit, training_sampling, validation_sampling
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.records import sample_records
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import Rollout
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

Record = dict[str, Any]
"""A record describes one sample, as the log of samples does. Its `group` numbers its row."""


class SamplingPlan(NamedTuple):
    """Each row of a set gets this many samples, from this distribution."""

    samples: int
    sampling: Sampling


def validation_plans(config: RolloutRun) -> dict[str, SamplingPlan]:
    """Return each set's plan, by name, for validation during training.

    If the `val_` keys are greedy, several samples would all be the same, so they are drawn as in
    training.
    """
    generation = config.policy.generation
    plans = {}
    for source in config.data.scored_sources:
        samples = config.rollouts.val_num_generations_per_prompt * source.repeat
        sampling = validation_sampling(generation)
        if samples > 1 and sampling.is_greedy:
            sampling = training_sampling(generation)
        plans[source.display_name] = SamplingPlan(samples, sampling)
    return plans


def evaluation_plans(config: EvalRun) -> dict[str, SamplingPlan]:
    """Return each set's plan, by name, for `nemo-rl eval`.

    One sample is drawn as in validation, and several as in training, except for the settings that
    the `eval` section gives. Several greedy samples are refused.
    """
    generation = config.policy.generation
    changes = config.eval.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
    if "top_k" in changes:
        changes["top_k"] = top_k_limit(changes["top_k"])
    plans = {}
    for source in config.data.scored_sources:
        samples = config.samples_per_prompt * source.repeat
        usual = training_sampling(generation) if samples > 1 else validation_sampling(generation)
        sampling = replace(usual, **changes)
        if samples > 1 and sampling.is_greedy:
            raise UserError(
                f"temperature {sampling.temperature:g} with top_k {sampling.top_k or 'off'} is "
                f"greedy, so the {samples} samples of each row of {source.display_name} would be "
                "the same; raise eval.temperature or eval.top_k, or draw one sample"
            )
        plans[source.display_name] = SamplingPlan(samples, sampling)
    return plans


def sample_groups(
    collector: Collector,
    prompts: Mapping[int, Prompt],
    plans: Mapping[str, SamplingPlan],
    seed: Sequence[int],
    batch_size: int,
    on_group: Callable[[list[Rollout], list[Record]], None],
) -> None:
    """Sample and score a group of rollouts for each of `prompts`, `batch_size` prompts at a time.

    `on_group` gets each group and its records as soon as it ends, on the event loop's thread.

    A prompt's key in `prompts` and `seed` decide its random stream. So a row that was cut short by
    a kill gets the same samples again. Fresh ones would favor short replies, which end sooner.
    """

    def finished(numbers: Sequence[int], index: int, rollouts: list[Rollout]) -> None:
        records = sample_records(rollouts, len(rollouts), collector.token_texts)
        on_group(rollouts, [record | {"group": numbers[index]} for record in records])

    by_plan = defaultdict(list)
    for number, prompt in prompts.items():
        by_plan[plans[prompt.source]].append(number)
    for plan, numbers in by_plan.items():
        for start in range(0, len(numbers), batch_size):
            batch = numbers[start : start + batch_size]
            request = RolloutRequest(
                [prompts[number] for number in batch],
                plan.samples,
                plan.sampling,
                seed,
                prompt_seeds=batch,
                on_group=partial(finished, batch),
            )
            collector.start(request).wait(Timer())
