"""Checking a supervised run's inputs, and starting its parts."""

import logging

from nemo_rl.algorithms.sft import SFT
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.placement import Cluster, choose_device_type
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.sft import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.sft import Example, load_examples
from nemo_rl.data.text_packing import first_samples
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.launch import launch, load_policy
from nemo_rl.run.preflight import RunInputs, Splits, read_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


def run_sft(config: SFTRun, started: float) -> None:
    with StopRequest().listening() as stop:
        inputs = read_inputs(config, choose_device_type(config.cluster), _read_examples)
        launch(inputs, _start_actors, started, stop)


def _read_examples(config: SFTRun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Example]:
    train, held_out = load_examples(config, chat, model.text.vocab_size)
    policy, sft = config.policy, config.sft
    if policy.init == "random" and model.dimensions.experts and not policy.router_aux_loss_coef:
        log.warning("Nothing balances the new routers' load; set policy.router_aux_loss_coef.")
    limit = sft.val_batches * sft.val_global_batch_size if sft.val_batches > 0 else None
    validation = first_samples(held_out, policy.max_total_sequence_length, limit)
    if held_out and not validation:
        raise UserError("the validation rows have no token to learn")
    if not config.packs_text and len(train) < config.rows_per_step:
        raise UserError(
            f"policy.train_global_batch_size={config.rows_per_step} is more than the {len(train)} "
            "training rows"
        )
    return train, held_out, validation


def _start_actors(
    inputs: RunInputs[SFTRun, Example],
    cluster: Cluster,
    progress: TrainState[Example],
    tracker: Tracker,
) -> SFT:
    config = inputs.config
    size = config.policy.logprob_batch_size or config.sft.val_micro_batch_size
    settings = config.policy.model_copy(update={"logprob_batch_size": size})
    policy = Policy(cluster, settings, config.policy_devices)
    gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
    load_policy(policy, inputs, progress, with_reference=False)
    results(policy.on_all(PolicyWorker.count_expert_load))
    return SFT(config, policy, inputs.validation_rows, progress, tracker, gpus)
