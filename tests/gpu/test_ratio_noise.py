"""How far rounding moves the ratios of a step's later updates, at real layer shapes."""

import pytest
import torch

from fixtures import real_shapes
from nemo_rl.sampling import Sampling
from tests.distributed.ranks import make_trainer
from tests.oracle import batch_of, weighted_likelihood

pytestmark = pytest.mark.usefixtures("process_group")
SAMPLES, REPLY = 32, 896


def with_random_experts(batch, model):
    scores = torch.rand(len(batch.tokens), len(model.routers), model.dimensions.experts)
    return batch.with_columns(
        "token", routed_experts=scores.topk(model.config.num_experts_per_tok).indices
    )


def logprobs_of_an_update(trainer, micro_batches):
    seen = []

    def objective(logprobs, batch):
        seen.append(logprobs.sampled.detach().cpu())
        return weighted_likelihood(logprobs, batch)

    trainer.update(micro_batches, Sampling(), objective)
    return torch.cat(seen)


def print_noise(name, log_ratios):
    means = log_ratios.view(SAMPLES, REPLY).mean(1)
    clipped = ((means < -3e-4) | (means > 4e-4)).float().mean()
    token, sample = (values.square().mean().sqrt().item() for values in (log_ratios, means))
    print(f"{name}: rms {token:.4f} a token and {sample:.5f} a sample; GSPO clips {clipped:.2f}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "replay"), [("GEMMA3_1B", False), ("QWEN3_5_SLICE", True), ("NEMOTRON_SLICE", False)]
)
def test_unchanged_weights_give_a_ratio_of_exactly_one(tmp_path, shape, replay):
    """It also prints the noise after the least update, which makes every block round anew."""
    trainer = make_trainer(
        real_shapes.save_random_model(tmp_path / "model", getattr(real_shapes, shape)),
        "cuda:0",
        precision="bfloat16",
        router_replay={"enabled": replay},
        optimizer={"name": "torch.optim.AdamW", "kwargs": {"lr": 1e-8}},
        scheduler=None,
    )
    batch = batch_of([(20 + 3 * sample, REPLY) for sample in range(SAMPLES)], vocab=100_000)
    micro_batches = (with_random_experts(batch, trainer.policy.model) if replay else batch).split(4)
    old = trainer.old_logprobs(micro_batches, Sampling()).sampled
    before, after = (logprobs_of_an_update(trainer, micro_batches) for _ in range(2))
    print_noise("after an update at a rate of 1e-8", after - old)
    assert torch.equal(before, old) and not torch.equal(after, old)
