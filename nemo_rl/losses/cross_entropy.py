"""The cross-entropy loss is the loss of supervised fine-tuning and of pretraining."""

from nemo_rl.batch.batch import Batch
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import Loss


def cross_entropy_loss(logprobs: Logprobs, batch: Batch) -> Loss:
    """Return the targets' summed negative log-likelihood, with their number as its weight.

    The likelihood is over the whole vocabulary, whatever top-k and top-p are.
    """
    targets = batch.target_counts.sum()
    sums = {"global_valid_toks": targets, "num_valid_samples": (batch.target_counts > 0).sum()}
    return Loss(-logprobs.unfiltered.sum(), targets, sums)
