"""What every run has: a schedule, and the `checkpointing`, `logger` and `cluster` sections."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from nemo_rl.config.section import Count, Folder, Name, Natural, Positive, Section


class ScheduleConfig(Section):
    """The keys that the `grpo` and `sft` sections share."""

    max_num_epochs: Count = 1
    """Passes over the training rows. Each drops its last, partial step."""
    max_num_steps: Count = 1_000_000
    """The run ends here or after its last epoch, whichever is first."""
    seed: Natural = 42
    """Seeds the order of rows, and any sampling."""
    val_period: Natural = 10
    """Steps between validations; 0 turns periodic validation off."""
    val_at_start: bool = False
    """Validate before the first step, as step 0."""
    val_at_end: bool = False
    """Validate after the last step."""


class CheckpointingConfig(Section):
    enabled: bool = True
    """Save checkpoints, and resume from the newest."""
    checkpoint_dir: Folder = Path("results/grpo")
    """Holds one folder for each saved step."""
    metric_name: str | None = "val:accuracy"
    """val:NAME or train:NAME, to rank checkpoints by; null keeps the newest."""
    higher_is_better: bool = True
    """The direction of that metric."""
    keep_top_k: Count | None = 3
    """Keep this many of the best, and the newest; null keeps all."""
    save_period: Count = 10
    """Steps between saves. The last step is saved too."""
    checkpoint_must_save_by: str | None = None
    """DD:HH:MM:SS. Save and exit before the run has lasted this long."""
    save_consolidated: bool = False
    """Also export each checkpoint to its policy/consolidated."""
    save_optimizer: bool = True
    """Without the optimizer's state, a resumed run is not exact."""
    resume_with_changes: bool = False
    """Resume although the rows, reward or seed differ. Earlier checkpoints are then all kept."""

    @field_validator("checkpoint_must_save_by")
    @classmethod
    def _is_duration(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\d+:\d+:\d+:\d+", value):
            raise ValueError("expected DD:HH:MM:SS in quotes, such as '00:03:45:00'")
        return value

    @property
    def time_limit_seconds(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class TensorBoardConfig(Section):
    log_dir: Folder | None = None
    """Where events go; null takes tensorboard/ in the run's log folder."""


class LoggerConfig(Section):
    log_dir: Folder = Path("logs")
    """Each run makes the next exp_NNN folder here."""
    wandb_enabled: bool = False
    """Log to Weights & Biases."""
    tensorboard_enabled: bool = False
    """Log to TensorBoard."""
    monitor_gpus: bool = True
    """Log each GPU's memory and use."""
    num_val_samples_to_print: Natural = 0
    """Validation samples to show on the console."""
    wandb: dict[str, Any] = {}
    """Arguments for wandb.init, such as project and name."""
    tensorboard: TensorBoardConfig = TensorBoardConfig()


class ClusterConfig(Section):
    gpus_per_node: Count = 1
    """GPUs to use on each node. On a CPU: worker processes."""
    num_nodes: Count = 1
    """More than one needs a running Ray cluster, named by RAY_ADDRESS."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto is cuda where there is a GPU."""
    in_process: bool = False
    """Run one worker inside the command's own process, with no Ray, for debugging and trials."""
    gpu_type: Name | None = None
    """The card that memory is planned for; null takes the one present, or else H100."""
    check_memory: bool = True
    """Refuse to start a run that the memory plan says will not fit."""
    max_restarts: Natural = 2
    """Times to go back to the last checkpoint after an actor dies, fails or hangs."""
    hang_timeout_seconds: Positive = 3600
    """The longest wait for an actor's answer to one call, such as an update or a save."""
