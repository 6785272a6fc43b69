"""Checking a GRPO run's inputs, and starting its parts in the right order."""

import logging
from dataclasses import replace
from functools import partial

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.placement import Cluster, choose_device_type
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt, PromptLimits, load_prompts
from nemo_rl.environments.group import Environments
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine, EngineAllocation, EngineSpec
from nemo_rl.generation.generator import Generator
from nemo_rl.generation.settings import choose_backend, reports_experts
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.colocation import allocation_on_cpus, choose_allocation
from nemo_rl.plan.gpus import UNNAMED, Gpu
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.run.launch import launch, load_policy
from nemo_rl.run.preflight import RunInputs, Splits, read_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


def run_grpo(config: GRPORun, started: float) -> None:
    with StopRequest().listening() as stop:
        inputs, engine = read_grpo_inputs(config)
        launch(inputs, partial(start_actors, engine), started, stop)


def read_grpo_inputs(config: GRPORun) -> tuple[RunInputs[GRPORun, Prompt], EngineSpec]:
    device_type = choose_device_type(config.cluster)
    backend = choose_backend(config, device_type)
    if config.policy.router_replay.enabled and not reports_experts(backend, device_type):
        raise UserError(
            "policy.router_replay needs the generator's experts, which vLLM reports only on a GPU; "
            "set policy.generation.backend=transformers"
        )
    inputs = read_inputs(config, device_type, _read_prompts)
    policy, source, chat = inputs.config.policy, inputs.base_model, inputs.chat
    stops = policy.generation.stop_token_ids
    stops = chat.end_tokens(source.folder, source.config.parsed) if stops is None else stops
    engine = EngineSpec(backend, policy, source, chat.folder, stops, device_type)
    routed = source.config.routed_layers if policy.router_replay.enabled else []
    return inputs, replace(engine, interleaves=config.interleaves, routed_layers=routed)


def _read_prompts(config: GRPORun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Prompt]:
    limits = PromptLimits.of(config, model.text.vocab_size)
    train, validation = load_prompts(config.data, chat, limits)
    if len(train) < config.rows_per_step:
        wanted = f"grpo.num_prompts_per_step={config.grpo.num_prompts_per_step}"
        if config.rows_per_step != config.grpo.num_prompts_per_step:
            wanted += f" x grpo.batch_multiplier={config.grpo.batch_multiplier:g}"
        raise UserError(f"{wanted} is more than the {len(train)} training prompts")
    if len(validation) > (limit := config.grpo.max_val_samples or len(validation)):
        log.info("grpo.max_val_samples keeps %d of %d validation prompts.", limit, len(validation))
    return train, validation, validation[: config.grpo.max_val_samples]


def start_actors(
    engine: EngineSpec,
    inputs: RunInputs[GRPORun, Prompt],
    cluster: Cluster,
    progress: TrainState[Prompt],
    tracker: Tracker,
) -> GRPO:
    config = inputs.config
    gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
    policy, collector = start_policy_and_collector(engine, inputs, cluster, progress)
    return GRPO(config, policy, collector, inputs.validation_rows, progress, tracker, gpus)


def start_policy_and_collector(
    engine: EngineSpec,
    inputs: RunInputs[GRPORun, Prompt],
    cluster: Cluster,
    progress: TrainState[Prompt],
) -> tuple[Policy, Collector]:
    config = inputs.config
    allocation = _allocate_engines(inputs, engine.backend, cluster)
    engine = replace(engine, allocation=allocation)
    # All of them import side by side, but no model loads until the rewards are known to.
    environments = Environments(cluster, config.env, config.data.env_names)
    generator = Generator(cluster, engine, config.generation_devices)
    policy = Policy(cluster, config.policy, config.policy_devices)
    environments.wait_until_ready()

    log.info("Generating with %s.", engine.backend)
    if engine.backend == "vllm":
        log.info("Its first start on a machine compiles for a minute or two.")
    if engine.shares_gpus:
        fate = "sleep" if allocation.sleeps else "stay awake"
        message = "%d engine(s) take %.0f%% of each GPU, and %s while the policy trains."
        log.info(message, allocation.engines, 100 * allocation.memory_fraction, fate)
    engines = generator.start()
    if allocation.sleeps:
        # There may not be room for both, and vLLM may size its cache from the memory that it sees.
        results(engines)
        results(generator.on_all(Engine.sleep))
    held = allocation.memory_fraction if engine.shares_gpus and not allocation.sleeps else 0
    load_policy(policy, inputs, progress, config.loss_fn.uses_reference, held)
    if engine.device_type == "cuda" and not allocation.sleeps:
        engines += policy.on_all(PolicyWorker.warm_up, policy.budgets.train)
    results(engines)

    sync = WeightSync(cluster, policy, generator)
    return policy, Collector(config.grpo, generator, sync, environments, inputs.chat)


def _allocate_engines(
    inputs: RunInputs[GRPORun, Prompt], backend: str, cluster: Cluster
) -> EngineAllocation:
    config = inputs.config
    if inputs.parameter_counts is None:
        return allocation_on_cpus(config, backend)
    node = cluster.nodes[config.generation_devices[0].node]
    gpu = Gpu(UNNAMED, node.gpu_bytes, node.cores // config.cluster.gpus_per_node)
    return choose_allocation(config, inputs.base_model.config, inputs.parameter_counts, gpu)
