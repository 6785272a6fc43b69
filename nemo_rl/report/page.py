"""This module writes the report: one HTML file that holds its own style, scripts and data.

Text from the logs is only ever in the page as base64, and the scripts only ever show it as text
nodes. The page's content security policy also forbids every request, and every other script.
"""

import base64
import hashlib
import logging
import os
import shlex
from collections.abc import Container, Sequence
from pathlib import Path
from string import Template
from typing import Any, TextIO

from nemo_rl.errors import UserError
from nemo_rl.files import as_json_text, expanded, make_folder
from nemo_rl.report.runs import Run, read_runs
from nemo_rl.report.selection import Selected, pack, select_groups

log = logging.getLogger(__name__)

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("basics", "chart", "curves", "timing", "samples", "groups", "main")


def write_report(
    log_dirs: Sequence[Path], output: Path, text_bytes: float, whole_steps: Sequence[range] = ()
) -> str:
    """Write the report on the runs in `log_dirs` to `output`, replacing any earlier one.

    The page has the text of all groups of `whole_steps`, and about `text_bytes` of other groups.
    Return a message that says where the page is, and what it holds.
    """
    if output.suffix.lower() not in (".html", ".htm") or expanded(output).is_dir():
        raise UserError(f"--output {output} must name an HTML file, such as report.html")
    runs = read_runs(log_dirs)
    whole = {number for steps in whole_steps for number in _logged_among(steps, runs)}
    path = make_folder(output.parent, "--output") / output.name
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as page:
            summaries = _write_page(page, runs, text_bytes, whole)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    for run in runs:
        for notice in run.notices:
            log.warning("%s: %s", run.name, notice)
    names = ", ".join(run.name for run in runs)
    message = f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB), on {names}."
    if (held := sum("text" in group for group in summaries)) < len(summaries):
        message += (
            f"\nIt holds the text of {held:,} of {len(summaries):,} groups. For all of step N, add "
            "--steps N."
        )
    return message


def _logged_among(steps: range, runs: list[Run]) -> set[int]:
    numbers = {step.number for run in runs for step in run.steps}
    if not (found := {number for number in numbers if number in steps}):
        asked = steps[0] if steps[0] == steps[-1] else f"{steps[0]}-{steps[-1]}"
        raise UserError(
            f"--steps {asked} names no logged step; the logs go from step {min(numbers)} to step "
            f"{max(numbers)}"
        )
    return found


def _write_page(
    page: TextIO, runs: list[Run], text_bytes: float, whole_steps: Container[int]
) -> list[dict[str, Any]]:
    """Write the page, and return the summaries of all groups."""
    style = (_ASSETS / "report.css").read_text("utf-8")
    script = "\n".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    template = Template((_ASSETS / "report.html").read_text("utf-8"))
    page.write(template.substitute(style=style, style_hash=_hash(style), script_hash=_hash(script)))
    summaries: list[dict[str, Any]] = []
    for index, run in enumerate(runs):
        for selected in select_groups(run, text_bytes / len(runs), whole_steps):
            summaries += _write_groups(page, index, selected)
    _write_data(page, "index", pack({"runs": list(map(_describe, runs)), "groups": summaries}))
    page.write(f'<script type="module">{script}</script>\n')
    return summaries


def _write_groups(page: TextIO, run: int, selected: Selected) -> list[dict[str, Any]]:
    """Write the chosen groups of a step, one on each line, and return every group's summary.

    The summary of a chosen group has `text`, which is the number of its line.
    """
    step, kind, groups, packed = selected
    if packed:
        _write_data(page, f"text-{run}-{kind}-{step}", "\n".join(packed.values()))
    lines = {number: line for line, number in enumerate(packed)}
    summaries = []
    for group in groups:
        summary = {"run": run, "step": step, "kind": kind} | group.summary()
        if group.number in lines:
            summary |= {"text": lines[group.number], "preview": group.preview}
        summaries.append(summary)
    return summaries


def _write_data(page: TextIO, name: str, packed: str) -> None:
    page.write(f'<script type="text/plain" id="{name}">{packed}</script>\n')


def _describe(run: Run) -> dict[str, Any]:
    """Return the run with its metrics as curves, each of which has only the steps that log it."""
    curves: dict[str, dict[str, list[float | None]]] = {}
    for step in run.steps:
        for name, value in step.metrics.items():
            curve = curves.setdefault(name, {"steps": [], "values": []})
            curve["steps"].append(step.number)
            curve["values"].append(value)
    return {
        "name": run.name,
        "command": shlex.join(["nemo-rl", "report", *map(str, run.folders)]),
        "first": run.steps[0].number,
        "last": run.steps[-1].number,
        "curves": curves,
        "config": {key: _as_in_yaml(value) for key, value in run.config.items()},
        "notices": run.notices,
    }


def _as_in_yaml(value: Any) -> str:
    return value if isinstance(value, str) else as_json_text(value)


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
