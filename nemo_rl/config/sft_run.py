"""This module defines the config of a supervised run, and the sections that only it has."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from nemo_rl.config.base_run import Config
from nemo_rl.config.common_sections import CheckpointingConfig, ScheduleConfig
from nemo_rl.config.data import DataConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.section import Count, Folder


class SFTConfig(ScheduleConfig):
    """The `sft` section sets the schedule and the validation of a supervised run."""

    max_num_steps: Count = 60
    """The run ends after this many steps, or after its last epoch if that comes first."""
    val_at_start: bool = True
    """If true and there is validation data, the run validates before its first step, and logs that
    as step 0.
    """
    val_batches: Annotated[int, Field(ge=-1)] = 8
    """A validation reads at most this many batches. With 0 or -1, it reads them all."""
    val_global_batch_size: Count = 32
    """A validation batch has this many rows."""
    val_micro_batch_size: Count = 1
    """If `policy.logprob_batch_size` is null, validation uses this value for it."""
    only_unmask_final: bool = False
    """If true, only the last assistant message of a row can carry loss. Otherwise the earlier
    replies can too. A mark such as `weight: 0` turns a message's loss off either way.
    """


class SFTDataConfig(DataConfig):
    """This extends the `data` section with how SFT turns a row into tokens."""

    add_bos: bool | None = None
    """If true, a row that does not start with the BOS token gets one. With null, it gets one only
    if the tokenizer adds it, as in GRPO. A row of `input_ids` never gets one.
    """
    add_eos: bool = True
    """If true, a row that does not end with the EOS token gets one, before any truncation. A row of
    `input_ids` never gets one.
    """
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


class SFTRun(Config):
    """This is the whole config of `nemo-rl sft`, which both fine-tunes and pretrains."""

    algorithm = "sft"
    rankings = ("val:val_loss", "train:loss", "train:grad_norm")

    sft: SFTConfig = SFTConfig()
    data: SFTDataConfig
    checkpointing: SFTCheckpointingConfig = SFTCheckpointingConfig()

    @property
    def packs_text(self) -> bool:
        return self.policy.init == "random" if self.data.pack_text is None else self.data.pack_text

    def _other_idle_keys(self) -> dict[str, bool]:
        sources = self.data.train_sources + self.data.validation_sources
        return super()._other_idle_keys() | {
            "policy.generation": self.policy.generation != GenerationConfig(),
            "policy.router_replay": self.policy.router_replay.enabled,
            "env_name": any(source.env_name for source in sources),
            "continue_final_message": any(source.continue_final_message for source in sources),
            "sft.val_at_start": self.sft.val_at_start and not self.data.has_validation,
            "sft.val_micro_batch_size": (
                self.sft.val_micro_batch_size > 1
                and self.policy.logprob_batch_size not in (None, self.sft.val_micro_batch_size)
            ),
            "logger.num_val_samples_to_print": self.logger.num_val_samples_to_print > 0,
        }

    def rendering_settings(self, tokenizer_adds_bos: bool) -> list[object]:
        data = self.data
        adds_bos = tokenizer_adds_bos if data.add_bos is None else data.add_bos
        return [adds_bos, data.add_eos, data.add_generation_prompt, self.sft.only_unmask_final]

    @model_validator(mode="after")
    def _packed_samples_have_targets(self) -> Self:
        if self.packs_text and self.policy.max_total_sequence_length < 2:
            raise ValueError("policy.max_total_sequence_length=1 leaves no token to learn")
        return self

    @model_validator(mode="after")
    def _can_validate(self) -> Self:
        if (self.sft.val_period or self.sft.val_at_end) and not self.data.has_validation:
            raise ValueError(
                "validation is on and there is no data for it; set data.validation or "
                "data.train.split_validation_size, or turn it off with sft.val_period=0 "
                "sft.val_at_end=false"
            )
        return self
