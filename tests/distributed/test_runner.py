"""Runners are held by name, take any head, and keep to their own ranks and their own rows."""

import ast
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import nemo_rl
from fixtures import tiny
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.losses.base import Loss
from nemo_rl.models.moe.router_replay import replay_routing
from nemo_rl.parallel.vocabulary import join_targets, predictor_states
from nemo_rl.policy.runner import ModelRunner
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    full_tensors,
    lora_trainer,
    loss_and_gradients,
    make_trainer,
    open_checkpoint,
    own_micro_batches,
    randomize_adapters,
    run_on_ranks,
    update,
    whole_state,
)
from tests.oracle import (
    assert_near,
    batch_of,
    hf_gradients_and_norm,
    random_batch,
    weighted_likelihood,
    with_random_experts,
)

CPU = torch.device("cpu")
BATCH = random_batch(3, 2)


def _refusals(folder):
    trainer = make_trainer(folder)
    with pytest.raises(ValueError, match=r"no model named 'reference'; choose from policy$"):
        trainer.logprobs([BATCH], Sampling(), "reference")
    with pytest.raises(ValueError, match=r"no model named 'teacher'; choose from reference$"):
        make_trainer(folder, frozen_models=["teacher"])
    reference = make_trainer(folder, frozen_models=["reference"]).runners["reference"]
    with pytest.raises(ValueError, match="this model is frozen"):
        reference.update([BATCH], Sampling(), weighted_likelihood)


def test_an_unknown_model_and_an_update_of_a_frozen_one_are_refused(model_folder):
    run_on_ranks(1, _refusals, model_folder)


class Values(NamedTuple):
    values: torch.Tensor


def value_head(model, hidden, row, sampling, chunk_size):
    """Take the first feature of the last hidden state for a value."""
    states = predictor_states(hidden, row, model.mesh)
    return Values(join_targets(states[:, :1], row, model.mesh)[:, 0])


def squared_error(predictions, batch):
    total = (predictions.values - batch["advantages"]).square().sum()
    return Loss(total, batch.target_counts.sum(), {})


def _train_values(folder, settings):
    config = PolicyConfig(model_name=str(folder), precision="float32", dtensor_cfg=settings)
    runner = ModelRunner(config, open_checkpoint(folder), CPU, head=value_head)
    values = runner.predict(BATCH.split(3), Sampling()).values
    return values, runner.update(BATCH.split(3), Sampling(), squared_error)


def test_another_head_predicts_and_trains_through_a_runner(model_folder):
    hf_model, parts = tiny.hf_model(model_folder), []
    for tokens, mask in zip(*BATCH.samples(), strict=True):
        hidden = hf_model.model(tokens[None, :-1].long()).last_hidden_state[0]
        parts.append(hidden[mask[1:], 0])
    expected = torch.cat(parts)
    loss = (expected - BATCH["advantages"]).square().mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm(weight.grad for weight in hf_model.parameters())

    for values, step in run_on_ranks(4, _train_values, model_folder, axes(tp=2, sp=True, cp=2)):
        torch.testing.assert_close(values, expected.detach())
        assert step.applied
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def _train_on_own_half(halves):
    """The halves make different numbers of calls, so any collective over the world would hang."""
    size = dist.get_world_size() // 2
    half = dist.get_rank() // size
    stage, _ = dist.new_subgroups(size)
    folder, batch, settings = halves[half]
    config = PolicyConfig(model_name=str(folder), precision="float32", dtensor_cfg=settings)
    trainer = Trainer(config, open_checkpoint(folder), CPU, group=stage)
    trainer.count_expert_load()
    outcome = loss_and_gradients(trainer, batch, 64)
    if half == 1:  # The search for the origin of a bad gradient has collectives too.
        assert not update(trainer, batch, _not_finite).applied
    trainer.save(folder.with_name(f"saved_{half}") / str(size), with_optimizer=True)
    resumed = Trainer(config, open_checkpoint(folder), CPU, group=stage)
    resumed.resume(folder.with_name(f"saved_{half}") / str(size), step=1)
    torch.testing.assert_close(whole_state(resumed), whole_state(trainer), rtol=0, atol=0)
    return outcome


def _not_finite(logprobs, batch):
    loss = weighted_likelihood(logprobs, batch)
    return loss._replace(total=loss.total * torch.nan)


@pytest.mark.parametrize(
    ("ranks", "dense_settings", "moe_settings"),
    [
        case(4, axes(), axes(tp=2, ep=2), quick=True),
        case(8, axes(tp=4, sp=True), axes(cp=2, ep=2, replicas=2)),
    ],
)
def test_two_models_train_apart_on_the_halves_of_the_world(
    tmp_path, model_folder, ranks, dense_settings, moe_settings
):
    halves = [
        (model_folder, random_batch(4, 2, seed=1), dense_settings),
        (tiny.save_model(tmp_path, "qwen3_moe"), random_batch(6, 3, seed=2), moe_settings),
    ]
    expected = [hf_gradients_and_norm(folder, batch) for folder, batch, _ in halves]
    for rank, (loss, gradients, norm) in enumerate(run_on_ranks(ranks, _train_on_own_half, halves)):
        expected_loss, expected_gradients, expected_norm = expected[rank // (ranks // 2)]
        assert (loss, norm) == pytest.approx((expected_loss, expected_norm), rel=1e-5)
        assert_near(gradients, expected_gradients, 1e-4)


def _uses_of_the_world(path):
    """Yield the name of each function that names the world group, or leaves a group out."""
    for function in ast.walk(ast.parse(path.read_text())):
        if not isinstance(function, ast.FunctionDef):
            continue
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute) and node.attr == "WORLD":
                yield function.name
            elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("dist."):
                call = ast.unparse(node)
                # Each operation of `batch_isend_irecv` is a `dist.P2POp`, which names its group.
                marks = (
                    "group=",
                    "(stage",
                    ".group)",
                    "local_synchronization",
                    "batch_isend_irecv",
                )
                if not any(mark in call for mark in marks):
                    yield function.name


def test_only_the_worker_and_the_default_group_know_the_world():
    """This covers what only a GPU runs, too."""
    root = Path(nemo_rl.__file__).parent
    uses = {
        (path.name, function)
        for package in ("policy", "parallel", "models", "checkpoint", "hf")
        for path in (root / package).rglob("*.py")
        for function in _uses_of_the_world(path)
        if path.name != "worker.py"
    }
    assert uses == {("mesh.py", "default_group")}


def _gradients_in_both_orders(folder, feature, first):
    if first:
        first()
    settings = axes(activation_checkpointing=True)
    # The rows are of one size, so that one row's experts or masks would fit the other.
    batch = batch_of([(5, 20)] * 4)
    if feature == "replay":
        trainer = make_trainer(folder, dtensor_cfg=settings, router_replay={"enabled": True})
        batch = with_random_experts(batch, routed_layers=1)
    else:
        trainer = lora_trainer(folder, settings, {"dropout": 0.5})
        randomize_adapters(trainer)
    runner = trainer.policy
    micro_batches = own_micro_batches(trainer, batch, 24)[:2]

    def loss(index):
        row = runner.pack(micro_batches[index], index)
        logprobs = runner.forward(row, Sampling()).logprobs
        return weighted_likelihood(logprobs, micro_batches[index]).total

    def take_gradients():
        named = runner.model.named_parameters()
        gradients = [(name, weight.grad) for name, weight in named if weight.requires_grad]
        gradients = full_tensors(trainer, gradients)
        runner.model.zero_grad()
        return gradients

    loss(0).backward()
    loss(1).backward()
    in_turn = take_gradients()
    for total in [loss(0), loss(1)]:
        total.backward()
    return in_turn, take_gradients()


@pytest.mark.parametrize("feature", ["replay", "dropout"])
@pytest.mark.parametrize(("ranks", "first"), [case(2, None, quick=True), case(1, as_on_a_gpu)])
def test_a_block_is_recomputed_for_its_own_row_after_another_rows_forward_pass(
    tmp_path, feature, ranks, first
):
    """A pipeline runs forward 1, forward 2, backward 1 and backward 2."""
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    in_turn, interleaved = run_on_ranks(ranks, _gradients_in_both_orders, folder, feature, first)[0]
    assert all(gradient.any() for gradient in in_turn.values())
    torch.testing.assert_close(interleaved, in_turn, rtol=0, atol=0)


def _replay_the_last_block_alone(folder, batch):
    model, seen = make_trainer(folder).policy.model, []
    block = model.blocks[-1]
    router = block.mlp.gate
    replay_routing([block], {router: model.routers[router]})
    router.register_forward_hook(lambda _, inputs, output: seen.append(output[2]))
    model(model.pack(*batch.samples(), routed_experts=batch.routed_experts()))
    return seen[0]


def test_a_router_replays_its_own_layer_when_the_layers_before_it_are_elsewhere(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_5_moe")
    batch = with_random_experts(batch_of([(1, 32)]), routed_layers=2)
    (chosen,) = run_on_ranks(1, _replay_the_last_block_alone, folder, batch)
    assert chosen.tolist() == batch["routed_experts"][:-1, 1].tolist()
