"""The vocabulary is padded and cut, and nothing outside the parallelizer can tell."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.checkpoint.dcp import read_weights
from nemo_rl.parallel.shards import local
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    loss_and_gradients,
    make_trainer,
    run_on_ranks,
    update,
    whole_state,
)
from tests.distributed.syncing import synced_weights
from tests.oracle import assert_near, batch_of, hf_logprobs, random_batch


def _with_zero_logits(folder, batch, out):
    trainer = make_trainer(folder, dtensor_cfg=axes(tp=2))
    trainer.save(out, with_optimizer=False)
    head = trainer.policy.model.lm_head.weight
    sent = {name: tensor.shape for name, tensor in synced_weights(trainer).items()}
    local(head).zero_()
    return trainer.logprobs([batch], Sampling()).sampled, len(local(head)), sent


def test_padding_is_in_no_softmax_sync_or_checkpoint(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3", vocab_size=37)
    batch = batch_of([(3, 5)], vocab=37)
    for logprobs, rows, sent in run_on_ranks(4, _with_zero_logits, folder, batch, tmp_path):
        assert logprobs.tolist() == pytest.approx([-3.6109] * 5, abs=1e-4)
        assert rows == 12
        assert sent["lm_head.weight"] == sent["model.embed_tokens.weight"] == (37, 64)
    assert read_weights(tmp_path / "weights", {"lm_head.weight"})["lm_head.weight"].shape == (
        37,
        64,
    )


def _filtered(folder, batch, settings, sampling):
    trainer = make_trainer(folder, dtensor_cfg=settings, logprob_chunk_size=16)
    logprobs = trainer.logprobs([batch], sampling)
    return logprobs, loss_and_gradients(trainer, batch, 999, sampling)[1]


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7, top_p=0.6), case(Sampling(top_k=3))], ids=["p", "k"]
)
def test_a_nucleus_is_taken_over_all_slices_of_the_vocabulary(tmp_path, sampling):
    """With 37 rows on 4 ranks, the last rank has nothing but padding."""
    folder = tiny.save_model(tmp_path, "qwen3", vocab_size=37)
    batch = batch_of([(3, 40), (2, 20)], vocab=37)
    whole, split = (
        run_on_ranks(tp, _filtered, folder, batch, axes(tp=tp), sampling)[0] for tp in (1, 4)
    )
    assert 0 < whole[0].in_nucleus.sum() < 60
    torch.testing.assert_close(split[0], whole[0])
    assert_near(split[1], whole[1], 1e-4)


def _two_steps(folder, batch):
    sgd = {"name": "torch.optim.SGD", "kwargs": {"lr": 0.1}}
    trainer = make_trainer(folder, dtensor_cfg=axes(tp=2), optimizer=sgd, max_grad_norm=None)
    for _ in range(2):
        update(trainer, batch)
    return whole_state(trainer)


def test_tied_embeddings_stay_one_weight_that_learns_from_both_uses(tmp_path):
    folder, batch = tiny.save_model(tmp_path, "gemma3_text"), random_batch(4, 2)
    hf_model = tiny.hf_model(folder)
    optimizer = torch.optim.SGD(hf_model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (-batch["advantages"] * hf_logprobs(hf_model, batch)).mean().backward()
        optimizer.step()
    assert hf_model.lm_head.weight is hf_model.model.embed_tokens.weight
    expected = {name: weight.detach() for name, weight in hf_model.named_parameters()}
    assert_near(run_on_ranks(4, _two_steps, folder, batch)[0], expected, 1e-4)
