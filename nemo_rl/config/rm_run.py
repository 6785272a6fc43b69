"""This module defines the config of a run that trains a reward model."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import model_validator

from nemo_rl.config.dpo_run import DPOCheckpointingConfig
from nemo_rl.config.pairs import PairDataConfig, PairPolicyConfig, PairRun
from nemo_rl.config.section import Folder, unsupported_unless
from nemo_rl.config.supervised import SupervisedConfig

_NOT_ADDED = unsupported_unless(False, "adding a token that the chat template does not write")


class RewardPolicyConfig(PairPolicyConfig):
    """This is the `policy` section of a reward model."""

    head = "reward"

    @model_validator(mode="after")
    def _starts_from_weights(self) -> Self:
        if self.init == "random":
            raise ValueError("a reward model starts from trained weights; set init=pretrained")
        return self


class RewardDataConfig(PairDataConfig):
    """A reward model reads just what its chat template writes, as it will when it is served."""

    add_bos: Annotated[bool, _NOT_ADDED] = False
    """It must be false, since whatever loads a reward model applies only its chat template."""
    add_eos: Annotated[bool, _NOT_ADDED] = False
    """It must be false, like `add_bos`."""


class RewardCheckpointingConfig(DPOCheckpointingConfig):
    """This is the `checkpointing` section with the defaults for a reward model."""

    checkpoint_dir: Folder = Path("results/rm")
    """Checkpoints go into this folder, with one subfolder for each saved step."""


class RMRun(PairRun):
    """This is the whole config of `nemo-rl rm`."""

    algorithm = "rm"

    rm: SupervisedConfig = SupervisedConfig()
    policy: RewardPolicyConfig
    data: RewardDataConfig
    checkpointing: RewardCheckpointingConfig = RewardCheckpointingConfig()
