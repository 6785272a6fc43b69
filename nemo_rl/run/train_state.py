"""This module tracks a run's progress, says when to validate, and saves and resumes checkpoints."""

import logging
import math
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple

from nemo_rl.checkpoint.description import describe_base_model
from nemo_rl.checkpoint.disk import writing
from nemo_rl.checkpoint.export import export
from nemo_rl.checkpoint.held_out import HeldOut
from nemo_rl.checkpoint.store import (
    CONFIG_FILE,
    FORMAT_VERSION,
    TOKENIZER_FOLDER,
    CheckpointStore,
    TrainingInfo,
    verify_step,
    write_training_info,
)
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.base_run import Config
from nemo_rl.config.load import to_yaml
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.sampler import Position, RowSampler
from nemo_rl.data.sources.splits import Row, held_out_problems
from nemo_rl.data.text_packing import PackedTextSampler
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.experiment import TRAINING_ROWS, identify_experiment
from nemo_rl.run.pending_save import PendingSave
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.resume import check_resumable, check_same_experiment
from nemo_rl.tracking.timer import Timer

log = logging.getLogger(__name__)


class _EndedStep(NamedTuple):
    number: int
    position: Position
    metrics: Mapping[str, float]


class TrainState(Generic[Row]):
    """This is the controller's part of a run's state: the step, and the position in the rows.

    It starts from the newest checkpoint in `store`, if there is one, and writes the next ones. With
    a `store` of None, it starts at step 0 and saves nothing. `started` is the `time.monotonic` at
    which the command began.
    """

    def __init__(
        self,
        inputs: RunInputs[Any, Row],
        store: CheckpointStore | None,
        started: float,
        stop: StopRequest | None = None,
    ) -> None:
        self._inputs = inputs
        self._store = store
        self._started = started
        self._config: Config = inputs.config
        self._stop = stop or StopRequest()
        self.folder = store.folder if store else None
        self._longest_step = 0.0
        self._longest_save = 0.0
        self._step_began = started
        self._pending_save: PendingSave | None = None
        self.run_id = uuid.uuid4().hex[:12]
        self.tokens_that_fit: int | None = None
        self._experiment = identify_experiment(inputs) if store else {}
        self._inherited_steps = 0
        self.rewind()

    def rewind(self) -> None:
        """Go to the newest checkpoint, or to the start if there is none.

        This deletes any unfinished checkpoint, which is a `tmp_step_N` folder. It refuses a newest
        checkpoint that this run may not resume from.
        """
        self.rows: RowSampler[Row] = _row_sampler(self._inputs.train_rows, self._config)
        self.step = 0
        self.out_of_time = False
        self.checkpoint: Path | None = None
        if self._store:
            self._store.discard_staging_dirs()
            self.checkpoint = self._store.newest()
        if self.checkpoint:
            self._resume(self.checkpoint)
        self._saved_step = self.step
        self._step_before = _EndedStep(self.step, self.rows.position, {})

    @property
    def last_step(self) -> int:
        """This is the step at which the run should end, given its limits and the rows left.

        It may fall if rows are dropped, or if dynamic sampling draws extra ones. With packed text
        it is an estimate, which may also rise. It is never above `max_num_steps`.

        Do not read this between the start of a step and its draw of rows. In that interval the step
        is counted both in `step` and in the rows left, so the result can be one too high.
        """
        schedule = self._config.schedule
        left = self.rows.steps_left(schedule.max_num_epochs)
        return min(schedule.max_num_steps, self.step + left)

    def steps_left(self) -> int:
        """Estimate how many steps will follow the present one, going by `last_step`.

        Call this between steps, or after a step has drawn its rows.
        """
        return self.last_step - self.step

    def steps(self) -> Iterator[int]:
        """Yield the number of each remaining step, until the run ends or must stop early.

        Once this has begun, a first SIGINT or SIGTERM lets the present step finish. With
        checkpointing on, the run stops only after a saved step, so a signal that comes too late for
        this step's save is followed by one more step. The iterator ends only when the last
        checkpoint has been published.
        """
        self._stop.can_wait = True
        while self.step < self.last_step and not self.out_of_time:
            self.step += 1
            self._step_began = time.monotonic()
            yield self.step
            self._longest_step = max(self._longest_step, time.monotonic() - self._step_began)
            if self._stop.signal and (self._store is None or self._saved_step == self.step):
                break
        self.finish_save()

    @property
    def should_validate(self) -> bool:
        """It is true if validation is due at the present step."""
        schedule = self._config.schedule
        if self.step == 0:
            return schedule.val_at_start and bool(self._inputs.validation_rows)
        periodic = schedule.val_period > 0 and self.step % schedule.val_period == 0
        return periodic or (schedule.val_at_end and self.step == self.last_step)

    @contextmanager
    def saving(
        self, policy: Policy, metrics: Mapping[str, float], timer: Timer, must_save: bool = False
    ) -> Iterator[None]:
        """If a checkpoint is due, begin it on entering the `with`, and let it finish on leaving.

        It records the state as it is on entering. The caller logs the step inside the `with`. So
        the log has the time for which training paused, and no step has a checkpoint before it has
        been logged. With `async_save`, the checkpoint is written and published while later steps
        run. If that fails, the next call raises the error.

        If checkpointing is on, one is due every `save_period` steps, at the last step, after a
        signal, and when `checkpoint_must_save_by` is near. In that last case, this also sets
        `out_of_time`, which ends `steps`. With `must_save`, one is due in any case.
        """
        self._step_before = _EndedStep(self.step, self.rows.position, metrics)
        if self._pending_save and self._pending_save.done:
            self.finish_save()
        if self._store is None or not (self._save_is_due() or must_save):
            yield
            return
        config = self._config.checkpointing
        with timer("checkpointing"), writing(self._store.folder):
            self.finish_save()  # The workers have room for only one copy.
            folder = self._store.staging_dir(self.step)
            add_files = partial(self._add_files, folder, self._training_info(policy, metrics))
            writes = []
            sides = {name: policy.side_models[name] for name in self._inputs.trained_side_models}
            for name, model in {"policy": policy, **sides}.items():
                if config.async_save:
                    writes += model.save_in_background(folder / name, config.save_optimizer)
                else:
                    model.save(folder / name, config.save_optimizer)
        yield
        self._pending_save = PendingSave(self._store, self.step, writes, add_files)
        self._saved_step = self.step
        if not config.async_save:
            self.finish_save()

    def save_step_before(self, policy: Policy) -> None:
        """Save the step that ended last, unless it has been saved. The present step can go on.

        No weight may have changed since. A run that resumes begins the present step again, with the
        same rows.
        """
        before, present = self._step_before, (self.step, self.rows.position)
        if before.number == self._saved_step:
            return
        self.step, self.rows.position = before.number, before.position
        try:
            with self.saving(policy, before.metrics, Timer(), must_save=True):
                pass
        finally:
            self.step, self.rows.position = present

    def finish_save(self) -> None:
        """Wait until any pending save has been published. If the wait fails, abandon the save."""
        if self._store is None or self._pending_save is None:
            return
        try:
            self._pending_save.wait()
            self._longest_save = max(self._longest_save, self._pending_save.seconds)
            self.checkpoint = self._store.newest()
        finally:
            self._abandon_save()

    @contextmanager
    def saving_despite_errors(self) -> Iterator[None]:
        """If an error leaves the `with`, first let any pending save finish.

        The workers must still be there, so that a failed step does not cost the checkpoint before
        it. A `KeyboardInterrupt` does not wait, and abandons the save.
        """
        try:
            yield
        except Exception:
            try:
                self.finish_save()
            except Exception as error:  # The first error is the one to raise.
                log.warning("Step %d was not saved: %s", self._saved_step, error)
            raise
        finally:
            self._abandon_save()

    def _abandon_save(self) -> None:
        if self._pending_save:
            self._pending_save.abandon()
        self._pending_save = None

    def _save_is_due(self) -> bool:
        config = self._config.checkpointing
        now = time.monotonic()
        if (limit := config.time_limit_seconds) is not None and self.step < self.last_step:
            # Go on only if there is time for one more step and its save, twice over. Each is
            # assumed to take as long as the longest so far.
            step = max(self._longest_step, now - self._step_began)
            save = max(self._longest_save, self._pending_save.seconds if self._pending_save else 0)
            self.out_of_time = now - self._started + 2 * (step + save) >= limit
        ending = self.out_of_time or self._stop.signal is not None or self.step == self.last_step
        return ending or self.step % config.save_period == 0

    def _training_info(self, policy: Policy, metrics: Mapping[str, float]) -> TrainingInfo:
        return TrainingInfo(
            step=self.step,
            epoch=self.rows.epoch,
            prompts_drawn=self.rows.drawn,
            tokens_carried=self.rows.carried,
            model_fingerprint=self._inputs.base_model.fingerprint,
            data_fingerprint=self._order_fingerprint(FORMAT_VERSION),
            tokens_that_fit=policy.tokens_that_fit,
            run_id=self.run_id,
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
            experiment=self._experiment,
            inherited_steps=self._inherited_steps,
        )

    def _add_files(self, folder: Path, info: TrainingInfo) -> None:
        """Write the controller's files beside the workers' shards.

        Later steps may be running, so whatever they change must come from `info`.
        """
        self._inputs.chat.tokenizer.save_pretrained(folder / "policy" / TOKENIZER_FOLDER)
        describe_base_model(
            self._inputs.base_model, folder / "policy", self._config.policy.precision
        )
        for name, side in self._inputs.trained_side_models.items():
            describe_base_model(side.base_model, folder / name, side.config.precision)
        problems = held_out_problems(self._inputs.train_rows, self._inputs.held_out)
        HeldOut(problems=problems).write(folder / "policy")
        (folder / CONFIG_FILE).write_text(to_yaml(self._config), encoding="utf-8")
        write_training_info(folder, info)
        if self._config.checkpointing.save_consolidated:
            dtype = export(folder, folder / "policy" / "consolidated")
            log.info("Exported step %d to its policy/consolidated in %s.", info.step, dtype)

    def _resume(self, folder: Path) -> None:
        info = verify_step(folder)
        check_resumable(folder, info, self._inputs)
        has_same_order = info.data_fingerprint == self._order_fingerprint(info.format_version)
        self._inherited_steps = check_same_experiment(
            folder, info, self._inputs, self._experiment, has_same_order
        )
        self.step = info.step
        self.tokens_that_fit = info.tokens_that_fit
        self.run_id = info.run_id or self.run_id
        self.rows.position = Position(info.epoch, info.prompts_drawn, info.tokens_carried)
        if not has_same_order:
            log.warning("The rows or their order have changed, so this epoch starts again.")
            self.rows.position = Position(info.epoch)

    def _order_fingerprint(self, format_version: int) -> str:
        """Return a string that changes whenever a saved position would point at other rows."""
        if format_version == 1:
            return self.rows.fingerprint
        form = "joined" if isinstance(self.rows, PackedTextSampler) else "whole"
        return f"{self._experiment[TRAINING_ROWS]} {form} {self.rows.seed}"


def _row_sampler(rows: Dataset[Any], config: Config) -> RowSampler[Any]:
    seed = config.schedule.seed if config.data.shuffle else None
    if config.packs_text:
        length = config.policy.max_total_sequence_length
        return PackedTextSampler(rows, config.rows_per_step, seed, length=length)
    return RowSampler(rows, config.rows_per_step, seed)
