"""This module gives a reward function the arguments that its signature asks for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.environments.spec import RewardSpec
from nemo_rl.environments.types import Problem, Reply
from nemo_rl.errors import UserError

_FIRST_THREE = ("prompt", "response", "answer")
_OF_A_SAMPLE: dict[str, Callable[[Problem, Reply], Any]] = {
    "prompt": lambda problem, _: problem.text,
    "response": lambda _, reply: reply.text,
    "answer": lambda problem, _: problem.answer,
    "row": lambda problem, _: problem.row,
    "messages": lambda problem, reply: [*problem.messages, *reply.messages],
    "reasoning": lambda _, reply: reasoning_of(reply.text),
    "raw_response": lambda _, reply: reply.raw_text,
    "token_ids": lambda _, reply: list(reply.token_ids),
    "truncated": lambda _, reply: reply.truncated,
}
_OF_A_GROUP = ("prompts", "completions", "completion_ids", "trainer_state")
_LOGGERS = ("log_metric", "log_extra")
_NOT_PASSED = ("prompt", "completion")  # TRL passes every column but these.
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Needs(NamedTuple):
    """This says what the rows and the replies must supply to a function."""

    answer: bool = False
    columns: Sequence[str] = ()
    raw_response: bool = False


class SampleArguments:
    """This builds the arguments of a function that scores one sample.

    Building it raises UserError or TypeError if the function cannot be called.
    """

    def __init__(self, signature: Signature, spec: RewardSpec) -> None:
        self._kwargs = spec.target.kwargs
        if "completions" in signature.parameters and "completions" not in self._kwargs:
            raise UserError(
                "it takes `completions`, as a reward for TRL does; list it in env.NAME.rewards "
                "with per: group"
            )
        self._by_position = _FIRST_THREE if _goes_by_position(signature, spec) else ()
        offered = [name for name in _OF_A_SAMPLE if name not in (*self._by_position, *self._kwargs)]
        # A bare `(*args, **kwargs)` is a decorator's wrapper, whose function may take nothing more.
        is_wrapper = self._by_position and not _names(signature, (*_BY_POSITION, *_BY_NAME))
        self._by_name = [] if is_wrapper else _accepted(signature, offered)
        if not self._by_position:
            _refuse_unknown(_required(signature), [*offered, *self._kwargs])
        signature.bind(*self._by_position, **dict.fromkeys(self._by_name), **self._kwargs)
        self.needs = Needs(
            answer=bool(self._by_position) or "answer" in _required(signature, self._kwargs),
            raw_response="raw_response" in self._by_name,
        )

    def __call__(self, problem: Problem, reply: Reply) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and the keyword arguments."""
        args = [_OF_A_SAMPLE[name](problem, reply) for name in self._by_position]
        kwargs = {name: _OF_A_SAMPLE[name](problem, reply) for name in self._by_name}
        return args, kwargs | deepcopy(dict(self._kwargs))


class GroupArguments:
    """This builds the arguments of a function that scores a whole group, as TRL does.

    Building it raises UserError or TypeError if the function cannot be called on any row.
    """

    def __init__(self, signature: Signature, spec: RewardSpec) -> None:
        self._signature = signature
        self._kwargs = spec.target.kwargs
        required = _required(signature, self._kwargs)
        if "prompt" in required or "completion" in required:
            raise UserError(
                "with per: group, it gets `prompts` and `completions`, and no `prompt` or "
                "`completion`; to score one sample at a time, remove per: group"
            )
        signature.bind(**dict.fromkeys(required), **self._kwargs)
        self.needs = Needs(
            columns=[name for name in required if name not in (*_OF_A_GROUP, *_LOGGERS)]
        )

    def __call__(
        self, problem: Problem, replies: Sequence[Reply], loggers: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the keyword arguments. `loggers` has `log_metric` and `log_extra`."""
        if problem.is_conversational or any(len(reply.messages) > 1 for reply in replies):
            prompt: Any = list(problem.messages)
            completions: list[Any] = [list(reply.messages) for reply in replies]
        else:
            prompt, completions = problem.text, [reply.text for reply in replies]
        offered = {
            **{
                name: [value] * len(replies)
                for name, value in problem.row.items()
                if isinstance(name, str) and name not in _NOT_PASSED
            },
            "prompts": [deepcopy(prompt) for _ in replies],
            "completions": completions,
            "completion_ids": [list(reply.completion_ids) for reply in replies],
            "trainer_state": problem.trainer_state,
            **loggers,
        }
        accepted = {name: offered[name] for name in _accepted(self._signature, offered)}
        return accepted | deepcopy(dict(self._kwargs))


def _goes_by_position(signature: Signature, spec: RewardSpec) -> bool:
    """Say whether the function gets the prompt, the response and the answer by position.

    It does if it has names of its own for them, as `score(question, reply, truth)` has.
    """
    parameters = signature.parameters.values()
    leading = [parameter for parameter in parameters if parameter.kind in _BY_POSITION][:3]
    known = (*_OF_A_SAMPLE, *spec.target.kwargs)
    own = [
        parameter
        for parameter in leading
        if parameter.name not in known or parameter.kind == Parameter.POSITIONAL_ONLY
    ]
    is_in_order = all(
        parameter in own or parameter.name == usual
        for parameter, usual in zip(leading, _FIRST_THREE, strict=False)
    )
    if len(leading) < 3:
        return is_in_order and bool(_names(signature, [Parameter.VAR_POSITIONAL]))
    requires_own = any(parameter.default is Parameter.empty for parameter in own)
    if spec.name:
        return requires_own and is_in_order
    # `env.python.reward` also takes `(prompt, response, truth=None)` and `(task, answer, truth)`.
    asks_for_no_more = all(
        parameter in own or parameter.name in _FIRST_THREE for parameter in leading
    )
    return bool(own) and (is_in_order or (requires_own and asks_for_no_more))


def _names(signature: Signature, kinds: Collection[Any]) -> list[str]:
    return [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]


def _accepted(signature: Signature, offered: Collection[str]) -> list[str]:
    """Return those of the `offered` names that the function takes as keyword arguments."""
    if _names(signature, [Parameter.VAR_KEYWORD]):
        return list(offered)
    return [name for name in _names(signature, _BY_NAME) if name in offered]


def _required(signature: Signature, given: Collection[str] = ()) -> list[str]:
    """Return the names of the parameters that have no default, and are not among `given`."""
    return [
        name
        for name in _names(signature, (*_BY_POSITION, *_BY_NAME))
        if signature.parameters[name].default is Parameter.empty and name not in given
    ]


def _refuse_unknown(required: Sequence[str], supplied: Collection[str]) -> None:
    if unknown := [name for name in required if name not in supplied]:
        raise UserError(
            f"nothing supplies its argument `{unknown[0]}`. A reward can ask for "
            f"{', '.join(_OF_A_SAMPLE)}, and for its kwargs. To read a column, ask for `row`"
        )
