"""Muon on shards takes the steps of torch's Muon on whole matrices, under every layout."""

import zlib
from collections import Counter

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.parallel import whole_matrices
from nemo_rl.parallel.shards import local
from nemo_rl.policy.memory_estimate import RankParameterCounts, persistent_bytes
from nemo_rl.policy.trainer import Trainer
from tests.distributed.cases import EVERYTHING, axes, case
from tests.distributed.ranks import (
    full_tensors,
    lora_trainer,
    make_trainer,
    run_on_ranks,
    trained_parameters,
    update,
    whole_state,
)
from tests.muon_oracle import SETTINGS, Reference
from tests.oracle import assert_near, hf_gradients, random_batch

HALVING = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}}
STEPS = 3
# The updates are rounded to bfloat16 once more than torch's, when they are scaled.
TOLERANCE = 5e-3


def build(folder, layout, kind="plain", **kwargs):
    whole_matrices.ROUND_ELEMENTS = 20_000  # This takes several rounds, and one matrix exceeds it.
    settings = {"optimizer": {"name": "muon", "kwargs": SETTINGS | kwargs}, "scheduler": HALVING}
    if kind == "lora":
        return lora_trainer(folder, layout, **settings)
    if kind == "tower":
        model = HfCheckpoint.open(folder, ModelConfig.read(folder, {}).with_tower(frozen=False))
        config = PolicyConfig(model_name="any", precision="float32", dtensor_cfg=layout, **settings)
        return Trainer(config, model, torch.device("cpu"))
    return make_trainer(folder, dtensor_cfg=layout, max_grad_norm=None, **settings)


def gradient_of(name, shape, step):
    """The rows differ in scale, so that a wrong grouping of them shows. One expert has none."""
    random = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    gradient = torch.randn(shape, generator=random) * torch.rand((*shape[:-1], 1), generator=random)
    return gradient.index_fill(0, torch.tensor(0), 0) if ".experts." in name else gradient


def is_unused(name, step):
    return step == 1 and ".layers.1." in name


def _steps(folder, layout, kind, kwargs, steps, load=None, save=None):
    trainer = build(folder, layout, kind, **kwargs)
    runner, weights = trainer.policy, trained_parameters(trainer)
    if load:
        trainer.resume(load, steps[0])
    history = [full_tensors(trainer, weights.items())]
    for step in steps:
        for name, weight in weights.items():
            weight.grad = None if is_unused(name, step) else torch.zeros_like(weight)
            if weight.grad is not None:
                shard = runner.model.shard_specs[name].local_shard(weight.grad)
                if overlap := shard.overlap([0] * weight.ndim, shard.full_shape):
                    overlap[0].copy_(gradient_of(name, shard.full_shape, step)[overlap[1]])
        runner.optimizer.step()
        trainer.finish_step()
        history.append(full_tensors(trainer, weights.items()))
    if save:
        trainer.save(save, with_optimizer=True)
    state = [it for entries in runner.optimizer.state.values() for it in entries.values()]
    state_bytes = sum(local(tensor).nbytes for tensor in state if tensor.ndim)
    planned = persistent_bytes(RankParameterCounts.of(runner.model), trainer.config, False)
    assert planned.optimizer == state_bytes
    return history, [job for plan in runner.optimizer.rounds for job in plan.jobs]


def assert_follows_torch(history, **kwargs):
    """Compare each step's change of each weight, and of each expert on its own."""
    reference, before = Reference(history[0], **kwargs), history[0]
    for step in range(STEPS):
        gradients = {
            name: gradient_of(name, weight.shape, step)
            for name, weight in before.items()
            if not is_unused(name, step)
        }
        after = reference.step(gradients, rate=0.5**step)
        assert_near(changes(*history[step : step + 2]), changes(before, after), TOLERANCE)
        before = after


def changes(before, after):
    return {
        f"{name} {expert}": change
        for name, weight in after.items()
        for expert, change in enumerate(
            weight - before[name] if ".experts." in name else [weight - before[name]]
        )
    }


ORIGINAL = {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.5, "ns_steps": 3}


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "kind", "kwargs"),
    [
        case("qwen3_5_moe", 2, axes(tp=2, ep=2), "plain", {}, quick=True, id="tp2 ep2"),
        case("qwen3_next", 2, axes(ep=2), "plain", {}, id="fused by key head"),
        case("gpt_oss", 2, axes(), "plain", ORIGINAL, id="gpt_oss's transposed experts"),
        case("deepseek_v3", 2, axes(tp=2), "plain", {}, id="deepseek_v3's latents"),
        case("nemotron_h", 1, axes(), "plain", {}, id="one rank"),
        case("nemotron_h", 3, axes(), "plain", ORIGINAL, id="uneven fsdp"),
        case("phi3", 2, axes(cpu_offload=True), "plain", {}, id="fused qkv and gate_up"),
        case("qwen3_moe", 4, axes(replicas=2), "plain", {}, id="hsdp"),
        case("gemma3_text", 4, axes(tp=4), "plain", {}, id="tp above the kv heads"),
        case("qwen3_moe", 8, axes(ep=8), "plain", {}, id="one expert on a rank"),
        case("qwen3_5_moe", 8, axes(replicas=2, tp=2, sp=True, ep=2), "plain", {}, id="hsdp tp ep"),
        case("nemotron_h", 8, EVERYTHING | {"pipeline_parallel_size": 2}, "plain", {}, id="all"),
        case("llama", 4, axes(pp=2, tp=2), "plain", {}, id="tied stages"),
        case("qwen3_5_moe", 4, axes(tp=2, ep=2), "lora", {}, id="lora"),
        case("qwen3_5", 2, axes(tp=2), "tower", {}, id="qwen's tower"),
        case("gemma3", 2, axes(), "tower", {}, id="gemma's tower"),
    ],
)
def test_the_steps_are_torchs(tmp_path, family, ranks, layout, kind, kwargs):
    folder = tiny.save_model(tmp_path, family, **({"images": True} if kind == "tower" else {}))
    outcomes = run_on_ranks(ranks, _steps, folder, layout, kind, kwargs, range(STEPS))
    (history, *others), jobs = zip(*outcomes, strict=True)
    assert_follows_torch(history, **kwargs)
    for other in others:
        torch.testing.assert_close(other, history, rtol=0, atol=0)

    owned = Counter()
    for job in (job for of_rank in jobs for job in of_rank):
        owned[job.name] += job.box.size
    assert owned == {name: history[0][name].numel() for name in owned}, "each is done once"
    if layout["pipeline_parallel_size"] == 1:
        costs = [sum(job.cost for job in of_rank) for of_rank in jobs]
        assert max(costs) < 1.5 * sum(costs) / ranks


@pytest.mark.slow
def test_experts_whose_rows_are_sharded_are_gathered(tmp_path):
    """FSDP shards 2 experts by rows over 4 ranks."""
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts=2)
    assert_follows_torch(run_on_ranks(4, _steps, folder, axes(), "plain", {}, range(STEPS))[0][0])


@pytest.mark.slow
def test_it_resumes_under_another_layout(tmp_path):
    folder, saved = tiny.save_model(tmp_path / "model", "qwen3_5_moe"), tmp_path / "saved"
    first = run_on_ranks(4, _steps, folder, axes(tp=2, ep=4), "plain", {}, [0], None, saved)
    second = run_on_ranks(4, _steps, folder, axes(pp=2), "plain", {}, [1, 2], saved)
    assert_follows_torch(first[0][0] + second[0][0][1:])


def _trained(folder, layout, batch):
    trainer = build(folder, layout, ns_steps=1)
    before = whole_state(trainer)
    assert update(trainer, batch).lr == SETTINGS["lr"]
    return before, whole_state(trainer)


@pytest.mark.slow
def test_an_update_follows_transformers_gradient_and_torchs_muon(tmp_path):
    """More iterations would magnify the rounding in a gradient of low rank, such as an expert's."""
    folder, batch = tiny.save_model(tmp_path, "qwen3_moe"), random_batch(8, 4, longest=30)
    _, gradients = hf_gradients(folder, batch)
    before, after = run_on_ranks(4, _trained, folder, EVERYTHING, batch)[0]
    expected = Reference(before, ns_steps=1).step(gradients)
    after = {name: after[name] for name in before}
    assert_near(changes(before, after), changes(before, expected), 1e-2)
