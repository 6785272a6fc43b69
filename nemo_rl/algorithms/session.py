"""A session holds the actors of a run that samples from its policy, and begins and ends its steps.

The loops of GRPO, PPO and distillation are written on it, and so is `nemo_rl.api.Run`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from nemo_rl.cluster.base import Cluster
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.types import TrainerState
from nemo_rl.errors import RunStopped
from nemo_rl.evaluation.validation import validate
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.models.heads import Head
from nemo_rl.policy.runner import Update
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.types import Rollout
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.run.generation import start_policy_and_rollouts
from nemo_rl.run.metrics import speed_metrics
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.profiler import Profiler
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.sinks import SampleLog
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker

Measure = Callable[[Sequence[Rollout]], dict[str, float]]
"""This gives an algorithm's own metrics of a validation's rollouts. It may use the trainer."""


@dataclass
class StepReport:
    """This is what a step has to log."""

    metrics: dict[str, float] = field(default_factory=dict)
    samples: dict[str, SampleLog] = field(default_factory=dict)
    updates: Sequence[Update] = ()
    trained_tokens: int = 0
    generated_tokens: int = 0
    fault: str | None = None
    """If the step went wrong, this says why the run must stop without saving it."""

    def followed_by(self, later: "StepReport") -> "StepReport":
        """Join two parts of one step. Of metrics or samples with one name, the later are kept."""
        return StepReport(
            self.metrics | later.metrics,
            self.samples | later.samples,
            [*self.updates, *later.updates],
            self.trained_tokens + later.trained_tokens,
            self.generated_tokens + later.generated_tokens,
            self.fault or later.fault,
        )


@dataclass
class Session:
    """A loop takes its `steps`, and ends each with `finish_step`.

    In between, it calls `sync_weights` before it uses `collector`, and `release_gpus` before it
    changes the weights of `policy`. Either does nothing more if it is called twice.
    """

    config: RolloutRun
    policy: Policy
    collector: Collector
    weight_sync: WeightSync
    validation_prompts: Sequence[Prompt]
    state: TrainState[Prompt]
    tracker: Tracker
    gpus: GpuMonitor
    profiler: Profiler
    timer: Timer = field(default_factory=Timer)
    """This times the present step."""
    _timing_step: ExitStack = field(default_factory=ExitStack)
    _is_generating: bool = False

    @classmethod
    def start(
        cls,
        engine: EngineSpec,
        inputs: RunInputs[Any, Prompt],
        cluster: Cluster,
        state: TrainState[Prompt],
        tracker: Tracker,
        heads: Mapping[str, Head] | None = None,
    ) -> Self:
        """Start the actors on `cluster`, and load any checkpoint of `state`."""
        config, prompts = inputs.config, inputs.validation_rows
        gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
        policy, collector, sync = start_policy_and_rollouts(engine, inputs, cluster, state, heads)
        profiler = Profiler(policy, config.logger.profile_steps, state, tracker.folder)
        return cls(config, policy, collector, sync, prompts, state, tracker, gpus, profiler)

    def steps(self, measure: Measure) -> Iterator[int]:
        """Validate if that is due at the start, and then begin each of `TrainState.steps`."""
        if self.state.step == 0 and self.state.should_validate:
            metrics, validated = self.evaluate(measure)
            self.tracker.log(0, metrics, {"val": validated})
        for step in self.profiler.tracing(self.state.steps()):
            self.timer = Timer(self.profiler.phase)
            self._timing_step.enter_context(self.timer("total_step_time"))
            yield step

    def sync_weights(self) -> None:
        """Make the generator ready to sample for this step, from the policy's present weights."""
        self._generate(self.timer, steps_done=max(self.state.step - 1, 0))

    def release_gpus(self, timer: Timer | None = None) -> None:
        """Make the trainer ready. The generator may sleep until the next `sync_weights`."""
        if self._is_generating:
            self.weight_sync.release_gpus(timer or self.timer)
            self._is_generating = False

    def evaluate(self, measure: Measure) -> tuple[dict[str, float], SampleLog]:
        """Validate the policy's present weights, and return the metrics and the samples."""
        step, timer = self.state.step, Timer(self.profiler.phase)
        with timer("validation"):
            self._generate(timer, steps_done=step)
            prompts = self.validation_prompts
            metrics, records, rollouts = validate(self.collector, prompts, self.config, step)
            self.release_gpus(timer)
            metrics |= measure(rollouts)
        metrics["timing/validation/total_validation_time"] = timer.seconds["validation"]
        return metrics, SampleLog.of(records)

    def finish_step(self, report: StepReport, measure: Measure, must_save: bool = False) -> None:
        """Validate if that is due, log the step, and save it if that is due.

        A step with a `fault` is only logged, and raises `RunStopped`.
        """
        self.release_gpus()
        self._timing_step.close()
        step, metrics, samples = self.state.step, dict(report.metrics), dict(report.samples)
        if report.fault:
            self.tracker.log(step, metrics | self._speed(report), samples)
            raise RunStopped(f"stopped at step {step}, which was not saved: {report.fault}")
        if self.state.should_validate:
            validation, samples["val"] = self.evaluate(measure)
            metrics |= validation
        with self.state.saving(self.policy, metrics, self.timer, must_save):
            self.tracker.log(step, metrics | self._speed(report), samples)

    def _generate(self, timer: Timer, steps_done: int) -> None:
        if not self._is_generating:
            self.weight_sync.sync_weights(timer)
            self._is_generating = True
        self.collector.environments.trainer_state = TrainerState(steps_done, self.state.last_step)

    def _speed(self, report: StepReport) -> dict[str, float]:
        seconds, tokens = self.timer.seconds, (report.trained_tokens, report.generated_tokens)
        device = self.policy.device_name
        speed = speed_metrics(self.config, device, seconds, report.updates, *tokens)
        return speed | self.gpus.read()
