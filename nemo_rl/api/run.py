"""`Run` lets a script take the steps of GRPO's loop in any order, and keeps each order correct."""

import atexit
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.session import StepReport
from nemo_rl.api.columns import batch_with, with_loss
from nemo_rl.api.groups import Groups, as_column, padded
from nemo_rl.cluster.actors import ActorFailed
from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.rollouts.buffer import StepRollouts
from nemo_rl.rollouts.mismatch import Sums
from nemo_rl.rollouts.reward_shaping import with_failed_groups_last
from nemo_rl.rollouts.types import to_batch
from nemo_rl.run.objective import GRPOObjective
from nemo_rl.sampling import Sampling

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class _Draw:
    """This is what the run remembers of one `Groups`."""

    groups: StepRollouts
    probed: Sums | None
    old_logprobs: Tensor | None = None
    """[targets] These are kept once the weights change from those that the draw was taken with."""


@dataclass
class _Step:
    """This is what has happened in the present step."""

    report: StepReport = field(default_factory=StepReport)
    validation: StepReport = field(default_factory=StepReport)
    own_metrics: dict[str, float] = field(default_factory=dict)

    @property
    def whole_report(self) -> StepReport:
        return self.report.followed_by(self.validation).followed_by(StepReport(self.own_metrics))


def _verb(method: Callable[Concatenate["Run", P], R]) -> Callable[Concatenate["Run", P], R]:
    """Refuse a closed run, and call the method with the run's own context variables.

    The watch for hung actors is such a variable, and each cell of a notebook may have its own.
    """

    @wraps(method)
    def called(run: "Run", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if run._is_closed:
            raise UserError("this run is closed; open it again, which resumes from any checkpoint")
        return run._context.run(method, run, *args, **kwargs)

    return called


class Run:
    """`open_run` returns this. It is a context manager, which closes the run on exit."""

    def __init__(self, started: AbstractContextManager[GRPO], stop: StopRequest) -> None:
        self._started = started
        self._stop = stop
        self._context = copy_context()
        with _actor_failures_reported():
            self._loop = self._context.run(started.__enter__)
        self._session = self._loop.session
        self._is_closed = False
        self._has_trained = False
        self._steps: Iterator[int] | None = None
        self._step: _Step | None = None
        self._draws: WeakKeyDictionary[Groups, _Draw] = WeakKeyDictionary()
        atexit.register(self._abandon)

    def steps(self) -> Iterator[int]:
        """Yield the number of each remaining step, counting from 1.

        As a step ends, the run validates, logs and saves as its config says. After a `break` or an
        error of yours, a new call goes on with the same step, unless that step has trained.
        """
        self._stop.forget_ctrl_c()
        goes_on = self._step is not None and not self._step.report.updates
        try:
            step = self._session.state.step if goes_on else self._next_step()
            while step is not None:
                self._stop.can_wait = True
                yield step
                step = self._next_step()
        finally:
            self._stop.can_wait = False
        state, received = self._session.state, self._stop.signal
        if received and state.step < state.last_step:
            print(f"Stopped by {received.name} after step {state.step}.", file=sys.stderr)
            raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    @_verb
    def sync_weights(self) -> None:
        """Give the engines the policy's weights. `sample` and `evaluate` do so if it is needed."""
        with self._closing_on_failure():
            self._session.sync_weights()

    @_verb
    def sample(self) -> Groups:
        """Draw the next prompts, and sample and score a group of replies to each."""
        report, session = self._present_step("sample").report, self._session
        with self._closing_on_failure():
            session.sync_weights()
            sampled, probed = self._loop.sample(session.state.step, session.timer)
        # The script may compare groups with each other, and failing must not pay.
        sampled = replace(
            sampled, rewards=with_failed_groups_last(sampled.rewards, sampled.rollouts)
        )
        report.metrics |= sampled.metrics
        report.generated_tokens += int(sampled.metrics["train/total_num_tokens"])
        groups = Groups(sampled, self._loop.objective.outcomes(sampled))
        self._draws[groups] = _Draw(sampled, probed)
        return groups

    @_verb
    def logprobs(self, groups: Groups, model: str = "policy") -> Tensor:
        """Return each sampled token's log-probability under the "policy" now, or another model.

        That is the "reference" or the "teacher". The result is [groups, samples, longest], with 0
        past a sample's length. It is at the sampling temperature, and without top-k and top-p.
        """
        batch = to_batch(self._draw_of(groups).groups.rollouts)
        config, teacher = self._loop.config, self._objective.teacher
        if model not in ("policy", *config.frozen_models, *config.side_models):
            raise UserError(
                f"this run has no model {model!r}; use 'policy', 'reference' with "
                "loss_fn.load_reference=true, or 'teacher' with teacher.model_name"
            )
        if model == "reference":
            batch = batch.without("routed_experts")  # The reference chooses its own experts.
        sampling = Sampling(self._loop.objective.sampling.temperature)
        with self._closing_on_failure():
            self._session.release_gpus()
            with self._session.timer("policy_and_reference_logprobs"):
                if teacher and model == "teacher":
                    logprobs = teacher.logprobs(batch)
                else:
                    logprobs = self._session.policy.logprobs(batch, sampling, model).unfiltered
        return padded(logprobs, groups.lengths)

    @_verb
    def train(
        self, /, groups: Groups, loss: Callable[..., Any] | None = None, **columns: Tensor
    ) -> dict[str, float]:
        """Pass once over `groups`, in updates of `train_global_batch_size`, and return the metrics.

        `loss` is written as for `loss_fn.path`, and may also ask for any of `columns` by name. Each
        is [groups, samples] or [groups, samples, longest]. Without a `loss`, or without the column
        `advantages`, the config's is used.
        """
        step, draw, session = self._present_step("train"), self._draw_of(groups), self._session
        outcomes = self._loop.objective.outcomes(draw.groups)
        checked = {name: as_column(name, values, outcomes) for name, values in columns.items()}
        objective = with_loss(self._objective, loss, columns)
        loop = replace(self._loop, objective=objective)
        with self._closing_on_failure():
            session.release_gpus()
            with session.timer("policy_and_reference_logprobs"):
                self._keep_old_logprobs(but=draw)
                batch, advantages = batch_with(objective, session.policy, draw.groups, checked)
            if draw.old_logprobs is not None:
                batch = batch.with_columns("target", old_logprobs=draw.old_logprobs)
            outcome = loop.learn(draw.groups, batch, advantages, session.timer)
            draw.old_logprobs = torch.cat([cast(Tensor, it.per_target) for it in outcome.updates])
            report = loop.report(outcome._replace(probed=draw.probed))
            step.report = step.report.followed_by(replace(report, generated_tokens=0))
            step.validation = StepReport()  # It must not rank the checkpoint of other weights.
            self._has_trained = True
            if report.fault:
                self._finish_step()
        return report.metrics

    @_verb
    def evaluate(self) -> dict[str, float]:
        """Score the policy's present weights on the validation rows, and return the metrics."""
        if not self._session.validation_prompts:
            raise UserError(
                "there are no rows to evaluate on; set data.validation or "
                "data.train.split_validation_size"
            )
        with self._closing_on_failure():
            metrics, samples = self._session.evaluate(self._loop.measure)
        if self._step:
            self._step.validation = StepReport(dict(metrics), {"val": samples})
        return metrics

    @_verb
    def log(self, metrics: Mapping[str, float]) -> None:
        """Add numbers of your own to the present step's metrics."""
        step = self._present_step("log")
        if not isinstance(metrics, Mapping):
            raise UserError("log() takes a dict, such as {'own/score': 0.5}")
        for name, value in metrics.items():
            if not isinstance(name, str) or name == "step":
                raise UserError(f"a metric cannot be named {name!r}; use a name such as own/score")
            try:
                step.own_metrics[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise UserError(f"the metric {name} must be a single number") from None

    @_verb
    def save(self) -> Path:
        """End the present step with a checkpoint, wait for it, and return its step folder.

        If the present step has not trained, it goes on, and the step before it is saved.
        """
        state = self._session.state
        if state.folder is None:
            raise UserError("checkpointing is off; set checkpointing.enabled=true")
        with self._closing_on_failure():
            self._save_what_is_trained()
            state.finish_save()
        if state.checkpoint is None:
            raise UserError("no step has been taken, so there is nothing to save")
        return state.checkpoint

    def close(self) -> None:
        """Save what has been trained, as `save` does, and stop the actors."""
        if not self._is_closed:
            self._context.run(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif not self._is_closed:
            self._context.run(self._stop_actors, error)

    @property
    def _objective(self) -> GRPOObjective:
        return cast(GRPOObjective, self._loop.objective)

    @_verb
    def _next_step(self) -> int | None:
        with self._closing_on_failure():
            self._finish_step()
            self._steps = self._steps or self._session.steps(self._loop.measure)
            step = next(self._steps, None)
        if step is None:
            self._steps = None
        else:
            self._step = _Step()
        return step

    def _finish_step(self, must_save: bool = False) -> None:
        step, self._step = self._step, None
        if step:
            # A checkpoint holds only the step's number, from which a resumed run finds its rate.
            self._session.policy.advance_schedule()
            self._session.finish_step(step.whole_report, self._loop.measure, must_save)

    def _save_what_is_trained(self) -> None:
        """A step that has not trained must not be saved, or a run that resumed would skip it."""
        if self._step and self._step.report.updates:
            self._finish_step(must_save=True)
        else:
            self._session.release_gpus()
            self._session.state.save_step_before(self._session.policy)

    def _present_step(self, verb: str) -> _Step:
        if self._step is None:
            raise UserError(
                f"{verb}() needs a step that is under way; call it inside `for step in "
                "run.steps()`, and before save(), which ends the step"
            )
        return self._step

    def _draw_of(self, groups: Groups) -> _Draw:
        if not (isinstance(groups, Groups) and groups in self._draws):
            raise UserError("groups must be what this run's sample() returned")
        return self._draws[groups]

    def _keep_old_logprobs(self, but: _Draw) -> None:
        """Before the weights change, compute what the draws that are still held will need."""
        policy, sampling = self._session.policy, self._loop.objective.sampling
        for draw in list(self._draws.values()):
            if draw is not but and draw.old_logprobs is None:
                batch = to_batch(draw.groups.rollouts)
                draw.old_logprobs = policy.logprobs(batch, sampling).sampled

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Close the run if the actors are interrupted, since an update may be half done."""
        try:
            yield
        except BaseException as error:
            with _actor_failures_reported():
                self._stop_actors(error)
                raise

    def _close(self) -> None:
        with self._closing_on_failure():
            if self._has_trained:
                self._save_what_is_trained()
            if (step := self._step) and (step.own_metrics or step.validation.metrics):
                report = step.whole_report
                self._session.tracker.log(self._session.state.step, report.metrics, report.samples)
        with _actor_failures_reported():
            self._stop_actors(None)

    def _stop_actors(self, error: BaseException | None) -> None:
        self._is_closed = True
        atexit.unregister(self._abandon)
        try:
            if error is None:
                self._started.__exit__(None, None, None)
            else:
                self._started.__exit__(type(error), error, error.__traceback__)
        finally:
            # A notebook keeps the run, and in one process its models would stay in memory.
            del self._loop, self._session
            self._steps = self._step = None

    def _abandon(self) -> None:
        """Stop the actors of a run that is still open as Python exits, perhaps after an error."""
        self._context.run(self._stop_actors, SystemExit())


@contextmanager
def _actor_failures_reported() -> Iterator[None]:
    """Raise a public error for a failed actor. There is no restart, as the loop is the script's."""
    try:
        yield
    except (ActorFailed, ray.exceptions.RayError) as error:
        raise RunStopped(f"{error}\nOpen the run again to resume from any checkpoint.") from None
