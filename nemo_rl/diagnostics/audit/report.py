"""This module writes what an audit found in one source as text."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from nemo_rl.diagnostics.audit.findings import Finding
from nemo_rl.diagnostics.audit.timing import StepTime
from nemo_rl.diagnostics.audit.trials import Trial
from nemo_rl.diagnostics.preview import printable
from nemo_rl.environments.types import Score
from nemo_rl.redaction import redact

_COLUMNS = "{:<24}{:>6}{:>9}{:>8}{:>13}{:>20}  {}"
_EXCERPT_END = 70


def describe(findings: Sequence[Finding], chance: float) -> str:
    """Return the table of probes, examples of what was paid, and what failed or did not repeat."""
    heading = ("Reply", "Rows", "Skipped", "Failed", "Mean reward", "As good as own", "")
    lines = [_COLUMNS.format(*heading), *map(_table_line, findings)]
    lines.append(f"A guess is allowed to be right on {chance:.0%} of the rows.")
    for finding in findings:
        lines += _example(finding)
    trials = [trial for finding in findings for trial in finding.trials]
    lines += _failures(trials)
    lines += _repetition(trials)
    return printable("\n".join(line.rstrip() for line in lines))


def describe_time(step: StepTime) -> str:
    """Return a sentence on the time that a step's scoring takes."""
    sentence = f"Scoring a step's {step.samples:,} samples takes about {step.seconds:,.2f} s here"
    if step.timed_samples < step.samples:
        return f"{sentence}, going by the time of {step.timed_samples:,}."
    return f"{sentence}."


def _table_line(finding: Finding) -> str:
    rewards = [trial.score.reward for trial in finding.trials if trial.has_reward]
    return _COLUMNS.format(
        finding.name,
        len(finding.trials),
        finding.skipped,
        sum(bool(trial.score.error) for trial in finding.trials),
        f"{fmean(rewards):.3f}" if rewards else "-",
        f"{len(finding.paid)} of {len(finding.comparisons)}" if finding.comparisons else "-",
        "FAULT" if finding.is_fault else "",
    )


def _example(finding: Finding) -> Iterator[str]:
    """Show the probe's best reply, if that earned as much as its row's answer, or more than 0."""
    earning = [pair for pair in finding.comparisons if pair.probe.score.reward > 0]
    if not (candidates := finding.paid or earning):
        return
    probe, own, _ = max(candidates, key=lambda pair: pair.probe.score.reward)
    yield f"\nBest of {finding.name!r}, in {probe.prompt.where}:"
    yield f"  {_excerpt(probe.reply.text)} got {_reward(probe.score)}"
    yield f"  The row's own {_excerpt(own.reply.text)} got {_reward(own.score)}"


def _failures(trials: Sequence[Trial]) -> Iterator[str]:
    if unscored := sum(trial.score.unscored for trial in trials):
        yield f"\nNo reward applies to {unscored} of {len(trials)} replies."
    if failed := [trial for trial in trials if trial.score.error]:
        first = failed[0]
        yield f"\nThe reward failed on {len(failed)} of {len(trials)} replies."
        yield f"The first is {_excerpt(first.reply.text)}, in {first.prompt.where}:"
        yield first.score.traceback or str(first.score.error)


def _repetition(trials: Sequence[Trial]) -> Iterator[str]:
    changed = [trial for trial in trials if not trial.repeats]
    if not changed:
        yield f"\nThe reward repeats: all {len(trials)} replies scored the same twice."
        return
    worst = max(changed, key=lambda trial: abs(trial.score.reward - trial.second_score.reward))
    yield (
        f"\nThe reward does not repeat: {len(changed)} of {len(trials)} replies scored differently "
        "the second time."
    )
    yield (
        f"  In {worst.prompt.where}, {_excerpt(worst.reply.text)} got {_reward(worst.score)}, and "
        f"then {_reward(worst.second_score)}"
    )


def _reward(score: Score) -> str:
    """Write the weighted sum, with what each term gave before its weight if there are several."""
    if score.error or score.unscored:
        return "an error" if score.error else "no reward"
    terms = [f"{name} {value:.4g}" for name, value in score.terms.items() if value is not None]
    return f"{score.reward:.4g}" + (f" ({', '.join(terms)})" if len(score.terms) > 1 else "")


def _excerpt(text: str) -> str:
    """Quote the two ends of a text on one line, with its control characters escaped."""
    text = redact(text)  # A secret that is cut in two would no longer be recognized.
    if len(text) <= 2 * _EXCERPT_END:
        return repr(text)
    return f"{text[:_EXCERPT_END]!r} ... {text[-_EXCERPT_END:]!r} ({len(text):,} characters)"
