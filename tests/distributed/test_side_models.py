"""A side model has its own layout over the policy's ranks, and can be trained and resumed."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.batch.microbatches import plan_for
from nemo_rl.policy.trainer import SideModel, Trainer
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import open_checkpoint, policy_config, run_on_ranks
from tests.oracle import hf_gradients_and_norm, hf_logprobs, random_batch, weighted_likelihood

BATCH = random_batch(3, 2)
SGD = {"name": "torch.optim.SGD", "kwargs": {"lr": 0.1}}


def _train_and_resume(policy_folder, side_folder, layouts, saved):
    def trainer():
        own, other = (
            policy_config(folder, layout, precision="float32", optimizer=SGD, max_grad_norm=None)
            for folder, layout in zip((policy_folder, side_folder), layouts, strict=True)
        )
        sides = {"critic": SideModel(other, open_checkpoint(side_folder), is_trained=True)}
        return Trainer(own, open_checkpoint(policy_folder), torch.device("cpu"), side_models=sides)

    first = trainer()
    mesh = first.runner("critic").model.mesh
    own = [BATCH.select(it) for it in plan_for(BATCH, mesh.data_size, 64, 1)[mesh.data_rank]]
    update = first.update(own, Sampling(), weighted_likelihood, model="critic")
    first.copy_to_host(with_optimizer=True, model="critic")
    first.save_host_copy(saved, model="critic")
    resumed = trainer()
    resumed.resume(saved, 1, model="critic")
    return (
        update,
        first.predict([BATCH], Sampling(), "policy"),
        resumed.predict([BATCH], Sampling(), "critic"),
    )


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        case(2, (axes(pp=2), axes(tp=2)), quick=True),
        case(4, (axes(tp=2, sp=True), axes(pp=2, cp=2))),
    ],
)
def test_an_update_changes_only_the_side_model_and_survives_a_resume(tmp_path, ranks, layouts):
    policy = tiny.save_model(tmp_path / "policy")
    side = tiny.save_model(tmp_path / "side", "gemma3_text", seed=1)
    loss, gradients, norm = hf_gradients_and_norm(side, BATCH)
    stepped = tiny.hf_model(side)
    for name, weight in tiny.text_tensors(stepped.named_parameters()).items():
        weight.data -= 0.1 * gradients[name]

    outcomes = run_on_ranks(ranks, _train_and_resume, policy, side, layouts, tmp_path / "saved")
    updates, *by_model = zip(*outcomes, strict=True)
    assert all((it.loss, it.grad_norm) == pytest.approx((loss, norm), rel=1e-4) for it in updates)
    for model, by_rank in zip((tiny.hf_model(policy), stepped), by_model, strict=True):
        returned = [logprobs.unfiltered for logprobs in by_rank if logprobs]
        assert 0 < len(returned) < ranks
        for logprobs in returned:
            torch.testing.assert_close(logprobs, hf_logprobs(model, BATCH), atol=1e-3, rtol=0)
