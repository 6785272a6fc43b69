"""This program lists or plays a taskset's tasks. It imports verifiers, and none of this project.

Its input is `env.NAME.verifiers` as JSON, and it writes lines of JSON. If it cannot start, it
writes `{"error": ...}`. Otherwise:

- It writes `{"task": ...}` for each task, and then `{"done": true}`.
- Or, if its input also has `channel`, `max_turns` and `seconds`, it writes `{"ready": true}` and
  plays. Each episode sends it a connection through the socket `channel`, and on that connection a
  request. The answer is `{"result": ...}` or `{"error": ...}`. Hanging up cancels the episode.
"""

import asyncio
import faulthandler
import json
import mmap
import os
import socket
import sys
import uuid
from copy import deepcopy
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

# The taskset may print, so the real output is put aside before anything of it is imported.
_OUTPUT = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


class Refusal(Exception):
    """The message says what is wrong, and needs no traceback."""


def write(**message: Any) -> None:
    print(json.dumps(message), file=_OUTPUT, flush=True)


def load_environment(config: dict[str, Any]) -> tuple[Any, str]:
    """Return verifiers' environment, and the name of the role that the policy plays in it."""
    try:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils import loaders
    except ImportError as error:
        raise Refusal(f"{error}; install verifiers 0.4 in the environment of `python`") from None

    settings = config["settings"]
    settings["taskset"] = settings.get("taskset", {}) | {"id": config["taskset"]}
    roles = agent_config_fields(loaders.resolve_env_config(deepcopy(settings)))
    played = [name for name, role in roles.items() if role.client is None]
    if len(played) != 1:
        raise Refusal(
            f"the policy would play {len(played)} of the roles {', '.join(roles)}, and it must "
            "play one; give each of the others a settings.ROLE.client and a settings.ROLE.model"
        )
    for name in roles:  # By default, verifiers would rent a sandbox and open a tunnel to it.
        role = settings.setdefault(name, {})
        role["runtime"] = {"type": config["runtime"]} | role.get("runtime", {})
    policy = settings[played[0]]
    if config["harness"]:
        policy["harness"] = policy.get("harness", {}) | {"id": config["harness"]}
    if limit := config.get("max_turns"):  # At its own limit, verifiers still scores the episode.
        own_limit = roles[played[0]].max_turns
        policy["max_turns"] = min(limit, own_limit or limit)
    resolved = loaders.resolve_env_config(deepcopy(settings))
    for name, harness in resolved.agent_harnesses().items():
        is_on_host = getattr(resolved, name).runtime.type == "subprocess"
        is_chosen = "id" in settings[name].get("harness", {})
        if is_on_host and not is_chosen and loaders.harness_class(harness.id).EXECUTES_CODE:
            key = "harness" if name in played else f"settings.{name}.harness.id"
            raise Refusal(
                f"with runtime=subprocess, the default harness {harness.id} would run the model's "
                f'commands on this machine; choose runtime=docker, or write {key}: "null" in '
                f"quotes for a plain chat, or {key}: {harness.id} if you mean it"
            )
    return loaders.load_environment(resolved), played[0]


def list_tasks(config: dict[str, Any]) -> None:
    taskset = load_environment(config)[0].taskset
    if not (taskset.bounded or config["max_tasks"]):
        raise Refusal("the taskset is endless; set max_tasks")
    for task in islice(taskset, config["max_tasks"]):
        if type(task) is not taskset.task_type():  # `play` would rebuild it without its rewards.
            name, declared = type(task).__name__, taskset.task_type().__name__
            raise Refusal(
                f"the taskset yields the class {name}, and declares {declared}; it must have one "
                f"class of task, and derive from Taskset[{name}]"
            )
        write(task=task.data.model_dump(mode="json"))
    write(done=True)


def keep_playing(config: dict[str, Any]) -> None:
    """Play in a child process, and start another whenever one that had loaded dies."""
    is_wanted = mmap.mmap(-1, 1)  # Both processes see this byte.
    while child := os.fork():
        _, status = os.waitpid(child, 0)
        if not is_wanted[0]:
            sys.exit(os.waitstatus_to_exitcode(status))
        is_wanted[0] = False
    environment, role = load_environment(config)
    asyncio.run(play_tasks(environment, role, config, is_wanted))


async def play_tasks(
    environment: Any, role: str, config: dict[str, Any], is_wanted: mmap.mmap
) -> None:
    channel = socket.socket(fileno=config["channel"])
    channel.set_inheritable(False)
    async with environment.serving(), asyncio.TaskGroup() as episodes:
        # The shared interception server of verifiers 0.4.0 keeps a client for every key that it has
        # seen, and each episode has a new key. Without that server, each episode starts its own.
        environment._interception = None
        watching = episodes.create_task(die_if_frozen(config["seconds"]))

        def accept() -> None:
            if descriptors := socket.recv_fds(channel, 1, 1)[1]:
                connection = socket.socket(fileno=descriptors[0])
                episodes.create_task(answer(environment, role, connection))
            else:  # The run has ended.
                asyncio.get_running_loop().remove_reader(channel)
                is_wanted[0] = False
                watching.cancel()

        asyncio.get_running_loop().add_reader(channel, accept)
        is_wanted[0] = True
        write(ready=True)


async def die_if_frozen(seconds: float) -> None:
    """End the process, with a traceback, if some task's code blocks all episodes for `seconds`."""
    while True:
        faulthandler.dump_traceback_later(seconds, exit=True)
        await asyncio.sleep(seconds / 10)


async def answer(environment: Any, role: str, connection: socket.socket) -> None:
    connection.set_inheritable(False)
    reader, writer = await asyncio.open_connection(sock=connection, limit=sys.maxsize)
    try:
        playing = asyncio.create_task(play(environment, json.loads(await reader.readline())))
        hanging_up = asyncio.create_task(reader.read())
        hanging_up.add_done_callback(lambda _: playing.cancel())
        message: dict[str, Any] = {"result": result_of(await playing, role)}
    except (Exception, asyncio.CancelledError) as error:
        message = {"error": described(error)}
    writer.write(f"{json.dumps(message)}\n".encode())
    writer.close()


async def play(environment: Any, request: dict[str, Any]) -> Any:
    """Run one episode against the policy's endpoint, and return verifiers' record of it."""
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.client import EvalClientConfig

    # This is how verifiers' own server rebuilds a task, so the taskset's data is not loaded again.
    task_class = environment.taskset.task_type()
    data = task_class.data_type().model_validate(request["task"])
    (slot,) = environment.slots(task_class(data, environment.config.taskset.task))
    # A client reads its key from a variable. A harness inherits none with API_KEY in its name.
    variable = f"POLICY_API_KEY_{uuid.uuid4().hex}"
    os.environ[variable] = request["api_key"]
    bypass_proxy(urlsplit(request["base_url"]).hostname)
    try:
        client = EvalClientConfig(base_url=request["base_url"], api_key_var=variable)
        return await environment.run_slot(slot, ModelContext(request["model"], client))
    finally:
        del os.environ[variable]


def bypass_proxy(host: str) -> None:
    """Keep any proxy away from the policy's `host`, and from verifiers' servers on loopback."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*":
        hosts = dict.fromkeys(filter(None, [*exempt.split(","), host, "127.0.0.1", "localhost"]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


def result_of(episode: Any, role: str) -> dict[str, float] | None:
    """Return the policy's reward with its parts and metrics, or None if nothing scored it."""
    if not episode.ok:
        failed = [episode, *(trace for trace in episode.traces if not trace.ok)]
        errors = [f"{it.errors[-1].type}: {it.errors[-1].message}" for it in failed if it.errors]
        raise Refusal(errors[-1] if errors else "verifiers failed the episode")
    traces = episode.by_agent.get(role, [])
    if len(traces) != 1 or not traces[0].agent.trainable:
        raise Refusal(
            f"the role {role} had {sum(trace.agent.trainable for trace in traces)} trainable runs "
            f"of {len(traces)} in one episode; an episode has one reward, so it needs one such run"
        )
    (trace,) = traces
    parts = {f"parts/{name}": it.score for name, it in trace.rewards.items() if it is not None}
    metrics = {f"metrics/{name}": it for name, it in trace.metrics.items() if it is not None}
    return {"reward": trace.reward, **parts, **metrics} if parts else None


def described(error: BaseException) -> str:
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


def main() -> None:
    config = json.load(sys.stdin)
    try:
        if "channel" in config:
            keep_playing(config)
        else:
            list_tasks(config)
    except Exception as error:
        write(error=described(error))


if __name__ == "__main__":
    main()
