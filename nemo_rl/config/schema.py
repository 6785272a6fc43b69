"""The whole config of a GRPO run, and the rules that span its sections."""

from typing import NamedTuple, Self

from pydantic import model_validator

from nemo_rl.config.data import DataConfig, EnvConfig
from nemo_rl.config.grpo import GRPOConfig, LossConfig
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.run import CheckpointingConfig, ClusterConfig, LoggerConfig
from nemo_rl.config.section import Section
from nemo_rl.errors import did_you_mean

_RESOURCES = "policy.generation.colocated.resources"

GRPO_RANKINGS = (
    "val:accuracy",
    "val:avg_length",
    *(
        f"train:{name}"
        for name in (
            "reward",
            "loss",
            "grad_norm",
            "kl_penalty",
            "approx_entropy",
            "token_mult_prob_error",
            "gen_kl_error",
            "truncation_rate",
            "mean_gen_tokens_per_sample",
        )
    ),
)


class Device(NamedTuple):
    """A place in the cluster: the `index`-th device of the `node`-th node."""

    node: int
    index_on_node: int


class Config(Section):
    grpo: GRPOConfig = GRPOConfig()
    loss_fn: LossConfig = LossConfig()
    policy: PolicyConfig
    data: DataConfig
    env: EnvConfig = EnvConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def updates_per_step(self) -> int:
        return self.grpo.samples_per_step // self.policy.train_global_batch_size

    @property
    def devices(self) -> list[Device]:
        nodes, per_node = self.cluster.num_nodes, self.cluster.gpus_per_node
        return [Device(node, index) for node in range(nodes) for index in range(per_node)]

    @property
    def generation_devices(self) -> list[Device]:
        """Every device when colocated; otherwise the last ones of the last nodes."""
        colocated = self.policy.generation.colocated
        if colocated.enabled:
            return self.devices
        first_node = self.cluster.num_nodes - (colocated.resources.num_nodes or 1)
        first_index = self.cluster.gpus_per_node - (colocated.resources.gpus_per_node or 0)
        return [d for d in self.devices if d.node >= first_node and d.index_on_node >= first_index]

    @property
    def policy_devices(self) -> list[Device]:
        taken = set() if self.policy.generation.colocated.enabled else set(self.generation_devices)
        return [device for device in self.devices if device not in taken]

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
        colocated = self.policy.generation.colocated
        if colocated.enabled:
            idle += [f"{_RESOURCES}.{key}" for key, value in colocated.resources if value]
        return idle

    @model_validator(mode="after")
    def _can_rank_checkpoints(self) -> Self:
        if (metric := self.checkpointing.metric_name) and metric not in GRPO_RANKINGS:
            hint = did_you_mean(metric, GRPO_RANKINGS)
            raise ValueError(f"checkpointing.metric_name={metric} cannot rank checkpoints; {hint}")
        return self

    @model_validator(mode="after")
    def _batches_divide(self) -> Self:
        grpo, batch = self.grpo, self.policy.train_global_batch_size
        if grpo.samples_per_step % batch:
            raise ValueError(
                f"policy.train_global_batch_size={batch} does not divide the "
                f"{grpo.samples_per_step} samples of a step (grpo.num_prompts_per_step="
                f"{grpo.num_prompts_per_step} x grpo.num_generations_per_prompt="
                f"{grpo.num_generations_per_prompt}); use {grpo.samples_per_step} or a divisor"
            )
        if self.loss_fn.force_on_policy_ratio and self.updates_per_step > 1:
            raise ValueError(
                "loss_fn.force_on_policy_ratio needs one update a step; set "
                f"policy.train_global_batch_size={grpo.samples_per_step}"
            )
        return self

    @model_validator(mode="after")
    def _generation_has_devices(self) -> Self:
        colocated, cluster = self.policy.generation.colocated, self.cluster
        if colocated.enabled:
            return self
        per_node, nodes = colocated.resources.gpus_per_node, colocated.resources.num_nodes
        if per_node is None or (nodes is None and cluster.num_nodes > 1):
            missing = "gpus_per_node" if per_node is None else "num_nodes"
            raise ValueError(f"generation that is not colocated needs {_RESOURCES}.{missing}")
        too_many = per_node > cluster.gpus_per_node or (nodes or 1) > cluster.num_nodes
        if too_many or not self.policy_devices:
            raise ValueError(
                f"{_RESOURCES} takes {per_node} devices on {nodes or 1} nodes out of "
                f"cluster.gpus_per_node={cluster.gpus_per_node} on {cluster.num_nodes}; it must "
                "fit, and leave some for the policy"
            )
        return self

    @model_validator(mode="after")
    def _layouts_divide(self) -> Self:
        workers, copies = len(self.policy_devices), self.policy.dtensor_cfg.dp_replicate_size
        if workers % copies:
            raise ValueError(
                f"policy.dtensor_cfg.dp_replicate_size={copies} does not divide the {workers} "
                "policy workers"
            )
        per_node = len({device.index_on_node for device in self.generation_devices})
        width = self.policy.generation.vllm_cfg.tensor_parallel_size
        if per_node % width:
            raise ValueError(
                f"policy.generation.vllm_cfg.tensor_parallel_size={width} does not divide the "
                f"{per_node} devices that generate on each node"
            )
        return self

    @model_validator(mode="after")
    def _data_is_complete(self) -> Self:
        held_out = any(source.split_validation_size for source in self.data.train_sources)
        if self.grpo.validates and not (held_out or self.data.validation):
            raise ValueError(
                "validation is on and there is no data for it; set data.validation or "
                "data.train.split_validation_size, or turn it off with grpo.val_period=0 "
                "grpo.val_at_start=false grpo.val_at_end=false"
            )
        if any(source.split_validation_size for source in self.data.validation or []):
            raise ValueError("split_validation_size belongs in data.train, not data.validation")
        if "python" in self.data.env_names and self.env.python.reward is None:
            raise ValueError("env_name=python needs env.python.reward=path/to/file.py:function")
        if "python" not in self.data.env_names and self.env.python.reward is not None:
            raise ValueError(
                "env.python.reward is set and no source uses it; set data.default.env_name=python"
            )
        return self
