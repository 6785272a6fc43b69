"""The `nemo-rl` command."""

import argparse
import errno
import io
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from nemo_rl.config.algorithms import ALGORITHMS
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.load import QUICK_START, SFT_EXAMPLE, load_config, to_yaml
from nemo_rl.config.sft import SFTRun
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.parallel.layout import check_layout
from nemo_rl.redaction import HIDDEN, ends_in_secret, redact_assignments, redacted_output

__all__ = ["main"]

_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def _process_set_up() -> Iterator[None]:
    """Set this process up for one command, and put everything back afterwards.

    `main` may be called from a notebook, a test or a user's program, which goes on after it.
    """
    with ExitStack() as cleanup:
        if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
            os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
            cleanup.callback(os.environ.pop, "HF_HUB_DISABLE_TELEMETRY", None)
        cleanup.enter_context(_utf8_stdout())
        cleanup.enter_context(redacted_output())
        cleanup.enter_context(_logging_to_stderr())
        yield


@contextmanager
def _utf8_stdout() -> Iterator[None]:
    """Print in UTF-8 in any locale, so that a printed config loads like the files that we save."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper):  # A notebook's stream has no encoding to change.
        yield
        return
    encoding, errors = stdout.encoding, stdout.errors
    stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        with suppress(OSError):  # This flushes, and the reader of a pipe may have left.
            stdout.reconfigure(encoding=encoding, errors=errors)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Send our log to the current stderr alone. A caller's handlers would not redact secrets."""
    logger = logging.getLogger("nemo_rl")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagate


@_process_set_up()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake, 1 for a stopped run."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse leaves over any overrides that follow `--config` when others come before it.
    if rest and (arguments.run is _export or any(word.startswith("-") for word in rest)):
        words = sys.argv[1:] if argv is None else argv
        cut_off = {word for previous, word in pairwise(words) if ends_in_secret(previous)}
        shown = (HIDDEN if word in cut_off else word for word in rest)
        parser.error(f"unrecognized arguments: {' '.join(shown)}")
    if rest:
        arguments.overrides += rest
    try:
        arguments.run(arguments)
    except (UserError, RunStopped) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DENIED and error.filename:
            print(f"error: cannot use {error.filename}: {error.strerror}", file=sys.stderr)
            return 2
        traceback.print_exc()  # Here, where secrets are hidden.
        return 1
    return 0


class _RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_assignments(message))


def _parser() -> argparse.ArgumentParser:
    parser = _RedactingParser(prog="nemo-rl", description="RL post-training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, default, summary in (
        ("grpo", _grpo, QUICK_START, "train with GRPO"),
        ("sft", _sft, SFT_EXAMPLE, "fine-tune on examples"),
        ("doctor", _doctor, QUICK_START, "find out why trainer and generator disagree"),
        ("config", _config, QUICK_START, "print the resolved, validated config"),
        ("preview", _preview, QUICK_START, "show the first rows as the model will see them"),
        ("plan", _plan, QUICK_START, "check the layout, and estimate GPU memory"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--config", default=default, help=f"default: configs/{default.name}")
        command.add_argument("overrides", nargs="*", help="key=value, +key=value or ~key")
        command.set_defaults(run=run)
    command = commands.choices["preview"]
    command.add_argument("--rows", type=_count, default=5, metavar="N", help="default: 5")
    command.add_argument("--json", action="store_true", help="print one JSON object for each row")
    summary = "write a checkpoint as a Hugging Face folder"
    command = commands.add_parser("export", help=summary, description=summary)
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
    command.set_defaults(run=_export)
    return parser


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


# Each command imports what it needs: torch and Ray take seconds, and `config` needs neither.


def _grpo(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    config = load_config(arguments.config, arguments.overrides, GRPORun)
    ALGORITHMS["grpo"].load().run(config, started)


def _sft(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    config = load_config(arguments.config, arguments.overrides, SFTRun)
    ALGORITHMS["sft"].load().run(config, started)


def _doctor(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides, GRPORun)
    from nemo_rl.diagnostics.doctor import run_doctor

    run_doctor(config)


def _config(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    check_layout(config.policy.layout, len(config.policy_devices))
    print(to_yaml(config), end="")


def _preview(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not come between the rows.
        from nemo_rl.diagnostics.preview import preview

        rows = preview(config, arguments.rows)
    with suppress(BrokenPipeError):  # The reader, such as `head`, has seen enough.
        for number, row in enumerate(rows, 1):
            print(row.as_json() if arguments.json else row.as_text(number), flush=True)


def _plan(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from nemo_rl.plan.planning import make_plan
    from nemo_rl.plan.report import describe, refuse_unless_it_fits

    plan = make_plan(config)
    print(describe(plan), end="\n\n", flush=True)
    refuse_unless_it_fits(plan)
    print(f"It fits on {plan.gpu.name}.")


def _export(arguments: argparse.Namespace) -> None:
    from nemo_rl.checkpoint.export import export, export_adapter

    write = export_adapter if arguments.adapter else export
    dtype = write(arguments.checkpoint, arguments.target, arguments.dtype, arguments.base_model)
    print(f"Exported to {arguments.target} in {dtype}")
