"""This module keeps a model's samples on disk as they end, so that an evaluation can resume."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Literal, TextIO

from nemo_rl.checkpoint.disk import flush_to_disk, writing
from nemo_rl.errors import UserError
from nemo_rl.evaluation.sampling import Record, SamplingPlan
from nemo_rl.files import read_json
from nemo_rl.redaction import without_known_secrets
from nemo_rl.tracking.sinks import json_line


class SampleFile:
    """This is a JSON Lines file of samples, with the hashes of the settings that made them.

    A row's samples are written together. Creating one refuses a file from other settings.
    """

    def __init__(self, path: Path, identity: Mapping[str, str]) -> None:
        self.path = path
        self._identity = identity
        self._identity_path = path.with_suffix(".settings.json")
        if path.exists() and path.stat().st_size:
            self._check_identity()

    def resume(self, plans: Mapping[str, SamplingPlan]) -> Iterator[list[Record]]:
        """Yield the records of each finished row, and remove the rest from the file.

        A row is unfinished if a kill cut its samples off, or if the reward failed on any of them.
        """
        with replacing(self.path) as kept:
            for _, same_row in groupby(self._records(), lambda record: record["group"]):
                records = list(same_row)
                is_whole = len(records) == plans[records[0]["source"]].samples
                if is_whole and not any(record["reward_error"] for record in records):
                    kept.writelines(map(json_line, records))
                    yield records
        with replacing(self._identity_path) as stream:
            json.dump(self._identity, stream, indent=2)

    def append(self, records: Sequence[Record]) -> None:
        with writing(self.path.parent), _open(self.path, "a") as stream:
            stream.write("".join(json_line(without_known_secrets(record)) for record in records))

    def _records(self) -> Iterator[Record]:
        """Yield the records up to the first line that was not written in full."""
        if not self.path.exists():
            return
        with self.path.open("rb") as lines:
            for line in lines:
                try:
                    yield json.loads(line)
                except ValueError:
                    return

    def _check_identity(self) -> None:
        way_out = "Set eval.save_path to a new folder, or delete that file to draw them again"
        if not self._identity_path.exists():
            raise UserError(
                f"{self.path} holds samples, and there is no {self._identity_path.name} to say how "
                f"they were made. {way_out}"
            )
        before = read_json(self._identity_path)
        if changes := [part for part, now in self._identity.items() if before.get(part) != now]:
            raise UserError(
                f"{self.path} holds the samples of another evaluation, which differs in its "
                f"{' and its '.join(changes)}. {way_out}"
            )


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yield a stream whose text replaces `path` at the end, so that a kill leaves no half file."""
    unfinished = path.with_name(f".{path.name}.tmp")
    with writing(path.parent):
        with _open(unfinished, "w") as stream:
            yield stream
        flush_to_disk(unfinished)
        unfinished.replace(path)


def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="backslashreplace")
