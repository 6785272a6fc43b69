"""This module turns an environment's config into what its scorer must load, and imports that."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from nemo_rl.config.built_in_rewards import BUILT_IN_REWARDS
from nemo_rl.config.env import CallConfig, EnvConfig, OwnEnvConfig, RewardConfig, ScoringConfig
from nemo_rl.config.mcp import McpServerConfig
from nemo_rl.config.reward_model import RewardModelConfig
from nemo_rl.environments.failures import excerpt
from nemo_rl.environments.script_code import ScriptCode, is_of_a_script, named_code
from nemo_rl.errors import UserError
from nemo_rl.files import expanded


@dataclass(frozen=True)
class Target:
    """A target is a function or a class that the config names."""

    key: str
    """This config key names it, such as `env.python.reward`."""
    path: str
    """This is `path/to/file.py:name`, `module:name`, or the name of a built-in reward."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    folder: Path = field(default_factory=Path.cwd)
    """The command was run in this folder. Relative paths and the user's modules start here."""
    copy: ScriptCode | None = field(default=None, repr=False)
    """If `path` stands for a function or a class of the calling script, this carries it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "copy", self.copy or named_code(self.path))

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    @property
    def is_built_in(self) -> bool:
        return self.path in BUILT_IN_REWARDS

    @contextmanager
    def imported(
        self, noun: str, wanted: str, modules: dict[Path, ModuleType] | None = None
    ) -> Iterator[Any]:
        """Import and yield the target. Any error, also in the `with` body, becomes a UserError.

        A file is run only once for all the targets that are given the same map of `modules`.
        """
        location, _, name = BUILT_IN_REWARDS.get(self.path, self.path).rpartition(":")
        if not location or not name:
            raise UserError(f"{self}: write path/to/file.py:{noun} or module:{noun}")
        if is_of_a_script(self.path) and not self.copy:
            raise UserError(
                f"{self} was defined in the script that wrote this config; run that script, or "
                f"write path/to/file.py:{noun}"
            )
        modules = {} if modules is None else modules
        try:
            yield self.copy.load() if self.copy else getattr(self._import(location, modules), name)
        except UserError as error:
            raise UserError(f"{self}: {excerpt(str(error))}") from error
        except (Exception, SystemExit) as error:
            cause = excerpt(f"{type(error).__name__}: {error}")
            raise UserError(f"{self} does not give {wanted}: {cause}") from error

    def _import(self, location: str, modules: dict[Path, ModuleType]) -> ModuleType:
        if not location.endswith(".py"):
            sys.path.append(str(self.folder))
            # `pkgutil.resolve_name` would refuse a module or a folder such as `my-rewards`.
            return importlib.import_module(location)
        path = self.folder / expanded(location)
        if path.resolve() in modules:
            return modules[path.resolve()]
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(f"user_reward{len(modules) or ''}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        modules[path.resolve()] = module
        return module


@dataclass(frozen=True)
class RewardSpec:
    """This is one reward function of an environment."""

    target: Target
    name: str | None = None
    """An entry of `env.NAME.rewards` has a name. The one reward of a built-in environment has none.
    """
    weight: float = 1.0
    is_per_group: bool = False
    model: RewardModelConfig | None = None
    """A reward model has these settings, and runs in the scorer's own process."""

    @classmethod
    def of(cls, key: str, config: RewardConfig) -> Self:
        """Return the spec of the entry of `env.NAME.rewards` at `key`."""
        target = Target(f"{key}.path", config.path, config.kwargs)
        return cls(target, config.display_name, config.weight, config.per == "group", config.model)


@dataclass(frozen=True)
class ToolsSpec:
    """These are the tools of the environment at the config's `key`."""

    key: str
    functions: Sequence[Target]
    servers: Mapping[str, McpServerConfig]
    max_result_characters: int
    folder: Path = field(default_factory=Path.cwd)
    """A server's command is run in this folder."""

    @classmethod
    def of(cls, key: str, config: OwnEnvConfig) -> Self:
        paths = enumerate(config.tools)
        functions = [Target(f"{key}.tools.{index}", path) for index, path in paths]
        return cls(key, functions, config.mcp_servers, config.max_tool_result_characters)


@dataclass(frozen=True)
class EnvironmentSpec:
    """This tells a scorer what to load for one environment, and with which limits."""

    scoring: ScoringConfig
    rewards: Sequence[RewardSpec]
    environment_class: Target | None = None
    tools: ToolsSpec | None = None
    agent: Target | None = None
    capacity: int | None = None
    """If the class's sessions are on a server, it holds this many, up to `concurrency`."""

    @classmethod
    def of(cls, name: str, config: EnvConfig) -> Self:
        """Return the spec of the environment that a source's `env_name` calls `name`."""
        if own := config.own.get(name):
            key = f"env.{name}"
            rewards = [
                RewardSpec.of(f"{key}.rewards.{index}", entry)
                for index, entry in enumerate(own.rewards)
            ]
            if own.kind == "tools":
                return cls(own, rewards, tools=ToolsSpec.of(key, own))
            if own.agent:
                return cls(own, rewards, agent=Target(f"{key}.agent", own.agent, own.kwargs))
            if own.openenv:
                return cls._of_openenv(f"{key}.openenv", own, rewards)
            if own.verifiers:
                return cls(own, rewards, agent=_taskset_agent(f"{key}.verifiers", own))
            if own.class_path is None:
                return cls(own, rewards)
            return cls(own, rewards, Target(f"{key}.class_path", own.class_path, own.kwargs))
        if name == "python":
            target = Target("env.python.reward", config.python.reward or "")
            return cls(config.python, [RewardSpec(target)])
        if name == "first_integer":
            return cls(ScoringConfig(num_workers=1), [RewardSpec(Target("env_name", name))])
        by_line = config.math.math_verify_impl == "dapo_math_verify"
        target = Target("env_name", "answer_line" if by_line else "math")
        return cls(config.math, [RewardSpec(target)])

    @classmethod
    def _of_openenv(cls, key: str, own: OwnEnvConfig, rewards: Sequence[RewardSpec]) -> Self:
        """Ask the server what it accepts. This raises UserError if it does not answer."""
        # Every reward's process imports this module, and needs no HTTP client.
        from nemo_rl.environments.openenv.survey import survey

        assert own.openenv
        actions, capacity = survey(key, own.openenv, own.concurrency, own.timeout_seconds)
        # The rest of the time limit is left for `reset` itself.
        kwargs = {"config": own.openenv, "actions": actions, "patience": 0.8 * own.timeout_seconds}
        target = Target(key, "nemo_rl.environments.openenv.environment:OpenEnv", kwargs)
        return cls(own, rewards, target, capacity=capacity)

    @property
    def most_open(self) -> int:
        """A class that `has_limited_sessions` may have this many instances open."""
        return self.capacity or self.concurrency

    @property
    def concurrency(self) -> int:
        """This many calls to `async def` rewards may be in flight."""
        return self.scoring.concurrency if isinstance(self.scoring, CallConfig) else 1


def _taskset_agent(key: str, own: OwnEnvConfig) -> Target:
    limits = {"max_turns": own.turn_limit(1), "seconds": own.timeout_seconds}
    kwargs = {"config": own.verifiers, "folder": Path.cwd(), **limits}
    return Target(key, "nemo_rl.tasksets.agent:TasksetAgent", kwargs)
