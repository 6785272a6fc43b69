"""This module chooses the groups whose text goes into the page.

A long run logs gigabytes, which no browser opens quickly. So the page has a budget of bytes, which
is spread evenly over the steps. Rewards play no part in the choice, so the chosen groups are a fair
picture of the run.
"""

import base64
import gzip
import logging
from collections import Counter, deque
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from nemo_rl.files import as_json_text
from nemo_rl.report.groups import Group, read_groups
from nemo_rl.report.runs import Run, Step
from nemo_rl.tracking.sinks import sample_files

log = logging.getLogger(__name__)

_SLOW_BYTES = 3e8  # Samples of this size take some seconds to read.


class Selected(NamedTuple):
    """These are the groups of a step's training samples, or of its validation samples."""

    step: int
    kind: str
    groups: list[Group]
    packed: dict[int, str]
    """These are the `pack`ed details of the chosen groups, by their numbers."""


def pack(value: Any) -> str:
    """Return `value` as compressed JSON in base64, which holds nothing that HTML reads."""
    text = as_json_text(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def select_groups(run: Run, budget: float, whole_steps: Container[int]) -> Iterator[Selected]:
    """Yield every step's groups, with about `budget` bytes of them chosen in all.

    All groups of `whole_steps` are chosen too, and take nothing from the budget. Only one step is
    in memory at a time.
    """
    sizes = {kind: [_size(step, kind) for step in run.steps] for kind in ("train", "val")}
    total = sum(map(sum, sizes.values()))
    if total > _SLOW_BYTES:
        log.info("%s: reading %.1f GB of samples", run.name, total / 1e9)
    for kind, step_sizes in sizes.items():
        # Each step earns a share of the budget. If a group costs more than one share, the next
        # steps go without. The last step comes first, so it always gets a group.
        credit = 0.0
        chosen_by_source: Counter[str] = Counter()
        for step, size in zip(reversed(run.steps), reversed(step_sizes), strict=True):
            if not size:
                continue
            groups = read_groups(run, step, kind)
            if step.number in whole_steps:
                packed = {group.number: pack(group.details()) for group in groups}
            else:
                credit += budget * size / total
                packed = _choose(groups, credit, chosen_by_source)
                credit -= sum(map(len, packed.values()))
            yield Selected(step.number, kind, groups, packed)


def _choose(groups: list[Group], credit: float, chosen_by_source: Counter[str]) -> dict[int, str]:
    """Pack groups until `credit` bytes are used up, and count them in `chosen_by_source`.

    Each is the first that is left of the source that has had the fewest.
    """
    waiting: dict[str, deque[Group]] = {}
    for group in groups:
        waiting.setdefault(group.source, deque()).append(group)
    packed = {}
    while waiting and credit > 0:
        source = min(waiting, key=chosen_by_source.__getitem__)
        group = waiting[source].popleft()
        if not waiting[source]:
            del waiting[source]
        chosen_by_source[source] += 1
        packed[group.number] = pack(group.details())
        credit -= len(packed[group.number])
    return packed


def _size(step: Step, kind: str) -> int:
    records_file, _ = sample_files(step.folder, kind, step.number)
    try:
        return records_file.stat().st_size
    except FileNotFoundError:
        return 0
