"""Supervised fine-tuning trains the policy to predict given tokens. Pretraining uses it too."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nemo_rl.cluster.actors import results
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.placement import choose_device_type
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.sft_run import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.sft import Example, load_examples, to_batch
from nemo_rl.data.text_packing import first_samples
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.policy.runner import Update
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.launch import launch, load_policy
from nemo_rl.run.metrics import speed_metrics, update_metrics
from nemo_rl.run.preflight import RunInputs, Splits, TokenizedRow, check_enough_rows, read_inputs
from nemo_rl.run.profiler import Profiler
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SFT:
    """This is the supervised loop, over policy workers that have already been started."""

    config: SFTRun
    policy: Policy
    validation_examples: Sequence[Example]
    state: TrainState[Example]
    tracker: Tracker
    gpus: GpuMonitor
    profiler: Profiler

    def train(self) -> None:
        """Run the remaining steps, unless a signal or the time limit stops the run early."""
        policy = self.policy
        state = self.state
        if state.step == 0 and state.should_validate:
            self.tracker.log(0, self._validate(), {})

        for step in self.profiler.tracing(state.steps()):
            timer = Timer(self.profiler.phase)
            with timer("total_step_time"):
                batch = to_batch(state.rows.draw())
                with timer("policy_training"):
                    updates = policy.train([batch], Sampling(), cross_entropy_loss)

            tokens = len(batch.tokens)
            metrics = update_metrics(updates) | _router_metrics(updates[0])
            metrics["train/total_num_tokens"] = tokens
            if state.should_validate:
                metrics |= self._validate()
            with state.saving(policy, metrics, timer):
                speed = speed_metrics(
                    self.config, policy.device_name, timer.seconds, updates, tokens
                )
                self.tracker.log(step, metrics | speed | self.gpus.read(), {})

    def _validate(self) -> dict[str, float]:
        examples = self.validation_examples
        size = self.config.sft.val_global_batch_size
        logprobs = []
        timer = Timer(self.profiler.phase)
        with timer("validation"):
            for start in range(0, len(examples), size):
                batch = to_batch(examples[start : start + size])
                logprobs.append(self.policy.logprobs(batch, Sampling()).unfiltered)
        return {
            "validation/val_loss": -torch.cat(logprobs).double().mean().item(),
            "timing/validation/total_validation_time": timer.seconds["validation"],
        }


def _router_metrics(update: Update) -> dict[str, float]:
    """Return the metrics of expert load and of any auxiliary loss. A dense model has none."""
    sums = update.sums
    metrics = {
        f"train/{name}": value for name, value in sums.items() if name.startswith("expert_load/")
    }
    if "router_aux_loss" in sums:
        metrics["train/router_aux_loss"] = sums["router_aux_loss"] / sums["global_valid_toks"]
    return metrics


def run(config: SFTRun, started: float) -> None:
    """Check the inputs, start the workers and train.

    `started` is the `time.monotonic` at which the command began.
    """
    with StopRequest().listening() as stop:
        inputs = read_inputs(config, choose_device_type(config.cluster), read_examples)
        launch(inputs, start_actors, started, stop)


def read_examples(config: SFTRun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Example]:
    """Return the training rows, the held-out rows, and the samples that validation uses.

    The run is refused if rows are held out but give no sample with a token to learn. It is also
    refused if it has fewer training rows than one step needs, except with text packing, where one
    row may give many samples.
    """
    train, held_out = load_examples(config, chat, model.text.vocab_size)
    policy = config.policy
    if policy.init == "random" and model.dimensions.experts and not policy.router_aux_loss_coef:
        log.warning("Nothing balances the new routers' load; set policy.router_aux_loss_coef.")
    limit = config.sft.max_validation_rows
    validation = first_samples(held_out, policy.max_total_sequence_length, limit)
    if held_out and not validation:
        raise UserError("the validation rows have no token to learn")
    if not config.packs_text:
        check_enough_rows(config, train)
    return train, held_out, validation


def start_actors(
    inputs: RunInputs[SFTRun, Example],
    cluster: Cluster,
    state: TrainState[Example],
    tracker: Tracker,
) -> SFT:
    """Start the workers on `cluster`, load any checkpoint of `state`, and return the loop."""
    config = inputs.config
    policy = Policy(cluster, config.policy_for_workers, config.policy_devices)
    gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
    load_policy(policy, inputs, state)
    results(policy.on_all(PolicyWorker.count_expert_load))
    profiler = Profiler(policy, config.logger.profile_steps, state, tracker.folder)
    return SFT(config, policy, inputs.validation_rows, state, tracker, gpus, profiler)


def first_rows(
    config: SFTRun, chat: ChatTokenizer, vocab_size: int, count: int
) -> list[TokenizedRow]:
    """Return the first `count` training samples before any shuffle, with their loss masks."""
    rows, _ = load_examples(config, chat, vocab_size)
    samples = first_samples(rows, config.policy.max_total_sequence_length, count)
    return [TokenizedRow(sample.tokens, sample.loss_mask) for sample in samples]
