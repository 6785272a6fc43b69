"""This module gives a reward function the arguments that its signature asks for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.environments.spec import RewardSpec
from nemo_rl.environments.types import Message, Problem, Reply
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
_OF_THE_REPLY = {"response", "messages", "reasoning", "raw_response", "token_ids", "truncated"}
# A function that takes the first three by position may have given them these names.
_OTHER_NAMES = ({"messages", "row"}, {"answer", "reasoning", "raw_response"}, {"response", "row"})
_OF_A_GROUP = ("prompts", "completions", "completion_ids", "trainer_state")
_LOGGERS = ("log_metric", "log_extra")
_NOT_PASSED = ("prompt", "completion")  # TRL passes every column but these.
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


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
        _refuse_misleading(signature, spec)
        self._by_position = _FIRST_THREE if _goes_by_position(signature, spec) else ()
        filled = _names(signature, BY_POSITION)[: len(self._by_position)]
        taken = (*self._by_position, *filled, *self._kwargs)
        offered = [name for name in _OF_A_SAMPLE if name not in taken]
        # A bare `(*args, **kwargs)` is a decorator's wrapper, whose function may take nothing more.
        is_wrapper = self._by_position and not _names(signature, (*BY_POSITION, *BY_NAME))
        self._by_name = [] if is_wrapper else accepted_names(signature, offered)
        if not self._by_position:
            _refuse_unknown(required_names(signature), [*offered, *self._kwargs])
        signature.bind(*self._by_position, **dict.fromkeys(self._by_name), **self._kwargs)
        renames_answer = bool(self._by_position) and "answer" not in signature.parameters
        self.needs = Needs(
            answer=renames_answer or "answer" in required_names(signature, self._kwargs),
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
        required = required_names(signature, self._kwargs)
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
            pairs: list[tuple[Any, Any]] = [_divided(problem, reply) for reply in replies]
        else:
            pairs = [(problem.text, reply.text) for reply in replies]
        offered = {
            **{
                name: [value] * len(replies)
                for name, value in problem.row.items()
                if isinstance(name, str) and name not in _NOT_PASSED
            },
            "prompts": [deepcopy(prompt) for prompt, _ in pairs],
            "completions": [completion for _, completion in pairs],
            "completion_ids": [list(reply.completion_ids) for reply in replies],
            "trainer_state": problem.trainer_state,
            **loggers,
        }
        accepted = {name: offered[name] for name in accepted_names(self._signature, offered)}
        return accepted | deepcopy(dict(self._kwargs))


def _divided(problem: Problem, reply: Reply) -> tuple[list[Message], list[Message]]:
    """Return the messages before the first reply, and the rest.

    An agent's own opening and a class's first observations thus count as the prompt.
    """
    first = [message["role"] for message in reply.messages].index("assistant")
    return [*problem.messages, *reply.messages[:first]], list(reply.messages[first:])


def _goes_by_position(signature: Signature, spec: RewardSpec) -> bool:
    """Say whether the function gets the prompt, the response and the answer by position.

    It does if it has names of its own for them, as `score(question, reply, truth)` has. It also
    does if it has the usual three, since a decorator around it may take no keywords.
    """
    leading = [signature.parameters[name] for name in _names(signature, BY_POSITION)[:3]]
    if len(leading) < 3 and not _names(signature, [Parameter.VAR_POSITIONAL]):
        return False
    if any(parameter.name in spec.target.kwargs for parameter in leading):
        return False
    own = [
        parameter
        for parameter in leading
        if parameter.name not in _OF_A_SAMPLE or parameter.kind == Parameter.POSITIONAL_ONLY
    ]
    requires_own = any(parameter.default is Parameter.empty for parameter in own)
    misplaced = [
        (place, parameter.name)
        for place, parameter in enumerate(leading)
        if parameter not in own and parameter.name != _FIRST_THREE[place]
    ]
    if spec.name:
        return not misplaced and (requires_own or not own)
    # `env.python.reward` also takes `(prompt, response, truth=None)` and `(task, answer, truth)`.
    if not misplaced:
        return True
    works_by_name = not requires_own and not _OF_THE_REPLY.isdisjoint(signature.parameters)
    return not works_by_name and all(name in _OTHER_NAMES[place] for place, name in misplaced)


def _refuse_misleading(signature: Signature, spec: RewardSpec) -> None:
    """Refuse a function that could be called, but perhaps not as its author meant."""
    is_python_reward = spec.name is None
    if is_python_reward and _names(signature, BY_POSITION) == ["prompt", "answer", "response"]:
        raise UserError(
            "its `answer` could be the reply, which comes second, or the row's answer; write its "
            "parameters as (prompt, response, answer), where `response` is the reply"
        )
    takes_any_keyword = bool(_names(signature, [Parameter.VAR_KEYWORD]))
    only_renames = is_python_reward and _goes_by_position(signature, spec) and not takes_any_keyword
    if "completions" in signature.parameters.keys() - spec.target.kwargs and not only_renames:
        raise UserError(
            "it takes `completions`, as a reward for TRL does; list it in env.NAME.rewards with "
            "per: group"
        )


def _names(signature: Signature, kinds: Collection[Any]) -> list[str]:
    return [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]


def accepted_names(signature: Signature, offered: Collection[str]) -> list[str]:
    """Return those of the `offered` names that the function takes as keyword arguments."""
    if _names(signature, [Parameter.VAR_KEYWORD]):
        return list(offered)
    return [name for name in _names(signature, BY_NAME) if name in offered]


def required_names(signature: Signature, given: Collection[str] = ()) -> list[str]:
    """Return the names of the parameters that have no default, and are not among `given`."""
    return [
        name
        for name in _names(signature, (*BY_POSITION, *BY_NAME))
        if signature.parameters[name].default is Parameter.empty and name not in given
    ]


def _refuse_unknown(required: Sequence[str], supplied: Collection[str]) -> None:
    if unknown := [name for name in required if name not in supplied]:
        raise UserError(
            f"nothing supplies its argument `{unknown[0]}`. A reward can ask for "
            f"{', '.join(_OF_A_SAMPLE)}, and for its kwargs. To read a column, ask for `row`"
        )
