"""Sensitive weights that a checkpoint holds in float32 are never rounded to bfloat16."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.layers.recurrent import RecurrentMixer
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests.distributed.cases import axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    loss_and_gradients,
    make_trainer,
    open_checkpoint,
    run_on_ranks,
)
from tests.distributed.syncing import synced_weights
from tests.oracle import assert_near, hf_gradients, random_batch

BATCH = random_batch(4, 2, longest=30)
EXACT = {"rtol": 0, "atol": 0}
FP8_GATHER = {"enabled": True, "recipe": "mxfp8", "emulate": True, "param_all_gather": True}


def _seen_and_sent(folder, settings):
    config = PolicyConfig(model_name=str(folder), precision="bfloat16", **settings)
    source = HfCheckpoint.open(
        folder, ModelConfig.read(folder, {}).with_lora(config.dtensor_cfg.lora_cfg, 0)
    )
    trainer, seen = Trainer(config, source, torch.device("cpu"), frozen_models=["reference"]), []

    def note(mixer, inputs, output):
        seen.append({"A_log": mixer.A_log.clone(), "dt_bias": mixer.dt_bias.clone()})

    for model in [runner.model for runner in trainer.runners.values() if hasattr(runner, "model")]:
        mixer = next(module for module in model.modules() if isinstance(module, RecurrentMixer))
        mixer.register_forward_hook(note, prepend=True)
    for name in trainer.runners:
        trainer.logprobs([BATCH], Sampling(), name)
    return seen, synced_weights(trainer)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen3_5_moe", 1, {}),
        ("nemotron_h", 2, {"dtensor_cfg": axes(tp=2)}),
        ("nemotron_h", 2, {"dtensor_cfg": {"lora_cfg": {"enabled": True}, "cpu_offload": True}}),
        case("qwen3_5_moe", 3, {"fp8_cfg": FP8_GATHER}),
    ],
    ids=["one rank", "tp", "lora", "fp8 gather"],
)
def test_the_forward_pass_and_a_sync_have_the_files_values(tmp_path, family, ranks, settings):
    folder = tiny.save_model(tmp_path, family, torch.bfloat16, legacy=family == "nemotron_h")
    exact = tiny.store_sensitive_weights_in_float32(folder)
    by_ending = {name.rpartition(".")[2]: tensor for name, tensor in exact.items()}
    expected = {name: by_ending[name] for name in ("A_log", "dt_bias")}
    from_disk = dict(DiskWeights.of(open_checkpoint(folder), "bfloat16").tensors())
    for seen, sent in run_on_ranks(ranks, _seen_and_sent, folder, settings):
        torch.testing.assert_close(seen, [expected] * 2, **EXACT)
        torch.testing.assert_close({name: sent[name] for name in exact}, exact, **EXACT)
        torch.testing.assert_close(sent, from_disk, **EXACT)
        assert sent["lm_head.weight"].dtype == torch.bfloat16


def _gradients(folder, settings, first):
    if first:
        first()
    trainer = make_trainer(folder, precision="bfloat16", dtensor_cfg=settings)
    return loss_and_gradients(trainer, BATCH, 64)[1]


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "first"),
    [
        ("qwen3_5_text", 2, axes(activation_checkpointing=True), None),
        case("qwen3_5_text", 1, axes(), as_on_a_gpu),
        case("nemotron_h", 2, axes(), as_on_a_gpu),
        case("nemotron_h", 4, axes(tp=2, sp=True, cp=2), None),
    ],
)
def test_their_gradients_are_reduced_with_the_rest(tmp_path, family, ranks, settings, first):
    """Every expert is chosen, or rounding would change some choices."""
    changes = {"num_experts_per_tok": 8} if family in tiny.WITH_EXPERTS else {}
    folder = tiny.save_model(tmp_path, family, torch.bfloat16, **changes)
    tiny.store_sensitive_weights_in_float32(folder)
    gradients = run_on_ranks(ranks, _gradients, folder, settings, first)[0]
    assert_near(gradients, hf_gradients(folder, BATCH)[1], 0.1)
