"""This table lists the training algorithms. Each entry becomes a command of `nemo-rl`."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from nemo_rl.config.base_run import Config
from nemo_rl.config.distillation_run import DistillationRun
from nemo_rl.config.dpo_run import DPORun
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.ppo_run import PPORun
from nemo_rl.config.rm_run import RMRun
from nemo_rl.config.sft_run import SFTRun
from nemo_rl.files import BUNDLED
from nemo_rl.imports import import_and_freeze


@dataclass(frozen=True)
class Algorithm:
    """An algorithm is a config class, and the module in `nemo_rl.algorithms` that runs it."""

    config_class: type[Config]
    summary: str
    """`nemo-rl --help` shows this."""
    default_config: Path
    """The command reads this file when it gets no `--config`."""
    module: str
    """This module defines `run(config, started)`, and `first_rows` for `nemo-rl preview`."""

    def load(self) -> ModuleType:
        """Import the module. That takes seconds, so commands that only read a config do not."""
        return import_and_freeze(self.module)


ALGORITHMS = {
    "grpo": Algorithm(
        GRPORun, "train with GRPO", BUNDLED / "configs/quickstart.yaml", "nemo_rl.algorithms.grpo"
    ),
    "ppo": Algorithm(
        PPORun, "train with PPO", BUNDLED / "configs/ppo_quickstart.yaml", "nemo_rl.algorithms.ppo"
    ),
    "sft": Algorithm(
        SFTRun, "fine-tune on examples", BUNDLED / "configs/sft.yaml", "nemo_rl.algorithms.sft"
    ),
    "dpo": Algorithm(
        DPORun, "train on preference pairs", BUNDLED / "configs/dpo.yaml", "nemo_rl.algorithms.dpo"
    ),
    "rm": Algorithm(
        RMRun, "train a reward model on pairs", BUNDLED / "configs/rm.yaml", "nemo_rl.algorithms.rm"
    ),
    "distillation": Algorithm(
        DistillationRun,
        "distill a teacher on the policy's own samples",
        BUNDLED / "configs/distillation.yaml",
        "nemo_rl.algorithms.distillation",
    ),
}
DEFAULT_ALGORITHM = "grpo"
"""`load_config` assumes this algorithm if neither its caller nor the config names one."""
