"""This benchmark measures the controller's CPU time when many calls are pending at once.

uv run python -m benchmarks.pending_calls
"""

import asyncio
import time

from nemo_rl.cluster.actors import Actor, coroutine_result
from nemo_rl.cluster.event_loop import BackgroundLoop, background_loop
from nemo_rl.cluster.ray_actor import RayActor
from nemo_rl.cluster.runtime import running_ray


def measure(actor: Actor[str], loop: BackgroundLoop, calls: int) -> float:
    """Make `calls` calls together, and return the CPU seconds that this process spent on them."""

    async def call_all() -> None:
        await asyncio.gather(*(actor.call(str.upper) for _ in range(calls)))

    began = time.process_time()
    coroutine_result(loop.start(call_all()))
    return time.process_time() - began


if __name__ == "__main__":
    with running_ray(0), background_loop() as loop:
        actor: Actor[str] = RayActor("text", "os")
        actor.build(str).result()
        for calls in (1000, 2000, 4000):
            print(f"{calls} calls: {measure(actor, loop, calls):.2f} CPU s", flush=True)
