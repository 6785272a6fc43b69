"""Groups are handed out as they finish, in waves that no timing changes."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from nemo_rl.rollouts.finish_order import FinishOrder


def group_of(tokens):
    return [SimpleNamespace(turns=[], first_context=([], ()), sampled_tokens=tokens)]


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


async def waves_under_random_timing(times, min_tokens, seed):
    """Each group has 10 tokens. It advances and is scored at a pace of its own."""
    order, draw, waves = FinishOrder(len(times)), random.Random(seed), []

    async def run(group):
        time = 0
        while time < times[group]:
            time = draw.randint(time, times[group])
            order.advance(group, time)
            for _ in range(draw.randrange(20)):
                await asyncio.sleep(0)
        order.finish(group, group_of(10))

    running = asyncio.gather(*map(run, range(len(times))))
    while wave := await order.next_wave(min_tokens):
        waves.append(list(wave))
    await running
    return waves


@pytest.mark.parametrize(
    ("times", "min_tokens", "expected"),
    [
        ([5, 2, 9, 2, 7], 1, [[1, 3], [0], [4], [2]]),
        ([5, 2, 9, 2, 7], 30, [[0, 1, 3], [2, 4]]),
        ([5, 2, 9, 2, 7], 999, [[0, 1, 2, 3, 4]]),
        ([4, 4, 4, 0], 1, [[3], [0, 1, 2]]),
        ([*range(32, 0, -1)], 1, [[first, first + 1] for first in range(30, -1, -2)]),
    ],
    ids=["by time", "full enough", "too few tokens", "equal times", "at most 16"],
)
def test_the_waves_are_the_same_under_any_timing(times, min_tokens, expected):
    for seed in range(20):
        assert asyncio.run(waves_under_random_timing(times, min_tokens, seed)) == expected


def test_a_wave_waits_only_for_groups_that_may_come_before_it():
    async def check():
        order = FinishOrder(2)
        wave = asyncio.create_task(order.next_wave(1))
        order.advance(1, 5)
        order.finish(1, group_of(10))
        order.advance(0, 5)
        await settle()
        assert not wave.done()
        order.advance(0, 6)
        await settle()
        assert list(wave.result()) == [1]

    asyncio.run(check())


def test_a_failure_ends_the_wait():
    async def check():
        order = FinishOrder(2)
        wave = asyncio.create_task(order.next_wave(1))
        await settle()
        order.fail(ZeroDivisionError())
        await settle()
        assert isinstance(wave.exception(), ZeroDivisionError)

    asyncio.run(check())


def test_by_arrival_a_wave_takes_what_is_scored_and_waits_for_no_other_group():
    async def check():
        order = FinishOrder(4)
        order.by_arrival = True
        for group in (3, 1):
            order.finish(group, group_of(10))
        assert list(await order.next_wave(1)) == [1, 3]
        wave = asyncio.create_task(order.next_wave(15))
        order.finish(2, group_of(10))
        await settle()
        assert not wave.done()
        order.finish(0, group_of(10))
        assert list(await wave) == [0, 2] and not await order.next_wave(1)

    asyncio.run(check())
