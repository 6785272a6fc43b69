"""What a GRPO step asks of the policy ahead of its updates."""

from types import SimpleNamespace

import pytest
import torch

from nemo_rl.algorithms.grpo import GRPO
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

    def logprobs(batch, sampling, reference=False):
        return Logprobs(targets(batch), -targets(batch), targets(batch) > 20)

    def old_logprobs(batch, sampling):
        asked.extend(batch.lengths.tolist())
        return logprobs(batch, sampling)

    config = load_config(config_file, [f"policy.train_global_batch_size={size}"])
    policy = SimpleNamespace(logprobs=logprobs, old_logprobs=old_logprobs)
    run = GRPO(config, policy, None, [], None, None, None)
    batch = random_batch(4, 4)
    first, *later = batches = run._for_updates(batch, Sampling(), GRPOLoss(config.loss_fn))

    assert [len(it) for it in batches] == [size] * (16 // size)
    assert torch.equal(torch.cat([it.reference_logprobs for it in batches]), -targets(batch))
    assert first.old_logprobs is None and first.in_old_nucleus is None
    assert asked == batch.lengths[size:].tolist()
    for it in later:
        assert torch.equal(it.old_logprobs, targets(it))
        assert torch.equal(it.in_old_nucleus, targets(it) > 20)
