"""Supervised fine-tuning trains the policy to predict given tokens. Pretraining uses it too."""

import logging
from collections.abc import Mapping, Sequence

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import results
from nemo_rl.config.sft_run import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.sft import Example, load_examples, to_batch
from nemo_rl.data.text_packing import first_samples
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.base import LossFunction
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.run.preflight import Splits, TokenizedRow, check_enough_rows
from nemo_rl.run.supervised import SupervisedLoop
from nemo_rl.tracking.timer import Timer

log = logging.getLogger(__name__)


class SFT(SupervisedLoop[SFTRun, Example]):
    """This is the supervised loop with the cross-entropy loss."""

    validation_loss_name = "val_loss"

    def train(self) -> None:
        bias_rate = self.config.router_bias_update_rate
        results(self.policy.on_all(PolicyWorker.count_expert_load, bias_rate))
        super().train()

    @property
    def loss_fn(self) -> LossFunction:
        return cross_entropy_loss

    def batch_of(self, rows: Sequence[Example], timer: Timer) -> Batch:
        return to_batch(rows)

    def metrics_of(self, sums: Mapping[str, float], prefix: str) -> dict[str, float]:
        """Return the metrics of expert load and of any auxiliary loss. A dense model has none."""
        metrics = {name: value for name, value in sums.items() if name.startswith("expert_load/")}
        if "router_aux_loss" in sums:
            metrics["router_aux_loss"] = sums["router_aux_loss"] / sums["global_valid_toks"]
        return {f"{prefix}/{name}": value for name, value in metrics.items()}


def run(config: SFTRun, started: float) -> None:
    """Check the inputs, start the workers and train."""
    SFT.run(config, read_examples, started)


def read_examples(config: SFTRun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Example]:
    """Return the training rows, the held-out rows, and the samples that validation uses.

    The run is refused if rows are held out but give no sample with a token to learn. It is also
    refused if it has fewer training rows than one step needs, except with text packing, where one
    row may give many samples.
    """
    train, held_out = load_examples(config, chat, model.text.vocab_size)
    policy = config.policy
    is_balanced = policy.router_aux_loss_coef or (
        config.router_bias_update_rate and model.has_router_bias
    )
    if policy.init == "random" and model.dimensions.experts and not is_balanced:
        log.warning("Nothing balances the new routers' load; set policy.router_aux_loss_coef.")
    limit = config.sft.max_validation_rows
    validation = first_samples(held_out, policy.max_total_sequence_length, limit)
    if held_out and not validation:
        raise UserError("the validation rows have no token to learn")
    if not config.packs_text:
        check_enough_rows(config, train)
    return train, held_out, validation


def first_rows(
    config: SFTRun, chat: ChatTokenizer, vocab_size: int, count: int
) -> list[TokenizedRow]:
    """Return the first `count` training samples before any shuffle, with their loss masks."""
    rows, _ = load_examples(config, chat, vocab_size)
    samples = first_samples(rows, config.policy.max_total_sequence_length, count)
    return [TokenizedRow(sample.tokens, sample.loss_mask) for sample in samples]
