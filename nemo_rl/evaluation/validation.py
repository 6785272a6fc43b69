"""This module validates the policy during training, and returns the result as metrics."""

from collections import defaultdict
from collections.abc import Sequence

from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.evaluation.sampling import Record, sample_groups, validation_plans
from nemo_rl.evaluation.scores import Grader, describe_set, lowest_reward, score_rows
from nemo_rl.rollouts.collector import VALIDATION, Collector
from nemo_rl.rollouts.metrics import environment_metrics, validation_metrics
from nemo_rl.rollouts.types import Rollout, report_errors


def validate(
    collector: Collector, prompts: Sequence[Prompt], config: RolloutRun, step: int
) -> tuple[dict[str, float], list[Record], list[Rollout]]:
    """Sample `prompts` from the generator's present weights. Return metrics, records and rollouts.

    If the reward fails on every sample, this raises `RunStopped`.
    """
    groups: list[list[Rollout]] = [[] for _ in prompts]
    records: list[list[Record]] = [[] for _ in prompts]

    def keep(group: list[Rollout], of_group: list[Record]) -> None:
        number = of_group[0]["group"]
        groups[number], records[number] = group, of_group

    seed = (config.rollouts.seed, VALIDATION, step)
    numbered, batch_size = dict(enumerate(prompts)), config.rollouts.val_batch_size
    sample_groups(collector, numbered, validation_plans(config), seed, batch_size, keep)

    rollouts = [rollout for group in groups for rollout in group]
    report_errors(rollouts)
    metrics = validation_metrics(groups) | _set_metrics(records, config)
    metrics |= environment_metrics("validation", rollouts, config.data.env_names)
    return metrics, [record for of_group in records for record in of_group], rollouts


def _set_metrics(groups: Sequence[Sequence[Record]], config: RolloutRun) -> dict[str, float]:
    """Score each source apart. The K of pass@K and cons@K is the number of samples of a row."""
    graders = {name: Grader(name, config) for name in config.data.env_names - {NO_REWARD}}
    by_source = defaultdict(list)
    for group in groups:
        if grader := graders.get(group[0]["environment"]):
            by_source[group[0]["source"]].append([grader.grade(record) for record in group])
    metrics: dict[str, float] = {}
    for source, grades in by_source.items():
        scores = score_rows(grades, k=len(grades[0]), lowest=lowest_reward(grades))
        values = {name: float(by_row.mean()) for name, by_row in scores.items()}
        values |= describe_set(grades) | {"prompts": len(grades)}
        metrics |= {f"validation/sets/{source}/{name}": value for name, value in values.items()}
    return metrics
