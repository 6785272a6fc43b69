"""Direct preference optimization (DPO) trains the policy to prefer each pair's chosen reply."""

from collections.abc import Iterable, Mapping, Sequence

from nemo_rl.batch.batch import Batch
from nemo_rl.config.dpo_run import DPORun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.preferences import Pair, load_pairs, to_batch
from nemo_rl.losses.base import LossFunction
from nemo_rl.losses.dpo import DPOLoss
from nemo_rl.losses.pairs import pair_metrics
from nemo_rl.run.preflight import TokenizedRow
from nemo_rl.run.supervised import SupervisedLoop, read_pairs
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer


class DPO(SupervisedLoop[DPORun, Pair]):
    """This is the supervised loop with DPO's loss, which needs the reference model."""

    _validation_batches: Sequence[Batch] = ()

    @property
    def loss_fn(self) -> LossFunction:
        return DPOLoss(self.config.dpo)

    def batch_of(self, rows: Sequence[Pair], timer: Timer) -> Batch:
        batch = to_batch(rows)
        with timer("policy_and_reference_logprobs"):
            logprobs = self.policy.logprobs(batch, Sampling(), model="reference")
        return batch.with_columns("target", reference_logprobs=logprobs.unfiltered)

    def metrics_of(self, sums: Mapping[str, float], prefix: str) -> dict[str, float]:
        return pair_metrics(sums, prefix)

    def validation_batches(self) -> Iterable[Batch]:
        """The reference never changes, so it sees these only once."""
        self._validation_batches = self._validation_batches or [*super().validation_batches()]
        return self._validation_batches


def run(config: DPORun, started: float) -> None:
    """Check the inputs, start the workers and train."""
    DPO.run(config, read_pairs, started)


def first_rows(
    config: DPORun, chat: ChatTokenizer, vocab_size: int, count: int
) -> list[TokenizedRow]:
    """Return the first `count` training pairs before any shuffle, with their loss masks."""
    rows = []
    for pair in load_pairs(config, chat, vocab_size)[0][:count]:
        rejected = TokenizedRow(pair.rejected.tokens, pair.rejected.loss_mask)
        rows.append(TokenizedRow(pair.chosen.tokens, pair.chosen.loss_mask, rejected=rejected))
    return rows
