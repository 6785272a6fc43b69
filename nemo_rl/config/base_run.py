"""This module defines `Config`, the base class of every algorithm's config."""

from collections import Counter
from typing import ClassVar, NamedTuple, Self

from pydantic import model_validator

from nemo_rl.config.common_sections import (
    CheckpointingConfig,
    ClusterConfig,
    LoggerConfig,
    ScheduleConfig,
)
from nemo_rl.config.data import DataConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.reward_model import RewardModelConfig
from nemo_rl.config.section import Section, keys_of_disabled_features
from nemo_rl.config.side_keys import naming_section
from nemo_rl.config.topology import check_groups, crossing_notice
from nemo_rl.errors import did_you_mean


class Device(NamedTuple):
    """A device is a GPU, or a worker's slot on a CPU, given by its node and its index there."""

    node: int
    index_on_node: int


class RolloutSizes(NamedTuple):
    """This says how much a run samples at once. The engines are sized from it."""

    prompts_per_step: int
    prompts_per_draw: int
    """One draw has this many prompts. Dynamic sampling may draw more than it keeps."""
    samples_per_prompt: int
    draws_in_flight: int
    """The engines are sized to work on this many draws at the same time."""
    validation_batch_size: int
    """Validation samples this many prompts at a time. It is 0 with no validation."""
    samples_per_validation_prompt: int = 1


class SideModelConfig(NamedTuple):
    """A side model, such as a teacher, lives in the policy's workers and reads its samples.

    It has weights, a layout and token budgets of its own.
    """

    config: PolicyConfig
    is_trained: bool = False


class Config(Section):
    """This holds the sections that every algorithm has.

    A subclass adds its own section, and overrides the properties that describe its run. The code
    that all algorithms share asks those properties, and never tests a config's type.
    """

    algorithm: ClassVar[str]
    """This is the name of the algorithm's command, and of its own section."""
    rankings: ClassVar[tuple[str, ...]]
    """`checkpointing.metric_name` may name any of these metrics."""
    generates: ClassVar[bool] = False
    """It is true if the run samples from its policy, and so has generation engines."""
    balances_experts: ClassVar[bool] = False
    """It is true if `router_aux_loss_coef` and `router_bias_update_rate` may be above 0."""

    policy: PolicyConfig
    data: DataConfig
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def schedule(self) -> ScheduleConfig:
        """This is the algorithm's own section, which has the run's length, seed and validation."""
        section: ScheduleConfig = getattr(self, self.algorithm)
        return section

    @property
    def rows_per_step(self) -> int:
        """A step draws this many data rows at a time, or this many samples of packed text."""
        return self.policy.train_global_batch_size

    @property
    def devices(self) -> list[Device]:
        """These are all the devices of the run, node by node."""
        nodes, per_node = self.cluster.num_nodes, self.cluster.gpus_per_node
        return [Device(node, index) for node in range(nodes) for index in range(per_node)]

    @property
    def generation_devices(self) -> list[Device]:
        """The generation engines run on these devices. A run that does not generate has none."""
        return []

    @property
    def rollout_sizes(self) -> RolloutSizes:
        """This says how much the run samples at once.

        A config whose `generates` is true must override it. For any other, it is never read.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rollout_sizes to generate")

    @property
    def frozen_models(self) -> tuple[str, ...]:
        """These name the run's frozen copies of the starting model, such as "reference"."""
        return ()

    @property
    def side_models(self) -> dict[str, SideModelConfig]:
        """These are the run's side models. Each has the name of its section of the config."""
        return {}

    @property
    def reward_models(self) -> list[RewardModelConfig]:
        """These models score the run's replies, on the first of its devices."""
        return []

    @property
    def packs_text(self) -> bool:
        """It is true if documents are joined end to end and cut into samples of one length."""
        return False

    @property
    def policy_devices(self) -> list[Device]:
        """The policy workers run on these devices, in the order of their ranks."""
        return self.devices

    @property
    def warnings(self) -> list[str]:
        """These messages point out settings that are valid, but are probably not what was meant."""
        warnings = []
        ranks = len(self.policy_devices)
        if notice := crossing_notice(self.policy.layout, ranks, self.cluster.gpus_per_node):
            warnings.append(notice)
        return warnings

    @property
    def idle_keys(self) -> list[str]:
        """These keys are known to have no effect, given the others. Not every such key is found."""
        others = [key for key, is_idle in self._other_idle_keys().items() if is_idle]
        return [*keys_of_disabled_features(self), *others]

    def _other_idle_keys(self) -> dict[str, bool]:
        """Map some keys to whether each is set, but has no effect because of another key.

        For example, `sequence_parallel=true` has no effect while `tensor_parallel_size` is 1. The
        keys of a disabled `Feature` are not listed here, since `idle_keys` finds them itself.
        """
        policy = self.policy
        fp8, axes, packing = policy.fp8_cfg, policy.dtensor_cfg, policy.sequence_packing
        packing_is_overruled = packing.enabled and policy.dynamic_batching.enabled
        return {
            "cluster.emulate_gpus": self.cluster.emulate_gpus and self.cluster.device == "cpu",
            "policy.sequence_packing.train_mb_tokens": (
                packing_is_overruled and packing.train_mb_tokens != "auto"
            ),
            "policy.sequence_packing.logprob_mb_tokens": (
                packing_is_overruled and packing.logprob_mb_tokens != "auto"
            ),
            "policy.fp8_cfg.param_all_gather": (
                fp8.enabled
                and fp8.param_all_gather
                and len(self.policy_devices) == axes.pipeline_parallel_size
            ),
            "policy.dtensor_cfg.sequence_parallel": (
                axes.sequence_parallel and axes.tensor_parallel_size == 1
            ),
            "policy.dtensor_cfg.async_tensor_parallel": (
                axes.async_tensor_parallel and axes.tensor_parallel_size == 1
            ),
        }

    def policy_steps_by(self, step: int) -> int:
        """Count the steps in which the policy is trained, up to and including `step`."""
        return step

    def rendering_settings(self, tokenizer_adds_bos: bool) -> list[object]:
        """Return this algorithm's settings that decide a row's tokens, and which tokens carry loss.

        A resume compares them with the checkpoint's, to notice if they have changed.
        """
        return []

    def _check_devices(self) -> None:
        if self.cluster.in_process and len(self.devices) > 1:
            raise ValueError(
                f"cluster.in_process=true runs one worker, but cluster.num_nodes and "
                f"cluster.gpus_per_node ask for {len(self.devices)}; set both to 1, or "
                "cluster.in_process=false"
            )
        if self.cluster.emulate_gpus and self.cluster.num_nodes > 1:
            raise ValueError(
                "cluster.emulate_gpus=true emulates the GPUs of one node, but cluster.num_nodes="
                f"{self.cluster.num_nodes}; set cluster.num_nodes=1 and raise "
                "cluster.gpus_per_node, or set cluster.emulate_gpus=false"
            )
        ranks_by_node = Counter(device.node for device in self.policy_devices)
        check_groups(self.policy.layout, ranks_by_node.values(), self.cluster.gpus_per_node)
        for name, side in self.side_models.items():
            with naming_section(name):
                check_groups(side.config.layout, ranks_by_node.values(), self.cluster.gpus_per_node)

    @model_validator(mode="after")
    def _devices_are_usable(self) -> Self:
        self._check_devices()
        return self

    @model_validator(mode="after")
    def _balancing_is_allowed(self) -> Self:
        for key in ("router_aux_loss_coef", "router_bias_update_rate"):
            if getattr(self.policy, key) and not self.balances_experts:
                raise ValueError(f"policy.{key} is for SFT; set it to 0")
        return self

    @model_validator(mode="after")
    def _can_rank_checkpoints(self) -> Self:
        metric = self.checkpointing.metric_name
        if metric and metric not in self.rankings:
            hint = did_you_mean(metric, self.rankings)
            raise ValueError(f"checkpointing.metric_name={metric} cannot rank checkpoints; {hint}")
        return self

    @model_validator(mode="after")
    def _only_training_data_is_split(self) -> Self:
        if any(source.split_validation_size for source in self.data.validation or []):
            raise ValueError("split_validation_size belongs in data.train, not data.validation")
        return self
