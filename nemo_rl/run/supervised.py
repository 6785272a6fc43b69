"""This is the loop of every algorithm that learns from written replies, and samples nothing."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.base import Cluster
from nemo_rl.cluster.placement import choose_device_type
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.pairs import PairRun
from nemo_rl.config.supervised import SupervisedRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.preferences import Pair, load_pairs
from nemo_rl.data.sources.splits import Row
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.base import LossFunction
from nemo_rl.policy.worker_group import Policy
from nemo_rl.run.launch import launch, load_policy
from nemo_rl.run.metrics import speed_metrics, update_metrics
from nemo_rl.run.preflight import RunInputs, Splits, check_enough_rows, read_inputs
from nemo_rl.run.profiler import Profiler
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.gpus import GpuMonitor
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker

Run = TypeVar("Run", bound=SupervisedRun)


class SupervisedLoop(ABC, Generic[Run, Row]):
    """Each step of this loop is one update. A subclass gives the batch, the loss and its metrics.

    Building one starts the workers on `cluster`, and loads any checkpoint of `state`.
    """

    validation_loss_name: ClassVar[str] = "loss"

    def __init__(
        self,
        inputs: RunInputs[Run, Row],
        cluster: Cluster,
        state: TrainState[Row],
        tracker: Tracker,
    ) -> None:
        self.inputs = inputs
        self.config: Run = inputs.config
        self.state = state
        self.tracker = tracker
        config = self.config
        self.policy = Policy(cluster, config.policy_for_workers, config.policy_devices)
        self.gpus = GpuMonitor(cluster, config.logger.monitor_gpus)
        load_policy(self.policy, inputs, state)
        self.profiler = Profiler(self.policy, config.logger.profile_steps, state, tracker.folder)

    @classmethod
    def run(
        cls,
        config: Run,
        read_rows: Callable[[Run, ModelConfig, ChatTokenizer], Splits[Row]],
        started: float,
    ) -> None:
        """Check the inputs, start the workers and train.

        `started` is the `time.monotonic` at which the command began.
        """
        with StopRequest().listening() as stop:
            inputs = read_inputs(config, choose_device_type(config.cluster), read_rows)
            launch(inputs, cls, started, stop)

    @property
    @abstractmethod
    def loss_fn(self) -> LossFunction:
        """Both training and validation use this loss."""

    @abstractmethod
    def batch_of(self, rows: Sequence[Row], timer: Timer) -> Batch:
        """Return the batch of `rows`, with any columns that the loss needs."""

    @abstractmethod
    def metrics_of(self, sums: Mapping[str, float], prefix: str) -> dict[str, float]:
        """Turn the added `Loss.sums` into the algorithm's own metrics, named `prefix/...`."""

    def train(self) -> None:
        """Run the remaining steps, unless a signal or the time limit stops the run early."""
        policy, state = self.policy, self.state
        if state.step == 0 and state.should_validate:
            self.tracker.log(0, self._validate(), {})

        for step in self.profiler.tracing(state.steps()):
            timer = Timer(self.profiler.phase)
            with timer("total_step_time"):
                batch = self.batch_of(state.rows.draw(), timer)
                with timer("policy_training"):
                    updates = policy.train([batch], Sampling(), self.loss_fn)

            tokens = len(batch.tokens)
            metrics = update_metrics(updates) | self.metrics_of(updates[0].sums, "train")
            metrics["train/total_num_tokens"] = tokens
            if state.should_validate:
                metrics |= self._validate()
            with state.saving(policy, metrics, timer):
                speed = speed_metrics(
                    self.config, policy.device_name, timer.seconds, updates, tokens
                )
                self.tracker.log(step, metrics | speed | self.gpus.read(), {})

    def validation_batches(self) -> Iterable[Batch]:
        rows, size = self.inputs.validation_rows, self.config.schedule.val_global_batch_size
        for start in range(0, len(rows), size):
            yield self.batch_of(rows[start : start + size], Timer())

    def _validate(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        timer = Timer(self.profiler.phase)
        with timer("validation"):
            for batch in self.validation_batches():
                loss = self.loss_fn(self.policy.logprobs(batch, Sampling()), batch)
                terms = loss.sums | {"total": loss.total, "weight": loss.weight}
                for name, value in terms.items():
                    sums[name] += value.item()
        return self.metrics_of(sums, "validation") | {
            f"validation/{self.validation_loss_name}": sums["total"] / sums["weight"],
            "timing/validation/total_validation_time": timer.seconds["validation"],
        }


def read_pairs(config: PairRun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Pair]:
    """Return the training pairs, the held-out pairs, and those of them that validation uses."""
    train, held_out = load_pairs(config, chat, model.text.vocab_size)
    check_enough_rows(config, train)
    return train, held_out, held_out[: config.schedule.max_validation_rows]
