"""This module loads a reward function in a worker process, calls it, and reads its result."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nemo_rl.environments.arguments import GroupArguments, Needs, SampleArguments
from nemo_rl.environments.failures import excerpt, finite_score, score_of_exception
from nemo_rl.environments.spec import RewardSpec
from nemo_rl.environments.types import Problem, Reply, Score
from nemo_rl.errors import UserError

_MOST_EXTRAS = 100
_RETURNED = "the reward function returned"


def load_reward(spec: RewardSpec) -> tuple[Callable[..., Any], Needs]:
    """Import and check a reward, and return the function that scores with it, and its needs.

    That function takes a problem and its replies, and returns a score for each reply. Unless the
    reward is per group, there must be only one reply. It is async if the reward is.
    """
    with spec.target.imported("function", "a function(prompt, response, answer)") as function:
        if inspect.isclass(function):
            function = function(**spec.target.kwargs)
            spec = replace(spec, target=replace(spec.target, kwargs={}))
        if not callable(function):
            raise UserError(f"this {type(function).__name__} cannot be called; name a function")
        reward = (_GroupReward if spec.is_per_group else _SampleReward)(function, spec)
    if spec.target.path in ("math", "answer_line"):
        # Loading the LaTeX grammar must count against no reply's time limit.
        function("", r"Answer: $\frac{1}{2}$", "0.5")
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return reward.score_async if is_async else reward.score, reward.needs


_Reader = Callable[[Any], list[Score]]


class _Reward:
    """This wraps the user's function, so that whatever it raises becomes a failed score."""

    needs: Needs

    def __init__(self, function: Callable[..., Any], spec: RewardSpec) -> None:
        self._function = function
        self._spec = spec
        self._runner = asyncio.Runner()

    def score(self, problem: Problem, replies: Sequence[Reply]) -> list[Score]:
        try:
            result, read = self._call(problem, replies)
            if inspect.iscoroutine(result):  # A plain decorator has hidden an `async def`.
                result = self._runner.run(result)
            return read(result)
        except BaseException as error:  # A reward that runs the model's code may meet `sys.exit`.
            return [score_of_exception(error)] * len(replies)

    async def score_async(self, problem: Problem, replies: Sequence[Reply]) -> list[Score]:
        try:
            result, read = self._call(problem, replies)
            return read(await result)
        except BaseException as error:
            return [score_of_exception(error)] * len(replies)

    def _call(self, problem: Problem, replies: Sequence[Reply]) -> tuple[Any, _Reader]:
        """Call the function, and return its result with what turns that into scores."""
        raise NotImplementedError

    def _score_of(self, result: Any, logged: Mapping[Any, Any]) -> Score:
        return read_result(result, logged, self._does_not_apply, _RETURNED)

    def _does_not_apply(self, reward: Any) -> bool:
        return reward is None and self._spec.name is not None


class _SampleReward(_Reward):
    def __init__(self, function: Callable[..., Any], spec: RewardSpec) -> None:
        super().__init__(function, spec)
        self._arguments = SampleArguments(inspect.signature(function), spec)
        self.needs = self._arguments.needs

    def _call(self, problem: Problem, replies: Sequence[Reply]) -> tuple[Any, _Reader]:
        (reply,) = replies
        args, kwargs = self._arguments(problem, reply)
        return self._function(*args, **kwargs), lambda result: [self._score_of(result, {})]


class _GroupReward(_Reward):
    def __init__(self, function: Callable[..., Any], spec: RewardSpec) -> None:
        super().__init__(function, spec)
        self._arguments = GroupArguments(inspect.signature(function), spec)
        self.needs = self._arguments.needs

    def _call(self, problem: Problem, replies: Sequence[Reply]) -> tuple[Any, _Reader]:
        size = len(replies)
        logged: list[dict[str, Any]] = [{} for _ in replies]

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for of_sample, value in zip(logged, values, strict=True):
                of_sample[column] = value

        def log_metric(name: str, value: float) -> None:
            log_extra(name, [value] * size)

        def read(result: Any) -> list[Score]:
            is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
            if not is_list or len(result := list(result)) != size:
                error = f"{_RETURNED} {excerpt(repr(result))}, not a list of {size} rewards"
                return [Score(0.0, error)] * size
            return list(map(self._score_of, result, logged))

        loggers = {"log_metric": log_metric, "log_extra": log_extra}
        return self._function(**self._arguments(problem, replies, loggers)), read

    def _does_not_apply(self, reward: Any) -> bool:
        # TRL reads NaN as None, since a tensor or an array cannot hold None.
        return reward is None or (hasattr(reward, "__float__") and math.isnan(reward))


def read_result(
    result: Any, logged: Mapping[Any, Any], does_not_apply: Callable[[Any], bool], origin: str
) -> Score:
    """Read one sample's result, which is a number, a map or None. Errors begin with `origin`."""
    if isinstance(result, Mapping):
        if "reward" not in result:
            keys = excerpt(repr(list(result)))
            return Score(0.0, f"{origin} a map with no `reward`, only the keys {keys}")
        logged = {**logged, **{key: result[key] for key in result if key != "reward"}}
        result = result["reward"]
    if len(logged) > _MOST_EXTRAS:
        return Score(0.0, f"{origin} {len(logged)} values to log; at most {_MOST_EXTRAS}")
    if does_not_apply(result):
        return _with_logged(Score(0.0, unscored=True), logged)
    return _with_logged(finite_score(result, origin), logged)


def _with_logged(score: Score, logged: Mapping[Any, Any]) -> Score:
    """Add the finite numbers of `logged` to the score's extras, and all but None to its notes."""
    extras, notes = {}, {}
    for key, value in logged.items():
        if (number := _as_finite_number(value)) is not None:
            extras[_plain_text(key)] = number
        elif value is not None:
            notes[_plain_text(key)] = _plain_text(value)
    return score._replace(extras=extras, notes=notes)


def _as_finite_number(value: Any) -> float | None:
    is_array = getattr(value, "ndim", 0) > 0
    if isinstance(value, str) or is_array or not hasattr(value, "__float__"):
        return None
    return float(value) if math.isfinite(value) else None


def _plain_text(value: Any) -> str:
    """Return short text that can be written as UTF-8, and needs none of the user's classes."""
    return excerpt(str(value)).encode(errors="replace").decode()
