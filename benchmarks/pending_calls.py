"""The controller's CPU time to serve many calls that are pending at once.

uv run python -m benchmarks.pending_calls
"""

import time

from nemo_rl.cluster.actors import Actor, wait_until
from nemo_rl.cluster.runtime import running_ray


def measure(actor: Actor[str], calls: int) -> float:
    served: list[str] = []
    began = time.process_time()
    for _ in range(calls):
        actor.call(str.upper).then(served.append)
    wait_until(lambda: len(served) == calls)
    return time.process_time() - began


if __name__ == "__main__":
    with running_ray(0):
        actor: Actor[str] = Actor("text", "os")
        actor.build(str).result()
        for calls in (1000, 2000, 4000):
            print(f"{calls} calls: {measure(actor, calls):.2f} CPU s", flush=True)
