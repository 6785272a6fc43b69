"""This module defines the config of a supervised run, and the sections that only it has."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from nemo_rl.config.common_sections import CheckpointingConfig
from nemo_rl.config.section import Count, Folder
from nemo_rl.config.supervised import ExampleDataConfig, SupervisedConfig, SupervisedRun


class SFTConfig(SupervisedConfig):
    """The `sft` section sets the schedule and the validation of a supervised run."""

    max_num_steps: Count = 60
    """The run ends after this many steps, or after its last epoch if that comes first."""
    only_unmask_final: bool = False
    """If true, only the last assistant message of a row can carry loss. Otherwise the earlier
    replies can too. A mark such as `weight: 0` turns a message's loss off either way.
    """


class SFTDataConfig(ExampleDataConfig):
    """This extends the `data` section with how SFT turns a row into tokens."""

    add_generation_prompt: bool = False
    """If true, the header of an assistant message counts as part of the prompt, and carries no
    loss.
    """
    pack_text: bool | None = None
    """If true, `text` rows are joined end to end and cut into samples of full length. With null,
    that happens only under `policy.init=random`.
    """


class SFTCheckpointingConfig(CheckpointingConfig):
    """This is the `checkpointing` section with the defaults for SFT."""

    checkpoint_dir: Folder = Path("results/sft")
    """Checkpoints go into this folder, with one subfolder for each saved step."""
    metric_name: str | None = "val:val_loss"
    """This metric ranks the checkpoints for `keep_top_k`: `val:val_loss`, `train:loss` or
    `train:grad_norm`. A checkpoint whose step lacks the metric ranks last. With null, the newest
    ones are kept.
    """


class SFTRun(SupervisedRun):
    """This is the whole config of `nemo-rl sft`, which both fine-tunes and pretrains."""

    algorithm = "sft"
    balances_experts = True
    rankings = ("val:val_loss", "train:loss", "train:grad_norm")

    sft: SFTConfig = SFTConfig()
    data: SFTDataConfig
    checkpointing: SFTCheckpointingConfig = SFTCheckpointingConfig()

    @property
    def packs_text(self) -> bool:
        return self.policy.init == "random" if self.data.pack_text is None else self.data.pack_text

    @property
    def router_bias_update_rate(self) -> float:
        """This resolves the policy's key. The default for new routers is DeepSeek-V3's."""
        if (rate := self.policy.router_bias_update_rate) is not None:
            return rate
        return 1e-3 if self.policy.init == "random" else 0.0

    def rendering_settings(self, tokenizer_adds_bos: bool) -> list[object]:
        own = [self.data.add_generation_prompt, self.sft.only_unmask_final]
        return super().rendering_settings(tokenizer_adds_bos) + own

    @model_validator(mode="after")
    def _packed_samples_have_targets(self) -> Self:
        if self.packs_text and self.policy.max_total_sequence_length < 2:
            raise ValueError("policy.max_total_sequence_length=1 leaves no token to learn")
        return self
