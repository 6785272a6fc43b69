"""An OpenEnv server or a verifiers taskset gives rows to a source that names no data of its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.data.formats.base import LabelledRows, RowLabel
from nemo_rl.data.sources.rows import read_rows
from nemo_rl.errors import UserError
from nemo_rl.tasksets.rows import task_rows


def rows_for(source: SourceConfig, environment: OwnEnvConfig | None) -> LabelledRows:
    """Yield the rows of a source, whose `env_name` names `environment` if that is the user's."""
    key = f"env.{source.environment}"
    if environment and environment.openenv:
        seeds = ({"seed": seed} for seed in range(environment.openenv.num_seeds))
        rows = read_rows(source) if source.names_data else _labelled(seeds, source, "seed")
        return _with_columns(rows, environment.openenv.reset_columns, f"{key}.openenv")
    if environment and environment.verifiers:
        if source.names_data:
            raise UserError(
                f"{key} plays the tasks of its taskset, and not the rows of "
                f"{source.data_path or source.dataset_name}; set that source's data_path and "
                "dataset_name to null"
            )
        return _labelled(task_rows(f"{key}.verifiers", environment.verifiers), source, "task")
    return read_rows(source)


def _labelled(rows: Iterable[dict[str, Any]], source: SourceConfig, noun: str) -> LabelledRows:
    key = f"env.{source.environment}"
    if source.subset or source.split not in (None, "train"):
        raise UserError(
            f"the rows of {key} have no subsets or splits; set those keys to null, and hold rows "
            "out with split_validation_size"
        )
    for number, row in enumerate(rows):
        yield RowLabel(f"{key}, {noun} {number}", Path()), row


def _with_columns(rows: LabelledRows, names: list[str], key: str) -> LabelledRows:
    for where, row in rows:
        if isinstance(row, dict) and (missing := [name for name in names if name not in row]):
            raise UserError(
                f"{where} has no column {missing[0]}, which {key}.reset_columns passes to the "
                "server's reset; add the column, or list the ones to pass, which may be []"
            )
        yield where, row
