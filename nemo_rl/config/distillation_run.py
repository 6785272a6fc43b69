"""This module defines the config of a distillation run, and the sections that only it has."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nemo_rl.config.base_run import SideModelConfig
from nemo_rl.config.common_sections import CheckpointingConfig
from nemo_rl.config.data import NO_REWARD, DataConfig, SourceConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.rollout_run import RolloutConfig, RolloutRun
from nemo_rl.config.section import Count, Folder, Name, NonNegative, Section
from nemo_rl.config.teacher import TeacherConfig


class DistillationConfig(RolloutConfig):
    """The `distillation` section says what a step samples, and how much the teacher tells of it."""

    num_prompts_per_step: Count = 128
    """Each step trains on this many prompts."""
    topk_logits_k: Count = 64
    """In each token's place, the teacher gives this many of its likeliest tokens, or all if the
    vocabulary is smaller.
    """


class DistillationLossConfig(Section):
    """The `loss_fn` section chooses the KL divergence that distillation lowers."""

    kl_type: Literal["forward", "reverse", "mixed"] = "mixed"
    """`forward` is KL(teacher, student), `reverse` is KL(student, teacher), and `mixed` is a
    weighted mean of the two.
    """
    mixed_kl_weight: Annotated[NonNegative, Field(le=1)] = 0.5
    """In the `mixed` loss, the forward KL has this weight, and the reverse KL has the rest."""
    zero_outside_topk: bool | None = None
    """This says [what becomes of the tokens](../algorithms/distillation.md#the-loss) outside the
    teacher's top k. With null, they count together as one more token. If false, both models are
    normalized over the k. If true, only the teacher is, and the student is penalized for the rest.
    """

    @property
    def forward_share(self) -> float:
        """This is the weight of the forward KL."""
        return {"forward": 1.0, "reverse": 0.0, "mixed": self.mixed_kl_weight}[self.kl_type]


class StudentConfig(PolicyConfig):
    """This is the `policy` section with the defaults for distillation."""

    train_global_batch_size: Count = 128
    """One optimizer update trains on this many samples. It must divide those of a step."""


class PromptSourceConfig(SourceConfig):
    """This is a source whose rows need only a prompt."""

    env_name: Name | None = NO_REWARD
    """This environment converses with the student and scores it, for the log alone. `no_reward`
    scores nothing and needs no answers.
    """


class PromptDataConfig(DataConfig):
    """This is the `data` section of a run that needs no reward."""

    default: PromptSourceConfig = PromptSourceConfig()


class DistillationCheckpointingConfig(CheckpointingConfig):
    """This is the `checkpointing` section with the defaults for distillation."""

    checkpoint_dir: Folder = Path("results/distillation")
    """Checkpoints go into this folder, with one subfolder for each saved step."""
    metric_name: str | None = "val:loss"
    """This metric ranks the checkpoints for `keep_top_k`: `val:loss`, `train:loss`, or with a
    reward `val:accuracy`. A checkpoint whose step lacks the metric ranks last. With null, the
    newest ones are kept.
    """


class DistillationRun(RolloutRun):
    """This is the whole config of `nemo-rl distillation`."""

    algorithm = "distillation"
    rankings = ("val:loss", "val:accuracy", "train:loss")

    distillation: DistillationConfig = DistillationConfig()
    loss_fn: DistillationLossConfig = DistillationLossConfig()
    teacher: TeacherConfig
    policy: StudentConfig
    data: PromptDataConfig
    checkpointing: DistillationCheckpointingConfig = DistillationCheckpointingConfig()

    @property
    def side_models(self) -> dict[str, SideModelConfig]:
        return self.teacher.as_side_model(self.policy)

    def _other_idle_keys(self) -> dict[str, bool]:
        idle = super()._other_idle_keys() | self.teacher.idle_keys
        is_set = "mixed_kl_weight" in self.loss_fn.model_dump(exclude_defaults=True)
        return idle | {"loss_fn.mixed_kl_weight": is_set and self.loss_fn.kl_type != "mixed"}

    @model_validator(mode="after")
    def _has_a_gradient(self) -> Self:
        if self.distillation.topk_logits_k == 1 and self.loss_fn.zero_outside_topk is False:
            raise ValueError(
                "with distillation.topk_logits_k=1, both models give that one token a probability "
                "of 1, so nothing is learned; raise it, or set loss_fn.zero_outside_topk=null"
            )
        return self

    @model_validator(mode="after")
    def _accuracy_exists(self) -> Self:
        is_scored = any(source.environment != NO_REWARD for source in self.data.scored_sources)
        if self.checkpointing.metric_name == "val:accuracy" and not is_scored:
            raise ValueError(
                "checkpointing.metric_name=val:accuracy needs validation rows with a reward; set "
                "data.default.env_name, or rank by val:loss"
            )
        return self
