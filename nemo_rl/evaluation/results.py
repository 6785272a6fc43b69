"""This module builds the content of results.json, which docs/guides/evaluation.md describes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nemo_rl.config.eval_run import EvalRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.evaluation.inputs import Candidate
from nemo_rl.evaluation.sampling import SamplingPlan
from nemo_rl.evaluation.scores import (
    Grade,
    Grader,
    describe_set,
    lowest_reward,
    score_rows,
    term_means,
)
from nemo_rl.evaluation.uncertainty import (
    CONFIDENCE,
    paired_interval,
    paired_p_value,
    wilson_interval,
)

Results = dict[str, Any]


@dataclass(frozen=True)
class ValidationSet:
    """A set is the rows of one source, with how they are sampled and graded."""

    name: str
    numbers: Sequence[int]
    """These are the positions of its rows among all the rows of the evaluation."""
    prompt_ids: np.ndarray
    """[rows] Rows that have the same prompt have the same number here."""
    plan: SamplingPlan
    grader: Grader


def validation_sets(model: Candidate, plans: Mapping[str, SamplingPlan]) -> list[ValidationSet]:
    """Divide the rows of the evaluation by source."""
    rows, prompts = model.rows, model.prompts
    sets = []
    for owner, source in enumerate(rows.sources):
        name = source.config.display_name
        numbers = np.flatnonzero(rows.owners == owner).tolist()
        ids: dict[object, int] = {}
        keys = [_content(prompt) if (prompt := prompts[number]) else number for number in numbers]
        prompt_ids = np.array([ids.setdefault(key, len(ids)) for key in keys])
        grader = Grader(source.config.environment, model.config)
        sets.append(ValidationSet(name, numbers, prompt_ids, plans[name], grader))
    return sets


def build_results(
    config: EvalRun, sets: Sequence[ValidationSet], grades: Sequence[Mapping[int, list[Grade]]]
) -> Results:
    """Score each set. `grades` has the model's grades by row, and then those of any baseline."""
    results: Results = {"model": config.policy.model_name, "confidence": CONFIDENCE, "sets": {}}
    if config.eval.baseline:
        results |= {"baseline": {"model": config.eval.baseline, "sets": {}}, "differences": {}}
    for subject in sets:
        samples = subject.plan.samples
        k = config.eval.k_value or samples
        metric = config.eval.metric.replace("@k", f"@{k}")
        dropped = [Grade("dropped")] * samples
        by_model = [[own.get(number, dropped) for number in subject.numbers] for own in grades]
        # A missing reward counts the same for both models.
        lowest = min(map(lowest_reward, by_model))
        scores = [score_rows(groups, k, lowest) for groups in by_model]
        results["sets"][subject.name] = _set_results(subject, by_model[0], scores[0], metric)
        if config.eval.baseline:
            of_baseline = _set_results(subject, by_model[1], scores[1], metric)
            results["baseline"]["sets"][subject.name] = of_baseline
            results["differences"][subject.name] = {
                name: _difference(by_row, scores[1][name], subject.prompt_ids)
                for name, by_row in scores[0].items()
            }
    return results


def _content(prompt: Prompt) -> bytes:
    return b"".join([prompt.tokens.tobytes(), *(image.digest for image in prompt.images)])


def _set_results(
    subject: ValidationSet,
    groups: Sequence[Sequence[Grade]],
    scores: Mapping[str, np.ndarray],
    metric: str,
) -> Results:
    intervals = {
        name: wilson_interval(by_row, subject.prompt_ids) for name, by_row in scores.items()
    }
    return {
        "prompts": len(groups),
        **{name: float(by_row.mean()) for name, by_row in scores.items()},
        **term_means(groups),
        "intervals": intervals,
        "metric": metric,
        "score": float(scores[metric].mean()),
        **describe_set(groups),
        "dropped_prompts": sum(group[0].status == "dropped" for group in groups),
        "distinct_prompts": len(np.unique(subject.prompt_ids)),
        "samples_per_prompt": subject.plan.samples,
        "sampling": asdict(subject.plan.sampling),
        "correct_reward": subject.grader.term,
        "correct_threshold": subject.grader.threshold,
        "needs_full_marks": bool(subject.grader.full_marks),
        "wrong_answers_are_told_apart": subject.grader.read_vote is not None,
    }


def _difference(model: np.ndarray, baseline: np.ndarray, prompt_ids: np.ndarray) -> Results:
    p_value = paired_p_value(model - baseline, prompt_ids)
    return {
        "difference": float((model - baseline).mean()),
        "interval": paired_interval(model, baseline, prompt_ids),
        "p_value": p_value,
        "could_be_chance": p_value > 1 - CONFIDENCE,
    }
