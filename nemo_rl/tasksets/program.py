"""This program lists or plays a taskset's tasks. It imports verifiers, and nothing of this project.

Its argument is `list` or `play`. The first line of its input is `env.NAME.verifiers` as JSON, and
all other lines of its input and output are JSON too:

- `list` writes `{"task": ...}` for each task, and then `{"done": true}`.
- `play` writes `{"ready": true}`. It answers each `{"id", "task", "base_url", "api_key", "model"}`
  with `{"id", "result"}` or `{"id", "error"}`, and `{"cancel": id}` stops that episode.
- If either cannot go on, it writes `{"error": ...}` and ends.
"""

import asyncio
import json
import os
import sys
from functools import partial
from itertools import islice
from typing import Any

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
    roles = agent_config_fields(loaders.resolve_env_config(json.loads(json.dumps(settings))))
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
    is_chosen = "id" in policy.get("harness", {})
    environment = loaders.load_environment(loaders.resolve_env_config(settings))
    harness = environment.config.agent_harnesses()[played[0]].id
    is_on_host = getattr(environment.config, played[0]).runtime.type == "subprocess"
    if is_on_host and not is_chosen and loaders.harness_class(harness).EXECUTES_CODE:
        raise Refusal(
            f"with runtime=subprocess, the default harness {harness} would run the model's "
            'commands on this machine; choose runtime=docker, or write harness: "null" in quotes '
            f"for a plain chat, or harness: {harness} if you mean it"
        )
    return environment, played[0]


def list_tasks(config: dict[str, Any]) -> None:
    taskset = load_environment(config)[0].taskset
    if not (taskset.bounded or config["max_tasks"]):
        raise Refusal("the taskset is endless; set max_tasks")
    for task in islice(taskset, config["max_tasks"]):
        write(task=task.data.model_dump(mode="json"))
    write(done=True)


async def play_tasks(config: dict[str, Any]) -> None:
    environment, role = load_environment(config)
    running: dict[int, asyncio.Task[None]] = {}
    async with environment.serving():
        # The shared interception server of verifiers 0.4.0 keeps a client for every key that it has
        # seen, and each episode has a new key. Without that server, each episode starts its own.
        environment._interception = None
        write(ready=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            request = json.loads(line)
            if "id" in request:
                task = asyncio.create_task(answer(environment, role, request))
                running[request["id"]] = task
                task.add_done_callback(partial(running.pop, request["id"]))
            elif request["cancel"] in running:
                running[request["cancel"]].cancel()
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)


async def answer(environment: Any, role: str, request: dict[str, Any]) -> None:
    try:
        write(id=request["id"], result=result_of(await play(environment, request), role))
    except Exception as error:
        write(id=request["id"], error=described(error))


async def play(environment: Any, request: dict[str, Any]) -> Any:
    """Run one episode against the policy's endpoint, and return verifiers' record of it."""
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.client import EvalClientConfig

    # This is how verifiers' own server rebuilds a task, so the taskset's data is not loaded again.
    task_class = environment.taskset.task_type()
    data = task_class.data_type().model_validate(request["task"])
    (slot,) = environment.slots(task_class(data, environment.config.taskset.task))
    # A client reads its key from a variable. A harness inherits none with API_KEY in its name.
    variable = f"POLICY_API_KEY_{request['id']}"
    os.environ[variable] = request["api_key"]
    try:
        client = EvalClientConfig(base_url=request["base_url"], api_key_var=variable)
        return await environment.run_slot(slot, ModelContext(request["model"], client))
    finally:
        del os.environ[variable]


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
    parts = {f"rewards/{name}": it.score for name, it in trace.rewards.items() if it is not None}
    metrics = {f"metrics/{name}": it for name, it in trace.metrics.items() if it is not None}
    return {"reward": trace.reward, **parts, **metrics} if parts else None


def described(error: Exception) -> str:
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


def main() -> None:
    config = json.loads(sys.stdin.readline())
    try:
        if sys.argv[1] == "list":
            list_tasks(config)
        else:
            asyncio.run(play_tasks(config))
    except Exception as error:
        write(error=described(error))


if __name__ == "__main__":
    main()
