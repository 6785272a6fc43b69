"""A reward model learns to give each pair's chosen reply a higher score than its rejected one."""

from collections.abc import Mapping, Sequence

import numpy as np

from nemo_rl.batch.batch import Batch
from nemo_rl.config.rm_run import RMRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.preferences import Pair, load_pairs, scored_length, to_scored_batch
from nemo_rl.data.sft import Example
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.base import LossFunction
from nemo_rl.losses.pairs import pair_metrics, reward_model_loss
from nemo_rl.run.preflight import Splits, TokenizedRow
from nemo_rl.run.supervised import SupervisedLoop, read_pairs
from nemo_rl.tracking.timer import Timer


class RM(SupervisedLoop[RMRun, Pair]):
    """This is the supervised loop with the Bradley-Terry loss, on a model with a score head."""

    @property
    def loss_fn(self) -> LossFunction:
        return reward_model_loss

    def batch_of(self, rows: Sequence[Pair], timer: Timer) -> Batch:
        return to_scored_batch(rows, self.inputs.chat.tokenizer.pad_token_id)

    def metrics_of(self, sums: Mapping[str, float], prefix: str) -> dict[str, float]:
        return pair_metrics(sums, prefix)


def run(config: RMRun, started: float) -> None:
    """Check the inputs, start the workers and train."""
    RM.run(config, _read_rows, started)


def first_rows(
    config: RMRun, chat: ChatTokenizer, vocab_size: int, count: int
) -> list[TokenizedRow]:
    """Return the first `count` training pairs before any shuffle. The scored tokens are marked."""
    _prepare_tokenizer(chat)

    def marked(example: Example) -> TokenizedRow:
        scored = scored_length(example, chat.tokenizer.pad_token_id) - 1
        return TokenizedRow(example.tokens, np.arange(len(example.tokens)) == scored)

    pairs = load_pairs(config, chat, vocab_size)[0][:count]
    return [marked(pair.chosen)._replace(rejected=marked(pair.rejected)) for pair in pairs]


def _read_rows(config: RMRun, model: ModelConfig, chat: ChatTokenizer) -> Splits[Pair]:
    _prepare_tokenizer(chat)
    return read_pairs(config, model, chat)


def _prepare_tokenizer(chat: ChatTokenizer) -> None:
    """Make sure that the tokenizer, which goes into the export, can render and pad a batch."""
    tokenizer = chat.tokenizer
    if not chat.template.exists:
        raise UserError(
            f"the tokenizer in {chat.folder} has no chat template, which a reward model needs to "
            "read a conversation; set policy.tokenizer.chat_template"
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise UserError(
            f"the tokenizer in {chat.folder} has neither a pad token nor an EOS token, one of "
            "which a reward model needs; name another in policy.tokenizer.name"
        )
