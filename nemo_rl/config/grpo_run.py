"""This module defines the config of a GRPO run, and the rules that span its sections."""

from typing import Self

from pydantic import model_validator

from nemo_rl.config.base_run import Config, Device, RolloutSizes
from nemo_rl.config.env import BUILT_IN_ENVIRONMENTS, EnvConfig
from nemo_rl.config.eval_section import EvalConfig
from nemo_rl.config.grpo_sections import GRPOConfig, LossConfig
from nemo_rl.errors import did_you_mean

_RESOURCES = "policy.generation.colocated.resources"


class GRPORun(Config):
    """This is the whole config of `nemo-rl grpo`."""

    algorithm = "grpo"
    generates = True
    rankings = (
        "val:accuracy",
        "val:avg_length",
        "train:reward",
        "train:loss",
        "train:grad_norm",
        "train:kl_penalty",
        "train:approx_entropy",
        "train:token_mult_prob_error",
        "train:gen_kl_error",
        "train:truncation_rate",
        "train:mean_gen_tokens_per_sample",
    )

    grpo: GRPOConfig = GRPOConfig()
    loss_fn: LossConfig = LossConfig()
    env: EnvConfig = EnvConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def rows_per_step(self) -> int:
        return self.grpo.prompts_per_draw

    @property
    def frozen_models(self) -> tuple[str, ...]:
        return ("reference",) if self.loss_fn.uses_reference else ()

    @property
    def most_turns(self) -> int:
        """No episode of the run has more replies than this."""
        limits = (own.turn_limit(self.grpo.max_rollout_turns) for own in self.env.own.values())
        return max(limits, default=1)

    @property
    def interleaves(self) -> bool:
        """It is true if requests or weights may reach an engine while it is generating."""
        has_agent = any(own.kind == "agent" for own in self.env.own.values())
        return self.grpo.async_grpo.enabled or self.most_turns > 1 or has_agent

    @property
    def updates_per_step(self) -> int:
        """A step's samples make this many optimizer updates."""
        return self.grpo.samples_per_step // self.policy.train_global_batch_size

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
        grpo = self.grpo
        draws_ahead = grpo.async_grpo.max_age if grpo.async_grpo.in_flight_weight_updates else 0
        return RolloutSizes(
            prompts_per_step=grpo.num_prompts_per_step,
            prompts_per_draw=grpo.prompts_per_draw,
            samples_per_prompt=grpo.num_generations_per_prompt,
            draws_in_flight=1 + draws_ahead,
            validation_batch_size=grpo.val_batch_size if grpo.validates else 0,
            samples_per_validation_prompt=(
                grpo.val_num_generations_per_prompt * self.data.largest_repeat
            ),
        )

    @property
    def warnings(self) -> list[str]:
        warnings = super().warnings
        if self.loss_fn.weights_may_vanish:
            warnings.append(
                "GSPO's importance weight is a product over a sample's tokens, and leaves a long "
                "one almost no gradient. Bound it with tis and "
                "truncated_importance_sampling_ratio_min, and watch train/importance_weight."
            )
        return warnings

    def _other_idle_keys(self) -> dict[str, bool]:
        idle = super()._other_idle_keys()
        colocated = self.policy.generation.colocated
        for name, value in colocated.resources:
            idle[f"{_RESOURCES}.{name}"] = colocated.enabled and value is not None
        changed = self.grpo.model_dump(exclude_defaults=True)
        converses = any(
            own.kind and not (own.max_turns or own.verifiers) for own in self.env.own.values()
        )
        idle["grpo.max_rollout_turns"] = "max_rollout_turns" in changed and not converses
        for name in ("dynamic_sampling_max_gen_batches", "batch_multiplier"):
            idle[f"grpo.{name}"] = name in changed and not self.grpo.use_dynamic_sampling
        return idle | self._idle_objective_keys()

    def _idle_objective_keys(self) -> dict[str, bool]:
        estimator, loss = self.grpo.adv_estimator, self.loss_fn
        is_grpo = estimator.name == "grpo" and not estimator.path
        changed = loss.model_dump(exclude_defaults=True)
        idle = {
            "grpo.adv_estimator.minus_baseline": (
                not estimator.minus_baseline and estimator.name != "reinforce_plus_plus"
            ),
            "loss_fn.use_kl_in_reward": loss.use_kl_in_reward and not loss.kl_in_reward,
        }
        for name in ("normalize_rewards", "use_leave_one_out_baseline"):
            idle[f"grpo.{name}"] = not is_grpo and not getattr(self.grpo, name)
            idle[f"grpo.adv_estimator.{name}"] = (
                not is_grpo and getattr(estimator, name) is not None
            )
        for name in ("ratio_clip_min", "ratio_clip_max"):
            idle[f"loss_fn.{name}"] = name in changed and loss.path is not None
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
            raise ValueError(f"generation that is not colocated needs {_RESOURCES}.{missing}")
        too_many = per_node > cluster.gpus_per_node or (nodes or 1) > cluster.num_nodes
        if too_many or not self.policy_devices:
            raise ValueError(
                f"{_RESOURCES} takes {per_node} devices on {nodes or 1} nodes out of "
                f"cluster.gpus_per_node={cluster.gpus_per_node} on {cluster.num_nodes}; it must "
                "fit, and leave some for the policy"
            )

    @model_validator(mode="after")
    def _has_no_router_aux_loss(self) -> Self:
        if self.policy.router_aux_loss_coef:
            raise ValueError("policy.router_aux_loss_coef is for SFT; set it to 0")
        return self

    @model_validator(mode="after")
    def _kl_reaches_the_reward(self) -> Self:
        if self.loss_fn.use_kl_in_reward and self.grpo.adv_estimator.name != "reinforce_plus_plus":
            raise ValueError(
                "loss_fn.use_kl_in_reward needs a reward for each token; set it to false, or set "
                "grpo.adv_estimator.name=reinforce_plus_plus"
            )
        return self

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
    def _fp8_samples_are_corrected(self) -> Self:
        in_fp8 = self.policy.generation.vllm_cfg.precision == "fp8"
        if in_fp8 and not self.loss_fn.use_importance_sampling_correction:
            raise ValueError(
                "policy.generation.vllm_cfg.precision=fp8 samples from a rounded policy, which "
                "would bias the gradient; set loss_fn.use_importance_sampling_correction=true"
            )
        return self

    @model_validator(mode="after")
    def _async_is_usable(self) -> Self:
        async_grpo = self.grpo.async_grpo
        if async_grpo.enabled and self.policy.generation.colocated.enabled:
            raise ValueError(
                "grpo.async_grpo needs devices that only generate; set "
                f"policy.generation.colocated.enabled=false and {_RESOURCES}"
            )
        if async_grpo.max_age and not self.loss_fn.use_importance_sampling_correction:
            raise ValueError(
                "grpo.async_grpo samples from earlier weights, which would bias the gradient; set "
                "loss_fn.use_importance_sampling_correction=true"
            )
        return self

    @model_validator(mode="after")
    def _short_responses_are_not_penalized(self) -> Self:
        shaping = self.grpo.reward_shaping
        by_length = shaping.enabled and shaping.stop_properly_penalty_coef is None
        length = self.policy.max_total_sequence_length
        reply = self.policy.generation.max_new_tokens
        if shaping.max_response_length:
            longest, key = shaping.max_response_length, "grpo.reward_shaping.max_response_length"
        elif reply and reply < length:
            longest, key = reply, "policy.generation.max_new_tokens"
        else:
            longest, key = length, "policy.max_total_sequence_length"
        if by_length and shaping.overlong_buffer_length > longest:
            raise ValueError(
                f"grpo.reward_shaping.overlong_buffer_length={shaping.overlong_buffer_length} is "
                f"more than the {longest} tokens that {key} allows; lower it"
            )
        return self

    @model_validator(mode="after")
    def _batches_divide(self) -> Self:
        grpo = self.grpo
        batch = self.policy.train_global_batch_size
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
        if self.grpo.validates and not self.data.has_validation:
            raise ValueError(
                "validation is on and there is no data for it; set data.validation or "
                "data.train.split_validation_size, or turn it off with grpo.val_period=0 "
                "grpo.val_at_start=false grpo.val_at_end=false"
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
        known = [*BUILT_IN_ENVIRONMENTS, *self.env.own]
        if unknown := self.data.env_names - set(known):
            name = min(unknown)
            raise ValueError(f"env_name={name} is no environment; {did_you_mean(name, known)}")
        if unused := self.env.own.keys() - self.data.env_names:
            name = min(unused)
            raise ValueError(f"no source uses env.{name}; set data.default.env_name={name}")
        return self
