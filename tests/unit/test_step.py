"""What a GRPO step asks of the policy ahead of its updates."""

from types import SimpleNamespace

import pytest
import torch

from nemo_rl.algorithms.grpo import batches_for_updates
from nemo_rl.config.load import load_config
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.sampling import Sampling
from tests.oracle import random_batch


def targets(batch):
    return batch.tokens[batch.loss_mask].float()


@pytest.mark.parametrize("size", [4, 16])
def test_only_later_updates_take_old_logprobs_from_a_pass_of_their_own(config_file, size):
    asked = []

    def logprobs(batch, sampling, model="policy"):
        return Logprobs(targets(batch), -targets(batch), targets(batch) > 20)

    def old_logprobs(batch, sampling, loss_fn):
        asked.extend(batch.lengths.tolist())
        return logprobs(batch, sampling)

    config = load_config(config_file, [f"policy.train_global_batch_size={size}"])
    policy = SimpleNamespace(logprobs=logprobs, old_logprobs=old_logprobs)
    batch = random_batch(4, 4)
    sizes = [size] * (16 // size)
    batches = batches_for_updates(policy, batch, sizes, Sampling(), GRPOLoss(config.loss_fn))
    first, *later = batches

    assert [len(it) for it in batches] == sizes
    assert torch.equal(torch.cat([it["reference_logprobs"] for it in batches]), -targets(batch))
    assert "old_logprobs" not in first and "in_old_nucleus" not in first
    assert asked == batch.lengths[size:].tolist()
    for it in later:
        assert torch.equal(it["old_logprobs"], targets(it))
        assert torch.equal(it["in_old_nucleus"], targets(it) > 20)
