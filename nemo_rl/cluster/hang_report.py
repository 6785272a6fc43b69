"""This module says where the actors of a run that hangs have stopped."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import groupby

from nemo_rl.cluster.activity import Activity, Collective

_MAX_LINES = 8
_MAX_NAMES = 8
_SILENT = "frozen, stuck in native code, or not yet started"


def hang_report(activities: Mapping[str, Activity | None], awaited: Collection[str]) -> list[str]:
    """Return a line for each place where actors have stopped, with the likely causes first.

    `activities` has every actor by its label, with None for one that did not say what it is doing.
    `awaited` names those that the controller waits for. Any other is left out unless it is in a
    collective.

    Actors that are in no collective come first, since the others are probably waiting for them.
    After that, smaller sets of actors come before larger ones.
    """
    elsewhere: dict[str, list[str]] = {}
    in_collectives: dict[str, list[str]] = {}
    for label, activity in activities.items():
        if activity and activity.collective:
            text = _waiting_in(activity.collective, activities.values())
            in_collectives.setdefault(text, []).append(label)
        elif label in awaited:
            text = f"in {activity.place}" if activity else _SILENT
            elsewhere.setdefault(text, []).append(label)
    lines = [
        f"{abridged(labels)}: {text}"
        for places in (elsewhere, in_collectives)
        for text, labels in sorted(places.items(), key=lambda place: len(place[1]))
    ]
    if len(lines) > _MAX_LINES:
        return [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more places"]
    return lines


def abridged(names: list[str]) -> str:
    """Join the first few of `names`, and count the rest."""
    listed = ", ".join(names[:_MAX_NAMES])
    return f"{listed} and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else listed


def _waiting_in(collective: Collective, everyone: Collection[Activity | None]) -> str:
    """Describe `collective`, and name the ranks of its group that are not in it.

    If all are in it, they may disagree on its size, so the text then has this rank's shapes.
    """
    text = f"waiting in {collective.operation} #{collective.number}"
    if not collective.ranks:
        return text
    present = {
        activity.rank
        for activity in everyone
        if activity and activity.collective and _is_same(activity.collective, collective)
    }
    text += f" of {_ranks(collective.ranks)}"
    if absent := [rank for rank in collective.ranks if rank not in present]:
        return f"{text}, without {_ranks(absent)}"
    return f"{text}, with inputs of shape {', '.join(map(str, collective.input_shapes))}"


def _is_same(first: Collective, second: Collective) -> bool:
    """Return whether two ranks are in one collective. Their inputs may differ."""
    return replace(first, input_shapes=[]) == replace(second, input_shapes=[])


def _ranks(ranks: list[int]) -> str:
    """Write ranks as in `ranks 0-3, 6`."""
    spans = []
    for _, numbered in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in numbered)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {abridged(spans)}"
