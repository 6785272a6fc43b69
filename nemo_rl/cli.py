"""This module is the `nemo-rl` command: it runs a subcommand, and returns an exit status."""

import argparse
import errno
import math
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from nemo_rl.config.algorithms import ALGORITHMS, Algorithm
from nemo_rl.config.base_run import Config
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import QUICK_START, load_config, to_yaml
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.parallel.layout import check_layout
from nemo_rl.redaction import redact_assignments
from nemo_rl.tracking.process import set_up_process

__all__ = ["main"]

_ACCESS_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)
_RANKED_LAYOUTS = 5
_AXES = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline", "dp": "data"}


@set_up_process()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, such as `["grpo", "grpo.seed=1"]`, and return its exit status.

    The status is 0 on success, and 130 after a `KeyboardInterrupt`. It is 2 for a mistake in the
    command, config or data, or for a path to which access is denied. It is 1 for any other error,
    as when a run fails or one of its checks stops it. A failure to write a log or a checkpoint
    during a run gives 1, even if the cause is denied access.

    `--help` and arguments that cannot be parsed raise `SystemExit` instead of returning. So does a
    run that SIGINT, SIGTERM or SIGUSR1 ends early, with a status of 128 plus the signal's number.
    The exception is a SIGINT that stops the run at once, without finishing a step: that is the
    `KeyboardInterrupt` above.
    """
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        arguments.run(arguments)
    except (UserError, RunStopped) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _ACCESS_DENIED and error.filename:
            print(f"error: cannot use {error.filename}: {error.strerror}", file=sys.stderr)
            return 2
        traceback.print_exc()  # Left to Python, it would be printed after redaction ends.
        return 1
    return 0


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments, left_over = parser.parse_known_args(words)
    # When overrides stand both before and after `--config`, argparse leaves the later ones over.
    takes_overrides = "overrides" in arguments
    unknown = [word for word in left_over if word.startswith("-") or not takes_overrides]
    if unknown:
        # The error gives the word's position and does not quote it: it may be part of a secret.
        positions = [str(number) for number, word in enumerate(words, 1) if word in unknown]
        arguments.parser.error(
            f"unrecognized arguments: number {', '.join(positions)}, counting from the command"
        )
    if left_over:
        arguments.overrides += left_over
    return arguments


class _RedactingParser(argparse.ArgumentParser):
    """This parser redacts argparse's own messages, which quote the word that they refuse."""

    def error(self, message: str) -> NoReturn:
        super().error(redact_assignments(message))


_Command = Callable[[argparse.Namespace], None]


def _parser() -> argparse.ArgumentParser:
    parser = _RedactingParser(prog="nemo-rl", description="RL post-training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: _Command, summary: str, config: Path | None = QUICK_START
    ) -> argparse.ArgumentParser:
        """Add a command. `config` is its default config file, or None if it reads no config."""
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run, parser=command)
        if config:
            command.add_argument("--config", default=config, help=f"default: configs/{config.name}")
            command.add_argument("overrides", nargs="*", help="key=value, +key=value or ~key")
        return command

    for name, algorithm in ALGORITHMS.items():
        add(name, partial(_train, algorithm), algorithm.summary, algorithm.default_config)
    add("eval", _eval, "score a model on a config's validation rows")
    _add_audit_arguments(add("audit", _audit, "try the reward on replies that should not be paid"))
    add("doctor", _doctor, "find out why trainer and generator disagree")
    add("config", _config, "print the resolved, validated config")
    preview = add("preview", _preview, "show the first rows as the model will see them")
    preview.add_argument("--rows", type=_count, default=5, metavar="N", help="default: 5")
    preview.add_argument("--json", action="store_true", help="print one JSON object for each row")
    plan = add("plan", _plan, "check the layout, and estimate GPU memory")
    plan.add_argument(
        "--choose", action="store_true", help="rank the layouts that fit by their predicted speed"
    )
    summary = "compare the trainer with transformers, on a small model like NAME"
    _add_check_model_arguments(add("check-model", _check_model, summary, config=None))
    export = add("export", _export, "write a checkpoint as a Hugging Face folder", config=None)
    _add_export_arguments(export)
    report = add("report", _report, "write an HTML page of runs' curves and samples", config=None)
    _add_report_arguments(report)
    return parser


def _add_audit_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--rows", type=_count, default=32, metavar="N", help="rows of each source; default: 32"
    )
    command.add_argument(
        "--template",
        metavar="TEXT",
        help="how a reply gives its answer, such as 'Result: {}'",
    )
    command.add_argument(
        "--column", metavar="NAME", help="column of right replies; by default the row's answer"
    )


def _add_check_model_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME", help="a hub name, a folder or a config.json")
    axes = command.add_argument_group(
        "axes", "With none of these, every axis that the model allows has a size of 2."
    )
    for flag, axis in _AXES.items():
        axes.add_argument(f"--{flag}", type=_count, metavar="N", help=f"{axis}-parallel size")
    axes.add_argument("--sp", action="store_true", help="use sequence parallelism")
    command.add_argument(
        "--seed", type=_count, default=1, metavar="N", help="of the weights and tokens; default: 1"
    )


def _add_export_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("checkpoint", type=Path, metavar="CHECKPOINT_STEP_DIR")
    command.add_argument("target", type=Path, metavar="OUT_DIR")
    command.add_argument(
        "--adapter",
        action="store_true",
        help="write LoRA's adapters for peft, and do not merge them",
    )
    command.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="dtype of the weights; by default the narrowest that keeps what was trained",
    )
    command.add_argument(
        "--base-model", help="where the starting model is now: a folder or a hub name"
    )


def _add_report_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "log_dirs",
        type=Path,
        nargs="+",
        metavar="LOG_DIR",
        help="a run's log folder, such as logs/exp_001, or a folder of such folders",
    )
    command.add_argument(
        "-o", "--output", type=Path, default="report.html", help="default: report.html"
    )
    command.add_argument(
        "--steps",
        type=_step_ranges,
        default=[],
        help="steps whose samples the page must hold in full, such as 7,100-103",
    )
    command.add_argument(
        "--text-mb",
        type=_megabytes,
        default=30,
        metavar="MB",
        help="room in the page for the samples of the other steps; default: 30",
    )


def _step_ranges(text: str) -> list[range]:
    matches = [re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip()) for part in text.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if len(ranges) < len(matches) or not all(ranges):
        raise argparse.ArgumentTypeError(f"expected steps such as 7,100-103, not {text!r}")
    return ranges


def _megabytes(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number that is 0 or more, not {text!r}")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


# Each command does its own imports, because torch and Ray take seconds and `config` needs neither.


def _train(algorithm: Algorithm, arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    config = load_config(arguments.config, arguments.overrides, algorithm.config_class)
    algorithm.load().run(config, started)


def _eval(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides, EvalRun)
    from nemo_rl.evaluation.command import run_eval

    run_eval(config)


def _training_config(arguments: argparse.Namespace) -> Config:
    config = load_config(arguments.config, arguments.overrides)
    if not config.data.train:
        raise UserError(f"{arguments.config} has no data.train; add it, or run nemo-rl eval")
    return config


def _audit(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    if not isinstance(config, PolicyGradientRun) or isinstance(config, EvalRun):
        config = load_config(arguments.config, arguments.overrides, GRPORun)  # This says why not.
    from nemo_rl.diagnostics.audit.command import AuditOptions, run_audit

    run_audit(config, AuditOptions(arguments.rows, arguments.template, arguments.column))


def _doctor(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    if not isinstance(config, RolloutRun) or isinstance(config, EvalRun):
        config = load_config(arguments.config, arguments.overrides, GRPORun)  # This says why not.
    from nemo_rl.diagnostics.doctor import run_doctor

    run_doctor(config)


def _config(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    check_layout(config.policy.layout, len(config.policy_devices))
    print(to_yaml(config), end="")


def _preview(arguments: argparse.Namespace) -> None:
    config = _training_config(arguments)
    with redirect_stdout(sys.stderr):  # A library's prints must not end up between the rows.
        from nemo_rl.diagnostics.preview import preview

        rows = preview(config, arguments.rows)
    with suppress(BrokenPipeError):  # The reader, such as `head`, has seen enough.
        for number, row in enumerate(rows, 1):
            print(row.as_json() if arguments.json else row.as_text(number), flush=True)


def _plan(arguments: argparse.Namespace) -> None:
    config = _training_config(arguments)
    from nemo_rl.plan.planning import make_chooser, make_plan
    from nemo_rl.plan.report import describe, describe_ranking, refuse_unless_it_fits

    if arguments.choose:
        chooser = make_chooser(config)
        if ranked := chooser.fastest(_RANKED_LAYOUTS):
            print(describe(ranked[0].plan), describe_ranking(chooser, ranked), sep="\n\n")
            return
        print("No layout fits these GPUs with the config's other settings.", end="\n\n")
    plan = make_plan(config)
    print(describe(plan), end="\n\n", flush=True)
    refuse_unless_it_fits(plan)
    print(f"It fits on {plan.gpu.name}.")


def _check_model(arguments: argparse.Namespace) -> None:
    from nemo_rl.cluster.local_ranks import start_fork_server

    start_fork_server(["nemo_rl.diagnostics.check_model.comparison"])
    from nemo_rl.diagnostics.check_model.command import Axes, check_model

    given = {flag: size for flag in (*_AXES, "sp") if (size := getattr(arguments, flag))}
    check_model(arguments.name, Axes(**given) if given else None, arguments.seed)


def _report(arguments: argparse.Namespace) -> None:
    from nemo_rl.report.page import write_report

    text_bytes = arguments.text_mb * 1e6
    print(write_report(arguments.log_dirs, arguments.output, text_bytes, arguments.steps))


def _export(arguments: argparse.Namespace) -> None:
    from nemo_rl.checkpoint.export import export, export_adapter

    write = export_adapter if arguments.adapter else export
    dtype = write(arguments.checkpoint, arguments.target, arguments.dtype, arguments.base_model)
    print(f"Exported to {arguments.target} in {dtype}")
