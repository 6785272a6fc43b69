"""This module is the parent of an agent's episodes: it imports the agent once, and forks for each.

The parent sees no row and no key. It is sent two connections for an episode, which have the same
jobs as the two pipes of a `WorkerProcess`.
"""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

from nemo_rl.environments.agents.function import AgentCall, AgentFunction
from nemo_rl.environments.keeper import Pulse, keep, receive_connection
from nemo_rl.environments.spec import Target
from nemo_rl.errors import UserError


def serve(target: Target, calls: Connection, _: Pulse) -> None:
    """Load the agent and send None, or else the UserError. Then fork an episode on each request."""
    try:
        agent = AgentFunction(target)
    except UserError as error:
        calls.send(UserError(str(error)))
        return
    _warn_of_threads(target)
    _warm_up_openai()
    _flush()  # Otherwise each episode would print again what the import printed.
    gc.freeze()  # Otherwise a collection in an episode would copy all the parent's memory.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the keepers.
    calls.send(None)
    while True:
        with receive_connection(calls) as episode, receive_connection(calls) as lifeline:
            if not os.fork():
                try:
                    calls.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    keep(partial(_run_episode, agent, episode), lifeline)
                finally:
                    os._exit(1)


def _run_episode(agent: AgentFunction, connection: Connection) -> None:
    """Send this process's id, receive the agent's arguments, and send its score."""
    os.setpgid(0, 0)  # A script's `kill 0` must not reach the keeper.
    connection.send(os.getpid())
    call: AgentCall = connection.recv()
    _point_at_the_policy(call)
    _reseed()
    score = agent(call)
    _flush()
    connection.send(score)


def _point_at_the_policy(call: AgentCall) -> None:
    """Set the variables by which OpenAI's clients find the policy, and reach it with no proxy."""
    os.environ["OPENAI_BASE_URL"] = os.environ["OPENAI_API_BASE"] = call.base_url
    os.environ["OPENAI_API_KEY"] = call.api_key
    os.environ["OPENAI_MODEL"] = call.model
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        exempt = ",".join(filter(None, [exempt, urlsplit(call.base_url).hostname]))
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = exempt


def _reseed() -> None:
    """Keep all episodes from drawing the same random numbers. Python's `random` does so itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _warm_up_openai() -> None:
    """Build a client, so that the modules which `openai` imports on first use are loaded once."""
    if openai := sys.modules.get("openai"):
        with suppress(Exception):  # If no client can be built here, the episode will say why.
            _ = openai.AsyncOpenAI(api_key="unused").chat.completions
            sys.modules["anyio"].get_available_backends()  # This imports them.


def _warn_of_threads(target: Target) -> None:
    if names := [it.name for it in threading.enumerate() if it is not threading.main_thread()]:
        print(
            f"Importing {target} started the threads {', '.join(names)}. Episodes are forked, and "
            "do not have them. If the agent needs them, start them inside its function.",
            file=sys.stderr,
        )


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The agent may have closed or replaced it.
            stream.flush()
