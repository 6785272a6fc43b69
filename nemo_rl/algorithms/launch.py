"""Starting a GRPO run's parts in the right order, and ending them."""

import logging
from contextlib import ExitStack

from nemo_rl.algorithms.grpo import GRPO
from nemo_rl.algorithms.inputs import Inputs, read_inputs
from nemo_rl.algorithms.progress import Progress
from nemo_rl.algorithms.rollouts import RolloutCollector
from nemo_rl.algorithms.sync import WeightSync
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.placement import Cluster, open_cluster
from nemo_rl.config.schema import Config
from nemo_rl.environments.group import Environments
from nemo_rl.generation.engine import Engine
from nemo_rl.generation.generator import Generator
from nemo_rl.policy.group import Policy
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


def run_grpo(config: Config, started: float) -> None:
    """`started` is the `time.monotonic` from which checkpoint_must_save_by counts."""
    inputs = read_inputs(config)
    config = inputs.config
    with ExitStack() as stack:
        store = None
        if config.checkpointing.enabled:
            store = stack.enter_context(CheckpointStore(config.checkpointing).locked())
        progress = Progress(inputs, store, started)
        if progress.step >= progress.last_step:
            print(
                f"Nothing is left to do: {progress.checkpoint} ends this run. To go on, raise "
                "grpo.max_num_steps or grpo.max_num_epochs; to start again, set "
                "checkpointing.checkpoint_dir."
            )
            return
        tracker = stack.enter_context(Tracker(config, progress.last_step))
        cluster = stack.enter_context(open_cluster(config.cluster, inputs.device_type))
        start_actors(inputs, cluster, progress, tracker).train()
    if progress.out_of_time:
        print("Stopped ahead of checkpoint_must_save_by. Run the same command to go on.")
    print(f"Logs: {tracker.folder}")
    print(f"Checkpoint: {progress.checkpoint or 'none, as checkpointing is off'}")


def start_actors(inputs: Inputs, cluster: Cluster, progress: Progress, tracker: Tracker) -> GRPO:
    config = inputs.config
    log.info(
        "Starting %s on %d %s device(s) in %s, generating with %s. %d prompts, %d held out.",
        config.policy.model_name,
        len(config.devices),
        inputs.device_type,
        config.policy.precision,
        inputs.engine.backend,
        len(inputs.train_prompts),
        len(inputs.validation_prompts),
    )
    # All of them import side by side, but no model loads until the rewards are known to.
    environments = Environments(cluster, config.env, config.data.env_names)
    generator = Generator(cluster, inputs.engine, config.generation_devices)
    policy = Policy(cluster, config.policy, config.policy_devices)
    gpus = GpuMonitor(cluster) if config.logger.monitor_gpus else None
    environments.wait_until_ready()

    if inputs.engine.backend == "vllm":
        log.info("vLLM is starting. Its first start on a machine compiles for a minute or two.")
    engines = generator.start()
    if inputs.engine.shares_gpus:
        # vLLM sizes its cache from the free memory that it sees, so it goes first and alone.
        results(engines)
        results(generator.on_all(Engine.sleep))
    with_reference = config.loss_fn.reference_policy_kl_penalty > 0
    policy.load(inputs.source, with_reference, progress.tokens_that_fit)
    if progress.checkpoint:
        log.info("Resuming from %s", progress.checkpoint)
        policy.resume(progress.checkpoint / "policy", progress.step)
    results(engines)
    log.info("A micro-batch holds up to %d tokens.", policy.budgets.train)

    sync = WeightSync(cluster, policy, generator)
    collector = RolloutCollector(generator, sync, environments, inputs.chat)
    return GRPO(config, policy, collector, inputs.validation_prompts, progress, tracker, gpus)
