"""This module defines what every run has: a schedule, `checkpointing`, `logger` and `cluster`."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from nemo_rl.config.section import Count, Folder, Name, Natural, Positive, Section

_LOWER_IS_BETTER = ("loss", "error", "penalty", "grad_norm", "truncation_rate")


class ScheduleConfig(Section):
    """These keys set a run's length, seed and validation. Each algorithm's section extends them."""

    max_num_epochs: Count = 1
    """The run ends after this many passes over the training rows, or at `max_num_steps` if that
    comes first. Rows left over after a pass's last full step are skipped.
    """
    max_num_steps: Count = 1_000_000
    """The run ends after this many steps, or after its last epoch if that comes first."""
    seed: Natural = 42
    """This seeds the order of the rows, any sampling, and any random weights."""
    val_period: Natural = 10
    """The run validates every this many steps. 0 turns periodic validation off."""
    val_at_start: bool = False
    """If true, the run validates before its first step, and logs that as step 0."""
    val_at_end: bool = False
    """If true, the run validates after its last step."""


class CheckpointingConfig(Section):
    """The `checkpointing` section says when checkpoints are saved, and which are kept."""

    enabled: bool = True
    """If true, the run saves checkpoints, and resumes from the newest one that it finds."""
    checkpoint_dir: Folder = Path("results/grpo")
    """Checkpoints go into this folder, with one subfolder for each saved step."""
    metric_name: str | None = "val:accuracy"
    """This metric ranks the checkpoints for `keep_top_k`. It is one of a fixed few, such as
    `val:accuracy` or `train:reward`. A checkpoint whose step lacks the metric ranks last. With
    null, the newest ones are kept.
    """
    higher_is_better: bool | None = None
    """If true, a higher value of `metric_name` ranks a checkpoint higher. With null, lower is
    better if the name ends in `loss`, `error`, `penalty`, `grad_norm` or `truncation_rate`, and
    otherwise higher is.
    """
    keep_top_k: Count | None = 3
    """The run keeps this many of the best checkpoints, and also the newest. With null, it keeps
    them all.
    """
    save_period: Count = 10
    """The run saves every this many steps, at its last step, and before it stops for a first signal
    or for `checkpoint_must_save_by`.
    """
    checkpoint_must_save_by: str | None = None
    """The run aims to save and exit before the command has lasted this long, given as
    `DD:HH:MM:SS`. It checks only after each step, so set this well below a job's time limit. It has
    no effect if `enabled` is false.
    """
    async_save: bool | Literal["auto"] = "auto"
    """If true, training pauses only while the workers copy their shards to host memory, and the
    checkpoint is written in the background. That memory is kept for the next save. If false,
    training waits for the write, which needs little host memory. `auto` means true, unless the
    memory plan finds that a node has no room for the copy.
    """
    save_consolidated: bool = False
    """If true, each checkpoint also gets a Hugging Face export, in its `policy/consolidated`
    folder.
    """
    save_optimizer: bool = True
    """If true, checkpoints include the optimizer's state. Without it they are smaller, but a
    resumed run is not exact.
    """
    resume_with_changes: bool = False
    """If true, the run resumes even though its rows, reward, seed or teacher differ from the
    checkpoint's. The earlier checkpoints are then all kept.
    """

    @field_validator("checkpoint_must_save_by")
    @classmethod
    def _is_duration(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\d+:\d+:\d+:\d+", value):
            raise ValueError("expected DD:HH:MM:SS in quotes, such as '00:03:45:00'")
        return value

    @property
    def keeps_highest(self) -> bool:
        """This is `higher_is_better`, or the direction of `metric_name` if that key is null."""
        if self.higher_is_better is None:
            return not (self.metric_name or "").endswith(_LOWER_IS_BETTER)
        return self.higher_is_better

    @property
    def time_limit_seconds(self) -> int | None:
        """This is `checkpoint_must_save_by` in seconds."""
        if self.checkpoint_must_save_by is None:
            return None
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class TensorBoardConfig(Section):
    """The `logger.tensorboard` section says where TensorBoard's files go."""

    log_dir: Folder | None = None
    """TensorBoard's event files go into this folder. With null, they go into `tensorboard/` in the
    run's log folder.
    """


class LoggerConfig(Section):
    """The `logger` section says where metrics and samples go."""

    log_dir: Folder = Path("logs")
    """Each run creates the next `exp_NNN` folder here, for its config, metrics and samples."""
    wandb_enabled: bool = False
    """If true, the run also logs to Weights & Biases."""
    tensorboard_enabled: bool = False
    """If true, the run also logs to TensorBoard."""
    monitor_gpus: bool = True
    """If true, each step logs the memory and utilization of every GPU."""
    profile_steps: list[Count] = []
    """Each of these steps is profiled, and every policy worker's trace of it goes into `traces/` in
    the run's log folder.
    """
    num_val_samples_to_print: Natural = 0
    """Each GRPO validation prints this many of its samples on the console."""
    wandb: dict[str, Any] = {}
    """These arguments, such as `project` and `name`, are passed to `wandb.init`."""
    tensorboard: TensorBoardConfig = TensorBoardConfig()


class ClusterConfig(Section):
    """The `cluster` section says which hardware the run uses, and how it handles faults."""

    gpus_per_node: Count = 1
    """The run uses this many GPUs on each node, including any that only generate. In a run on CPUs,
    a process stands in for each GPU.
    """
    num_nodes: Count = 1
    """The run uses this many nodes. More than one needs a running Ray cluster, named by
    `RAY_ADDRESS`.
    """
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """The run trains on `cuda` or on the `cpu`. `auto` chooses `cuda` if there is a GPU."""
    emulate_gpus: bool = False
    """If true, one real GPU stands in for all `gpus_per_node`, and each gets an equal share of its
    memory. The run uses real NCCL and kernels, but its speed means nothing. It needs `num_nodes=1`.
    """
    in_process: bool = False
    """If true, one worker runs inside the command's own process, with no Ray. That starts quickly,
    and works with a debugger.
    """
    gpu_type: Name | None = None
    """`nemo-rl plan` plans for this GPU, given as a name such as `H200` or a size such as `48GiB`.
    With null, it plans for the GPU that is present, or else an H100. A run checks its memory
    against its real GPU, and uses this only if it cannot identify that GPU or its size.
    """
    host_memory_gib: Positive | None = None
    """Each node has this many GiB of host memory for the run. With null, a run finds that out, and
    `nemo-rl plan` takes this machine's memory if it plans for this machine's GPU.
    """
    check_memory: bool = True
    """If true, a run on GPUs is refused at its start if the memory plan says that it will not fit.
    """
    max_restarts: Natural = 2
    """After an actor dies, fails or hangs, the run goes back to its last checkpoint, or to the
    start if it has none, at most this many times. With checkpointing off, it does not restart once
    its second step has begun.
    """
    hang_timeout_seconds: Positive = 3600
    """The run counts as hung if it waits this long and none of the calls that it is waiting for,
    such as an update, a save or a request for replies, is answered.
    """

    @property
    def real_gpus_per_node(self) -> int:
        """A run on GPUs reserves this many on each node."""
        return 1 if self.emulate_gpus else self.gpus_per_node
