"""The cross-entropy loss is the loss of supervised fine-tuning and of pretraining."""

from nemo_rl.batch.batch import Batch
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.base import Loss


def cross_entropy_loss(logprobs: Logprobs, batch: Batch) -> Loss:
    """Return the negative log-likelihood of the targets, to be averaged over all targets."""
    targets = batch.target_counts.sum()
    sums = {"global_valid_toks": targets, "num_valid_samples": (batch.target_counts > 0).sum()}
    return Loss(-logprobs.unfiltered.sum(), targets, sums)
