"""What the configs of all kinds of run have in common."""

from collections import Counter
from typing import ClassVar, NamedTuple, Self

from pydantic import model_validator

from nemo_rl.config.data import DataConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.run import CheckpointingConfig, ClusterConfig, LoggerConfig, ScheduleConfig
from nemo_rl.config.section import Section
from nemo_rl.config.topology import check_groups
from nemo_rl.errors import did_you_mean


class Device(NamedTuple):
    """A place in the cluster: the `index`-th device of the `node`-th node."""

    node: int
    index_on_node: int


class Config(Section):
    algorithm: ClassVar[str]
    """The name of its command, and of its section."""
    rankings: ClassVar[tuple[str, ...]]
    """The metrics that can rank its checkpoints."""
    generates: ClassVar[bool] = False
    """It is true if the run samples from its policy, and so has generation engines."""

    policy: PolicyConfig
    data: DataConfig
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def schedule(self) -> ScheduleConfig:
        section: ScheduleConfig = getattr(self, self.algorithm)
        return section

    @property
    def rows_per_step(self) -> int:
        return self.policy.train_global_batch_size

    @property
    def devices(self) -> list[Device]:
        nodes, per_node = self.cluster.num_nodes, self.cluster.gpus_per_node
        return [Device(node, index) for node in range(nodes) for index in range(per_node)]

    @property
    def generation_devices(self) -> list[Device]:
        return []

    @property
    def frozen_models(self) -> tuple[str, ...]:
        """These name the models that each policy worker holds beside the one that it trains."""
        return ()

    @property
    def packs_text(self) -> bool:
        """It is true if documents are joined end to end and cut into samples of one length."""
        return False

    @property
    def policy_devices(self) -> list[Device]:
        return self.devices

    @property
    def idle_keys(self) -> list[str]:
        """Keys that are set, and that another key leaves without effect."""
        idle = [
            f"policy.{name}.{key}"
            for name in ("sequence_packing", "dynamic_batching")
            for key, value in getattr(self.policy, name)
            if getattr(self.policy, name) is not self.policy.token_budgets
            and value != "auto"
            and key != "enabled"
        ]
        if not (fp8 := self.policy.fp8_cfg).enabled:
            idle += [f"policy.fp8_cfg.{key}" for key in fp8.model_dump(exclude_defaults=True)]
        elif fp8.param_all_gather and len(self.policy_devices) == 1:
            idle.append("policy.fp8_cfg.param_all_gather")
        axes = self.policy.dtensor_cfg
        if axes.sequence_parallel and axes.tensor_parallel_size == 1:
            idle.append("policy.dtensor_cfg.sequence_parallel")
        if not axes.lora_cfg.enabled:
            changed = axes.lora_cfg.model_dump(exclude_defaults=True)
            idle += [f"policy.dtensor_cfg.lora_cfg.{key}" for key in changed]
        return idle

    def rendering_settings(self, tokenizer_adds_bos: bool) -> list[object]:
        """Return this algorithm's settings that decide a row's tokens, and which carry loss."""
        return []

    def _check_devices(self) -> None:
        if self.cluster.in_process and len(self.devices) > 1:
            raise ValueError(
                f"cluster.in_process=true runs one worker, but cluster.num_nodes and "
                f"cluster.gpus_per_node ask for {len(self.devices)}; set both to 1, or "
                "cluster.in_process=false"
            )
        shares = Counter(device.node for device in self.policy_devices)
        check_groups(self.policy.layout, shares.values(), self.cluster.gpus_per_node)

    @model_validator(mode="after")
    def _devices_are_usable(self) -> Self:
        self._check_devices()
        return self

    @model_validator(mode="after")
    def _can_rank_checkpoints(self) -> Self:
        if (metric := self.checkpointing.metric_name) and metric not in self.rankings:
            hint = did_you_mean(metric, self.rankings)
            raise ValueError(f"checkpointing.metric_name={metric} cannot rank checkpoints; {hint}")
        return self

    @model_validator(mode="after")
    def _only_training_data_is_split(self) -> Self:
        if any(source.split_validation_size for source in self.data.validation or []):
            raise ValueError("split_validation_size belongs in data.train, not data.validation")
        return self
