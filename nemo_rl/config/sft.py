"""The whole config of a supervised run."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from nemo_rl.config.data import DataConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.run import CheckpointingConfig, ScheduleConfig
from nemo_rl.config.schema import Config
from nemo_rl.config.section import Count, Folder


class SFTConfig(ScheduleConfig):
    max_num_steps: Count = 60
    """The run ends here or after its last epoch, whichever is first."""
    val_at_start: bool = True
    """Validate before the first step, as step 0, if there is data for it."""
    val_batches: Annotated[int, Field(ge=-1)] = 8
    """Validate on this many batches at most; 0 and -1 use all."""
    val_global_batch_size: Count = 32
    """Rows in a validation batch."""
    val_micro_batch_size: Count = 1
    """Stands in for a null policy.logprob_batch_size."""
    only_unmask_final: bool = False
    """Only the last assistant message of a row carries loss."""


class SFTDataConfig(DataConfig):
    add_bos: bool | None = None
    """Start each row with a BOS token, if it has none. null: if the tokenizer does, as in GRPO."""
    add_eos: bool = True
    """End each row with its EOS token, if the row does not."""
    add_generation_prompt: bool = False
    """Count the header of an assistant message as prompt, so that it carries no loss."""
    pack_text: bool | None = None
    """Join `text` rows, and cut them into full samples. null: only with policy.init=random."""


class SFTCheckpointingConfig(CheckpointingConfig):
    checkpoint_dir: Folder = Path("results/sft")
    """Holds one folder for each saved step."""
    metric_name: str | None = "val:val_loss"
    """val:NAME or train:NAME, to rank checkpoints by; null keeps the newest."""
    higher_is_better: bool = False
    """The direction of that metric."""


class SFTRun(Config):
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
