"""This module prepares a run that samples from its policy, and starts its actors in order."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from nemo_rl.cluster.actors import results
from nemo_rl.cluster.base import Cluster, DeviceType
from nemo_rl.cluster.placement import choose_device_type
from nemo_rl.cluster.progress import wait_for_start
from nemo_rl.config.data import NO_REWARD
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt, PromptLimits, load_prompts
from nemo_rl.environments.group import Environments
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine, EngineSpec
from nemo_rl.generation.generator import Generator
from nemo_rl.generation.settings import choose_backend
from nemo_rl.generation.speculation import check_mtp_weights
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.heads import Head
from nemo_rl.plan.colocation import allocation_on_cpus, choose_allocation
from nemo_rl.plan.gpus import UNNAMED, Gpu
from nemo_rl.plan.reward_models import reward_model_bytes
from nemo_rl.policy.memory_estimate import RankParameterCounts
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.run.launch import load_policy
from nemo_rl.run.preflight import RunInputs, Splits, read_inputs
from nemo_rl.run.train_state import TrainState

log = logging.getLogger(__name__)

Run = TypeVar("Run", bound=RolloutRun)


def read_generation_inputs(config: Run) -> tuple[RunInputs[Run, Prompt], EngineSpec]:
    """Check the run's inputs and read its prompts, and say which engine to start."""
    device_type = choose_device_type(config.cluster)
    backend = choose_backend(config, device_type)
    inputs = read_inputs(config, device_type, _read_prompts)
    return inputs, engine_spec(inputs.config, backend, inputs.base_model, inputs.chat, device_type)


def engine_spec(
    config: RolloutRun,
    backend: str,
    base_model: HfCheckpoint,
    chat: ChatTokenizer,
    device_type: DeviceType,
) -> EngineSpec:
    """Describe the run's engines, except for their memory, which `with_allocation` adds."""
    policy = config.policy
    if backend == "vllm":
        base_model.config.check_for_vllm(policy)
        check_mtp_weights(policy.generation, base_model)
    stop_token_ids = policy.generation.stop_token_ids
    if stop_token_ids is None:
        stop_token_ids = chat.end_tokens(base_model.folder, base_model.config.parsed)
    return EngineSpec(
        backend,
        policy,
        base_model,
        chat.folder,
        stop_token_ids,
        device_type,
        interleaves=config.interleaves,
        routed_layers=base_model.config.routed_layers if policy.router_replay.enabled else [],
    )


def _read_prompts(config: RolloutRun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Prompt]:
    name = config.algorithm
    limits = PromptLimits.of(config, model.text.vocab_size)
    train, held_out = load_prompts(config.data, chat, limits)
    if len(train) < config.rows_per_step:
        raise UserError(f"{config.draw_settings} is more than the {len(train)} training prompts")
    limit = config.rollouts.max_val_samples
    if limit and len(held_out) > limit:
        log.info(
            "%s.max_val_samples keeps %d of %d validation prompts.", name, limit, len(held_out)
        )
    return train, held_out, held_out[:limit]


def start_policy_and_rollouts(
    engine: EngineSpec,
    inputs: RunInputs[Run, Prompt],
    cluster: Cluster,
    state: TrainState[Prompt],
    heads: Mapping[str, Head] | None = None,
) -> tuple[Policy, Collector, WeightSync]:
    """Start the environments, the engines and the policy workers, and connect them.

    The workers load their models and any checkpoint, as `load_policy` describes.
    """
    config = inputs.config
    engine = with_allocation(engine, config, inputs.parameter_counts, cluster)
    allocation = engine.allocation
    # All the actors import their modules in parallel, but no model is loaded until the environments
    # have started without an error.
    environments = Environments(cluster, config.env, config.data.env_names - {NO_REWARD})
    generator = Generator(cluster, engine, config.generation_devices)
    policy = Policy(cluster, config.policy, config.policy_devices)
    environments.wait_until_ready([*inputs.train_rows.sources, *inputs.held_out.sources])

    log_backend(engine)
    _log_sharing(engine)
    starting = generator.start()
    if allocation.sleeps:
        # The engines and the trainer may not fit on a GPU together, and vLLM may size its cache
        # from the memory that it sees. So the engines start and sleep before the policy loads.
        wait_for_start(starting)
        results(generator.on_all(Engine.sleep))
    stays_on_trainers_gpus = engine.shares_gpus and not allocation.sleeps
    engine_memory_fraction = 0.0
    if stays_on_trainers_gpus:
        reward_models = reward_model_bytes(config) / cluster.nodes[0].gpu_bytes
        engine_memory_fraction = allocation.memory_fraction + reward_models
    load_policy(policy, inputs, state, engine_memory_fraction, heads)
    if engine.device_type == "cuda" and not allocation.sleeps:
        starting += policy.on_all(PolicyWorker.warm_up, policy.budgets.train)
    wait_for_start(starting)

    collector = Collector(generator, environments, inputs.chat, config)
    in_flight = config.syncs_in_flight
    return policy, collector, WeightSync(cluster, policy, collector, in_flight)


def with_allocation(
    engine: EngineSpec,
    config: RolloutRun,
    counts: list[RankParameterCounts] | None,
    cluster: Cluster,
    tokens: int | None = None,
) -> EngineSpec:
    """Give the engines their memory. On GPUs, `counts` is the trainer's, or None without one.

    `tokens` is the most that the whole job can generate, if that is known.
    """
    if engine.device_type == "cpu":
        return replace(engine, allocation=allocation_on_cpus(config, engine.backend))
    node = cluster.nodes[config.generation_devices[0].node]
    gpu = Gpu(UNNAMED, node.gpu_bytes, node.cores // config.cluster.gpus_per_node)
    allocation = choose_allocation(config, engine.base_model.config, counts, gpu, tokens)
    return replace(engine, allocation=allocation)


def log_backend(engine: EngineSpec) -> None:
    log.info("Generating with %s.", engine.backend)
    if engine.backend == "vllm":
        log.info("Its first start on a machine compiles for a minute or two.")


def _log_sharing(engine: EngineSpec) -> None:
    if engine.shares_gpus:
        log.info(
            "%d engine(s) take %.0f%% of each GPU, and %s while the policy trains.",
            engine.allocation.engines,
            100 * engine.allocation.memory_fraction,
            "sleep" if engine.allocation.sleeps else "stay awake",
        )
