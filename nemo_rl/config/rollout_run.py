"""This module defines what every run that samples from its policy has in its config."""

from typing import Self

from pydantic import model_validator

from nemo_rl.config.base_run import Config, Device, RolloutSizes
from nemo_rl.config.common_sections import ScheduleConfig
from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.env import BUILT_IN_ENVIRONMENTS, EnvConfig
from nemo_rl.config.eval_section import EvalConfig
from nemo_rl.config.reward_model import RewardModelConfig
from nemo_rl.config.section import Count, Positive
from nemo_rl.errors import did_you_mean

RESOURCES = "policy.generation.colocated.resources"


class RolloutConfig(ScheduleConfig):
    """These keys say what a step and a validation sample. An algorithm's section extends them."""

    num_prompts_per_step: Count = 32
    """Each step trains on this many prompts."""
    num_generations_per_prompt: Count = 1
    """Each prompt gets this many responses."""
    max_val_samples: Count | None = 256
    """A validation uses at most this many prompts. With null, it uses them all."""
    val_num_generations_per_prompt: Count = 1
    """A validation draws this many samples for each prompt, times its source's `repeat`. Several
    are never greedy: if the `val_` sampling keys are, they are drawn as in training.
    """
    val_batch_size: Count = 256
    """A validation generates for this many prompts at a time."""
    max_gen_kl_error: Positive | None = 0.1
    """The run stops if `train/gen_kl_error`, the disagreement between trainer and generator, is
    above this. With null, it never stops for that.
    """
    max_rollout_turns: Count = 1
    """The policy replies at most this many times in a conversation with an environment of your own,
    unless `env.NAME.max_turns` says otherwise. The built-in environments end after one reply.
    """

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def prompts_per_draw(self) -> int:
        """One draw has this many prompts."""
        return self.num_prompts_per_step

    @property
    def validates(self) -> bool:
        """It is true if the run validates at any step."""
        return self.val_period > 0 or self.val_at_start or self.val_at_end


class RolloutRun(Config):
    """This is the base of a run that samples from its policy, in environments, and validates."""

    generates = True

    env: EnvConfig = EnvConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def rollouts(self) -> RolloutConfig:
        """This is the algorithm's own section."""
        section: RolloutConfig = getattr(self, self.algorithm)
        return section

    @property
    def rows_per_step(self) -> int:
        return self.rollouts.prompts_per_draw

    @property
    def draw_settings(self) -> str:
        """This names the settings that decide `rows_per_step`, for a message."""
        return f"{self.algorithm}.num_prompts_per_step={self.rollouts.num_prompts_per_step}"

    @property
    def reward_models(self) -> list[RewardModelConfig]:
        entries = (entry for own in self.env.own.values() for entry in own.rewards)
        return [entry.model for entry in entries if entry.model]

    @property
    def most_turns(self) -> int:
        """No episode of the run has more replies than this."""
        limits = (own.turn_limit(self.rollouts.max_rollout_turns) for own in self.env.own.values())
        return max(limits, default=1)

    @property
    def interleaves(self) -> bool:
        """It is true if requests or weights may reach an engine while it is generating."""
        return self.most_turns > 1 or any(own.kind == "agent" for own in self.env.own.values())

    @property
    def syncs_in_flight(self) -> bool:
        """It is true if a weight sync does not wait for the rollouts that are running."""
        return False

    @property
    def updates_per_step(self) -> int:
        """A step's samples make this many optimizer updates."""
        return self.rollouts.samples_per_step // self.policy.train_global_batch_size

    @property
    def generation_devices(self) -> list[Device]:
        """These are all the devices if generation is colocated.

        Otherwise they are the last `resources.gpus_per_node` devices on each of the last
        `resources.num_nodes` nodes.
        """
        colocated = self.policy.generation.colocated
        if colocated.enabled:
            return self.devices
        first_node = self.cluster.num_nodes - (colocated.resources.num_nodes or 1)
        first_index = self.cluster.gpus_per_node - (colocated.resources.gpus_per_node or 0)
        return [
            device
            for device in self.devices
            if device.node >= first_node and device.index_on_node >= first_index
        ]

    @property
    def policy_devices(self) -> list[Device]:
        taken = set() if self.policy.generation.colocated.enabled else set(self.generation_devices)
        return [device for device in self.devices if device not in taken]

    @property
    def rollout_sizes(self) -> RolloutSizes:
        rollouts = self.rollouts
        return RolloutSizes(
            prompts_per_step=rollouts.num_prompts_per_step,
            prompts_per_draw=rollouts.prompts_per_draw,
            samples_per_prompt=rollouts.num_generations_per_prompt,
            draws_in_flight=1,
            validation_batch_size=rollouts.val_batch_size if rollouts.validates else 0,
            samples_per_validation_prompt=(
                rollouts.val_num_generations_per_prompt * self.data.largest_repeat
            ),
        )

    def _other_idle_keys(self) -> dict[str, bool]:
        idle = super()._other_idle_keys()
        colocated = self.policy.generation.colocated
        for name, value in colocated.resources:
            idle[f"{RESOURCES}.{name}"] = colocated.enabled and value is not None
        changed = self.rollouts.model_dump(exclude_defaults=True)
        converses = any(
            own.kind and not (own.max_turns or own.verifiers) for own in self.env.own.values()
        )
        is_set = "max_rollout_turns" in changed
        idle[f"{self.algorithm}.max_rollout_turns"] = is_set and not converses
        return idle

    def _check_devices(self) -> None:
        if not self.policy.generation.colocated.enabled:
            self._check_generation_resources()
        super()._check_devices()

    def _check_generation_resources(self) -> None:
        colocated, cluster = self.policy.generation.colocated, self.cluster
        per_node = colocated.resources.gpus_per_node
        nodes = colocated.resources.num_nodes
        if per_node is None or (nodes is None and cluster.num_nodes > 1):
            missing = "gpus_per_node" if per_node is None else "num_nodes"
            raise ValueError(f"generation that is not colocated needs {RESOURCES}.{missing}")
        too_many = per_node > cluster.gpus_per_node or (nodes or 1) > cluster.num_nodes
        if too_many or not self.policy_devices:
            raise ValueError(
                f"{RESOURCES} takes {per_node} devices on {nodes or 1} nodes out of "
                f"cluster.gpus_per_node={cluster.gpus_per_node} on {cluster.num_nodes}; it must "
                "fit, and leave some for the policy"
            )

    @model_validator(mode="after")
    def _has_no_lora_dropout(self) -> Self:
        lora = self.policy.dtensor_cfg.lora_cfg
        if lora.enabled and lora.dropout:
            raise ValueError(
                f"policy.dtensor_cfg.lora_cfg.dropout={lora.dropout} is for SFT: the policy that "
                "is trained would not be the one that sampled; set it to 0"
            )
        return self

    @model_validator(mode="after")
    def _batches_divide(self) -> Self:
        rollouts, name = self.rollouts, self.algorithm
        batch, samples = self.policy.train_global_batch_size, rollouts.samples_per_step
        if samples % batch:
            raise ValueError(
                f"policy.train_global_batch_size={batch} does not divide the {samples} samples of "
                f"a step ({name}.num_prompts_per_step={rollouts.num_prompts_per_step} x "
                f"{name}.num_generations_per_prompt={rollouts.num_generations_per_prompt}); use "
                f"{samples} or a divisor"
            )
        return self

    @model_validator(mode="after")
    def _engines_divide_a_node(self) -> Self:
        per_node = len({device.index_on_node for device in self.generation_devices})
        width = self.policy.generation.vllm_cfg.tensor_parallel_size
        if per_node % width:
            raise ValueError(
                f"policy.generation.vllm_cfg.tensor_parallel_size={width} does not divide the "
                f"{per_node} devices that generate on each node"
            )
        return self

    @model_validator(mode="after")
    def _has_validation_rows(self) -> Self:
        name = self.algorithm
        if self.rollouts.validates and not self.data.has_validation:
            raise ValueError(
                "validation is on and there is no data for it; set data.validation or "
                f"data.train.split_validation_size, or turn it off with {name}.val_period=0 "
                f"{name}.val_at_start=false {name}.val_at_end=false"
            )
        return self

    @model_validator(mode="after")
    def _correct_reward_exists(self) -> Self:
        name = self.eval.correct_reward
        known = [term.display_name for own in self.env.own.values() for term in own.rewards]
        if name and name not in known:
            hint = did_you_mean(name, known) if known else "no environment lists any, so remove it"
            raise ValueError(f"eval.correct_reward={name} is not among env.NAME.rewards; {hint}")
        return self

    @model_validator(mode="after")
    def _environments_match_sources(self) -> Self:
        if "python" in self.data.env_names and self.env.python.reward is None:
            raise ValueError("env_name=python needs env.python.reward=path/to/file.py:function")
        if "python" not in self.data.env_names and self.env.python.reward is not None:
            raise ValueError(
                "env.python.reward is set and no source uses it; set data.default.env_name=python"
            )
        known = [*BUILT_IN_ENVIRONMENTS, NO_REWARD, *self.env.own]
        if unknown := self.data.env_names - set(known):
            name = min(unknown)
            raise ValueError(f"env_name={name} is no environment; {did_you_mean(name, known)}")
        if unused := self.env.own.keys() - self.data.env_names:
            name = min(unused)
            raise ValueError(f"no source uses env.{name}; set data.default.env_name={name}")
        return self
