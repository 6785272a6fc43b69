"""This module reads a step's logged samples as groups, and puts a group into the page's forms.

The page has a short summary of every group, to filter by. It has the text of only as many groups as
fit, and unpacks one when the reader opens it.
"""

from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile

import numpy as np

from nemo_rl.report.runs import Run, Step, finite, read_records
from nemo_rl.tracking.sinks import sample_files
from nemo_rl.tracking.token_log import TokenLog, load_token_logs

_PREVIEW_CHARACTERS = 200
_SHARED_KEYS = ("prompt", "rendered_prompt", "answer", "environment")


@dataclass
class Group:
    """A group is the samples of one prompt in one step."""

    number: int
    records: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[TokenLog | None] = field(default_factory=list)

    @property
    def source(self) -> str:
        """Version 0.1.0 logged no source, so the environment stands in for it."""
        first = self.records[0]
        return str(first.get("source") or first.get("environment"))

    @property
    def preview(self) -> str:
        return str(self.records[0].get("prompt", ""))[:_PREVIEW_CHARACTERS]

    def summary(self) -> dict[str, Any]:
        """Return what the page lists, filters and sorts the group by."""
        records = self.records
        tokens = sum(finite(record.get("response_tokens")) or 0 for record in records)
        return {
            "number": self.number,
            "source": self.source,
            "row": str(records[0].get("row", "")),
            "rewards": list(map(_brief_reward, records)),
            "length": round(tokens / len(records), 1),
            "truncated": sum(bool(record.get("truncated")) for record in records),
            "errors": sum(bool(record.get("reward_error")) for record in records),
            "gap": self._largest_gap(),
        }

    def details(self) -> dict[str, Any]:
        """Return all that the page shows of the open group."""
        shared = {key: self.records[0].get(key) for key in _SHARED_KEYS}
        samples = list(map(_sample, self.records, self.tokens))
        for sample, record in zip(samples, self.records, strict=True):
            if (
                record.get("rendered_prompt") != shared["rendered_prompt"]
            ):  # An agent wrote its own.
                sample["rendered_prompt"] = record.get("rendered_prompt")
        return shared | {"samples": samples}

    def _largest_gap(self) -> float | None:
        logs = [log for log in self.tokens if log]
        trainer = [log.trainer_logprobs for log in logs if log.trainer_logprobs is not None]
        if not trainer:
            return None
        generator = np.concatenate([log.generator_logprobs for log in logs])
        sizes = np.abs(_gaps(np.concatenate(trainer), generator))
        return round(float(sizes.max(initial=0, where=np.isfinite(sizes))), 4)


def read_groups(run: Run, step: Step, kind: str) -> list[Group]:
    """Return the groups of a step's `train` or `val` samples. Damage goes into `run.notices`."""
    records_file, tokens_file = sample_files(step.folder, kind, step.number)
    try:
        records = list(read_records(records_file, run.notices, "reward"))
        tokens = load_token_logs(tokens_file) if tokens_file.exists() else []
    except FileNotFoundError:  # The run has restarted, and has deleted its latest steps.
        return []
    except (BadZipFile, EOFError, ValueError):
        run.notices.append(f"{step.folder.name}/{tokens_file.name} is damaged, and was left out.")
        tokens = []
    # Version 0.1.0 did not number the groups, and validated each prompt once.
    size = run.config.get("grpo.num_generations_per_prompt", 1) if kind == "train" else 1
    groups: dict[int, Group] = {}
    for index, record in enumerate(records):
        if record:
            number = record.get("group", index // size)
            group = groups.setdefault(number, Group(number))
            group.records.append(record)
            # If lines were added or removed, nothing says which tokens are whose.
            group.tokens.append(tokens[index] if len(tokens) == len(records) else None)
    return list(groups.values())


def _brief_reward(record: dict[str, Any]) -> float | None:
    """Return a sample's reward to six digits, to keep the page small, or None if it has none."""
    reward = finite(record["reward"])
    return None if reward is None or record.get("unscored") else float(f"{reward:.6g}")


def _sample(record: dict[str, Any], log: TokenLog | None) -> dict[str, Any]:
    left_out = {*_SHARED_KEYS, "response"} if "transcript" in record else _SHARED_KEYS
    sample = {key: value for key, value in record.items() if key not in left_out}
    if log:
        sample["text_lengths"] = log.text_lengths.tolist()
        sample["logprobs"] = _thousandths(log.generator_logprobs)
        if log.trainer_logprobs is not None:
            sample["gaps"] = _thousandths(_gaps(log.trainer_logprobs, log.generator_logprobs))
    return sample


def _gaps(trainer: np.ndarray, generator: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Both may be -inf.
        gaps: np.ndarray = trainer - generator
    return gaps


def _thousandths(values: np.ndarray) -> list[int | None]:
    """Round to whole thousandths, which compress well. A value that is not finite becomes None."""
    rounded = np.nan_to_num(values).clip(-1e6, 1e6) * 1000
    numbers: list[int | None] = rounded.round().astype(np.int64).tolist()
    for index in np.flatnonzero(~np.isfinite(values)):
        numbers[index] = None
    return numbers
