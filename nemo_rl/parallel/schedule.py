"""This module plans the order of a pipeline's passes and messages. It touches no tensor.

The passes follow the 1F1B schedule, interleaved if a stage has several parts (Narayanan et al.,
2021). Any number of micro-batches works.

The messages are put in one order for all stages, that of a simulated run. Each stage sends and
receives in that order, so the earliest unfinished message can always proceed. The pipeline thus
cannot deadlock, even if every send blocks until it is received, as NCCL's do.
"""

from collections import deque
from functools import lru_cache
from typing import NamedTuple

_BACKWARD_TIME = 2  # A forward pass takes 1.
_STEADY_ROUNDS = 3


class Pass(NamedTuple):
    """This is the forward or the backward pass of one part of the model on one micro-batch."""

    micro_batch: int
    part: int
    is_backward: bool = False


class Message(NamedTuple):
    """A message takes the hidden states or their gradient from one pass to the next."""

    source: Pass
    target: Pass


class Step(NamedTuple):
    """A stage starts to send and receive `messages`, and then runs a pass, unless it is done."""

    messages: list[Message]
    run: Pass | None


def warm_up_passes(stage: int, stages: int, parts_per_stage: int) -> int:
    """Return how many forward passes a stage is ahead of its backward passes.

    At its peak, the stage holds the activations of one more pass than that.
    """
    later_stages = stages - 1 - stage
    if parts_per_stage == 1:
        return later_stages
    return 2 * later_stages + (parts_per_stage - 1) * stages


def idle_time(micro_batches: int, stages: int, parts_per_stage: int) -> float:
    """Return for how many micro-batches' time a stage waits in an update, if all are as fast."""
    if parts_per_stage == 1:
        return stages - 1
    # Further full rounds add no waiting.
    fewest = min(micro_batches, _STEADY_ROUNDS * stages + micro_batches % stages)
    return _simulated_idle_time(fewest, stages, parts_per_stage)


@lru_cache(1024)
def _simulated_idle_time(micro_batches: int, stages: int, parts_per_stage: int) -> float:
    orders = [_order(it, micro_batches, stages, parts_per_stage, True) for it in range(stages)]
    starts, _ = _simulate(orders, stages * parts_per_stage)
    end = max(starts.values()) + _BACKWARD_TIME
    return end / ((1 + _BACKWARD_TIME) * parts_per_stage) - micro_batches


@lru_cache(64)
def schedule(
    micro_batches: int, stages: int, parts_per_stage: int, with_backward: bool
) -> list[list[Step]]:
    """Return the steps of each stage."""
    orders = [
        _order(stage, micro_batches, stages, parts_per_stage, with_backward)
        for stage in range(stages)
    ]
    starts, timed_messages = _simulate(orders, stages * parts_per_stage)
    steps = []
    for stage, order in enumerate(orders):
        own = deque(
            (time, message)
            for time, message in sorted(timed_messages)
            if stage in (message.source.part % stages, message.target.part % stages)
        )
        of_stage = []
        for run in order:
            due = []
            while own and own[0][0] <= starts[run]:
                due.append(own.popleft()[1])
            of_stage.append(Step(due, run))
        steps.append([*of_stage, Step([message for _, message in own], None)])
    return steps


def _order(
    stage: int, micro_batches: int, stages: int, parts_per_stage: int, with_backward: bool
) -> list[Pass]:
    """Return a stage's passes in order.

    The micro-batches go in rounds of one for each stage. The last round is filled with ones that do
    not exist, whose passes are then left out.
    """
    parts = range(stage, stages * parts_per_stage, stages)
    rounds = [range(first, first + stages) for first in range(0, micro_batches, stages)]
    order = forwards = [Pass(it, part) for round_ in rounds for part in parts for it in round_]
    if with_backward:
        backwards = [
            Pass(it, part, True) for round_ in rounds for part in parts[::-1] for it in round_
        ]
        ahead = min(warm_up_passes(stage, stages, parts_per_stage), len(forwards))
        steady = [run for pair in zip(forwards[ahead:], backwards, strict=False) for run in pair]
        order = [*forwards[:ahead], *steady, *backwards[len(backwards) - ahead :]]
    return [run for run in order if run.micro_batch < micro_batches]


def _simulate(
    orders: list[list[Pass]], parts: int
) -> tuple[dict[Pass, int], list[tuple[int, Message]]]:
    """Return the time at which each pass starts, and each message with the time it is ready."""
    starts: dict[Pass, int] = {}
    ends: dict[Pass, int] = {}
    messages = []
    waiting = [deque(order) for order in orders]
    free_at = [0] * len(orders)
    while any(waiting):
        finished = len(ends)
        for stage, queue in enumerate(waiting):
            while queue and ((source := _source_of(queue[0], parts)) is None or source in ends):
                run = queue.popleft()
                starts[run] = max(free_at[stage], ends[source] if source else 0)
                ends[run] = starts[run] + (_BACKWARD_TIME if run.is_backward else 1)
                free_at[stage] = ends[run]
                if source:
                    messages.append((ends[source], Message(source, run)))
        assert len(ends) > finished, "the stages' orders wait for each other"
    return starts, messages


def _source_of(run: Pass, parts: int) -> Pass | None:
    """Return the pass on another stage whose result `run` needs, if there is one."""
    part = run.part + 1 if run.is_backward else run.part - 1
    return run._replace(part=part) if 0 <= part < parts else None
