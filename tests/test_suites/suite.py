"""This program runs a recipe and checks its metrics. The scripts start it through common.sh."""

import argparse
import sys
from pathlib import Path

from nemo_rl import cli
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.files import expanded
from tests.test_suites.checks import Check, read_metrics


def parser():
    """Return the parser. Its help hides the options that the script itself passes."""
    parser = argparse.ArgumentParser(prog="NAME.sh", allow_abbrev=False)
    rehearsals = parser.add_mutually_exclusive_group()
    for name, device, text in (
        ("--rehearse", "cpu", "on a CPU, with a tiny model"),
        ("--rehearse-on-gpu", "cuda", "likewise, on one GPU that emulates several"),
    ):
        rehearsals.add_argument(name, dest="device", action="store_const", const=device, help=text)
    parser.add_argument("overrides", nargs="*", help="key=value, as for nemo-rl")
    from_the_script = {"help": argparse.SUPPRESS}
    parser.add_argument("--recipe", type=Path, required=True, **from_the_script)
    for name in ("--nodes", "--steps", "--minutes"):
        parser.add_argument(name, type=int, required=True, **from_the_script)
    for name in ("--check", "--trained-model-check"):
        parser.add_argument(name, action="append", default=[], **from_the_script)
    return parser


def main(argv=None):
    """Return 0 for a pass, 1 if the run stopped short or failed a check, and 2 for a mistake."""
    try:
        return _run(parser().parse_intermixed_args(argv))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _run(script):
    steps = script.steps
    recipe = load_config(script.recipe)
    checks = [Check.parse(text, steps) for text in script.check]
    for_trained = [Check.parse(text, steps) for text in script.trained_model_check]
    if not checks:
        raise UserError("the script states no CHECKS")
    hours, minutes = divmod(script.minutes, 60)
    overrides = [
        f"cluster.num_nodes={script.nodes}",
        f"{recipe.algorithm}.max_num_steps={steps}",
        f"checkpointing.checkpoint_must_save_by=00:{hours:02}:{minutes:02}:00",
    ]
    if device := script.device:
        from tests.test_suites import rehearsal  # It imports torch, which takes seconds.

        folder = "results/rehearsals" if device == "cpu" else "results/gpu_rehearsals"
        overrides += rehearsal.prepare(recipe, Path(folder, script.recipe.stem), device)
        checks = [check.shrunk(steps, rehearsal.STEPS) for check in checks]
        checks += rehearsal.checks(recipe, device)
        steps = rehearsal.STEPS
        skipped = for_trained
    else:
        checks += for_trained
        skipped = []
    overrides += script.overrides

    if status := cli.main([recipe.algorithm, "--config", str(script.recipe), *overrides]):
        print(f"FAIL  the run ended with status {status}")
        return status
    log_dir = expanded(load_config(script.recipe, overrides).logger.log_dir)
    return _report(read_metrics(log_dir), steps, checks, skipped)


def _report(metrics, steps, checks, skipped):
    """Print each check's verdict, and return the exit status."""
    reached = max(metrics, default=0)
    if reached < steps:
        print(f"FAIL  the log ends at step {reached} of {steps}; run the script again to resume")
        return 1
    verdicts = [check.verdict(metrics) for check in checks]
    for check, (holds, evidence) in zip(checks, verdicts, strict=True):
        print(f"{'PASS' if holds else 'FAIL'}  {check}: {evidence}")
    for check in skipped:
        print(f"SKIP  {check}: it means nothing for a random model")
    return 0 if all(holds for holds, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
