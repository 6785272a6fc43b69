"""Direct preference optimization (DPO) trains the policy to prefer each pair's chosen reply."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.placement import choose_device_type
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.dpo_run import DPORun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.preferences import Pair, load_pairs, to_batch
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.dpo import DPOLoss, pair_metrics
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


@dataclass(frozen=True)
class DPO:
    """This is DPO's loop, over policy workers that have already been started."""

    config: DPORun
    policy: Policy
    validation_pairs: Sequence[Pair]
    state: TrainState[Pair]
    tracker: Tracker
    gpus: GpuMonitor
    profiler: Profiler

    def train(self) -> None:
        """Run the remaining steps, unless a signal or the time limit stops the run early."""
        policy, state = self.policy, self.state
        if state.step == 0 and state.should_validate:
            self.tracker.log(0, self._validate(), {})

        for step in self.profiler.tracing(state.steps()):
            timer = Timer(self.profiler.phase)
            with timer("total_step_time"):
                batch = to_batch(state.rows.draw())
                with timer("policy_and_reference_logprobs"):
                    batch = self._with_reference(batch)
                with timer("policy_training"):
                    updates = policy.train([batch], Sampling(), DPOLoss(self.config.dpo))

            tokens = len(batch.tokens)
            metrics = update_metrics(updates) | pair_metrics(updates[0].sums, "train")
            metrics["train/total_num_tokens"] = tokens
            if state.should_validate:
                metrics |= self._validate()
            with state.saving(policy, metrics, timer):
                speed = speed_metrics(
                    self.config, policy.device_name, timer.seconds, updates, tokens
                )
                self.tracker.log(step, metrics | speed | self.gpus.read(), {})

    def _with_reference(self, batch: Batch) -> Batch:
        logprobs = self.policy.logprobs(batch, Sampling(), model="reference")
        return batch.with_columns("target", reference_logprobs=logprobs.unfiltered)

    @cached_property
    def _validation_batches(self) -> list[Batch]:
        """The reference never changes, so it sees these only once."""
        pairs, size = self.validation_pairs, self.config.dpo.val_global_batch_size
        batches = (to_batch(pairs[start : start + size]) for start in range(0, len(pairs), size))
        return [self._with_reference(batch) for batch in batches]

    def _validate(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        timer = Timer(self.profiler.phase)
        with timer("validation"):
            for batch in self._validation_batches:
                loss = DPOLoss(self.config.dpo)(self.policy.logprobs(batch, Sampling()), batch)
                for name, value in (loss.sums | {"loss": loss.total}).items():
                    sums[name] += value.item()
        return pair_metrics(sums, "validation") | {
            "validation/loss": sums["loss"] / sums["num_valid_samples"],
            "timing/validation/total_validation_time": timer.seconds["validation"],
        }


def run(config: DPORun, started: float) -> None:
    """Check the inputs, start the workers and train.

    `started` is the `time.monotonic` at which the command began.
    """
    with StopRequest().listening() as stop:
        inputs = read_inputs(config, choose_device_type(config.cluster), read_pairs)
        launch(inputs, start_actors, started, stop)


def read_pairs(config: DPORun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Pair]:
    """Return the training pairs, the held-out pairs, and those of them that validation uses."""
    train, held_out = load_pairs(config, chat, model.text.vocab_size)
    check_enough_rows(config, train)
    return train, held_out, held_out[: config.dpo.max_validation_rows]


def start_actors(
    inputs: RunInputs[DPORun, Pair], cluster: Cluster, state: TrainState[Pair], tracker: Tracker
) -> DPO:
    """Start the workers on `cluster`, load any checkpoint of `state`, and return the loop."""
    config = inputs.config
    policy = Policy(cluster, config.policy_for_workers, config.policy_devices)
    gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
    load_policy(policy, inputs, state)
    profiler = Profiler(policy, config.logger.profile_steps, state, tracker.folder)
    return DPO(config, policy, inputs.validation_rows, state, tracker, gpus, profiler)


def first_rows(
    config: DPORun, chat: ChatTokenizer, vocab_size: int, count: int
) -> list[TokenizedRow]:
    """Return the first `count` training pairs before any shuffle, with their loss masks."""
    rows = []
    for pair in load_pairs(config, chat, vocab_size)[0][:count]:
        rejected = TokenizedRow(pair.rejected.tokens, pair.rejected.loss_mask)
        rows.append(TokenizedRow(pair.chosen.tokens, pair.chosen.loss_mask, rejected=rejected))
    return rows
