"""This module writes an evaluation's results as text for the console."""

from collections.abc import Iterator, Sequence

from nemo_rl.evaluation.results import Results

_COUNTED_AS_WRONG = {
    "dropped_prompts": "{} prompt(s) were too long to sample",
    "reward_errors": "the reward failed on {} sample(s)",
    "unscored_samples": "no reward applied to {} sample(s)",
}
# The paired test tries too few patterns of signs to tell smaller values of p apart.
_SMALLEST_P = 0.001


def describe(results: Results) -> str:
    """Return a table with a line for each set and metric, and notes on how to read each set."""
    baseline = results.get("baseline")
    lines = [f"Model: {results['model']}"]
    header = ["set", "prompts", "metric", "model"]
    if baseline:
        lines.append(f"Baseline: {baseline['model']}")
        header += ["baseline", "difference", "p"]
    rows = [row for name in results["sets"] for row in _rows(results, name)]
    lines += ["", *_aligned([header, *rows]), ""]
    lines.append(f"Brackets hold {results['confidence']:.0%} confidence intervals.")
    for name, scores in results["sets"].items():
        notes = [*_method(scores), *_caveats(scores, "")]
        if baseline:
            notes += _caveats(baseline["sets"][name], "For the baseline, ")
            notes.append(_verdict(scores["metric"], results["differences"][name]))
        lines += [f"{name}: {note}" for note in notes]
    return "\n".join(lines)


def _rows(results: Results, name: str) -> Iterator[list[str]]:
    scores = results["sets"][name]
    label = [name, str(scores["prompts"])]
    for metric in scores["intervals"]:
        if metric == "cons@1" != scores["metric"]:  # It equals pass@1.
            continue
        row = [*label, metric, _with_interval(scores[metric], scores["intervals"][metric])]
        if "baseline" in results:
            other, gap = results["baseline"]["sets"][name], results["differences"][name][metric]
            row.append(_with_interval(other[metric], other["intervals"][metric]))
            row.append(_with_interval(gap["difference"], gap["interval"], sign="+"))
            row.append(_p_value(gap["p_value"]).removeprefix("= "))
        yield row
        label = ["", ""]


def _with_interval(value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    bounds = ", ".join(f"{bound:{sign}.3f}" for bound in interval or ())
    return f"{value:{sign}.3f} [{bounds}]" if bounds else f"{value:{sign}.3f}"


def _p_value(value: float) -> str:
    return f"< {_SMALLEST_P}" if value < _SMALLEST_P else f"= {value:.2g}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _method(scores: Results) -> Iterator[str]:
    samples, temperature = scores["samples_per_prompt"], scores["sampling"]["temperature"]
    rule = f"its {scores['correct_reward'] or 'reward'} reaches {scores['correct_threshold']:g}"
    if scores["needs_full_marks"]:
        rule = "it gets full marks from the rewards that apply to it"
    yield (
        f"Each prompt got {samples} sample(s) at temperature {temperature:g}, and one passes if "
        f"{rule}."
    )
    if "cons@1" not in scores and not scores["wrong_answers_are_told_apart"]:
        yield "The reward names no answers, so wrong ones vote together and cons is a lower bound."
    if scores["distinct_prompts"] < scores["prompts"]:
        yield f"The intervals count its {scores['distinct_prompts']} distinct prompt(s)."


def _caveats(scores: Results, opening: str) -> Iterator[str]:
    faults = [text.format(scores[key]) for key, text in _COUNTED_AS_WRONG.items() if scores[key]]
    notes = [f"{', and '.join(faults)}; these count as wrong."] if faults else []
    if rate := scores["truncation_rate"]:
        notes.append(f"{rate:.1%} of the samples were cut off by a limit on length.")
    for note in notes:
        sentence = opening + note
        yield sentence[0].upper() + sentence[1:]


def _verdict(metric: str, differences: Results) -> str:
    gap = differences[metric]
    measured = f"({gap['difference']:+.3f}, p {_p_value(gap['p_value'])})"
    if gap["could_be_chance"]:
        return f"The difference in {metric} could be chance {measured}."
    direction = "higher" if gap["difference"] > 0 else "lower"
    return f"The model's {metric} is {direction} than the baseline's, beyond chance {measured}."
