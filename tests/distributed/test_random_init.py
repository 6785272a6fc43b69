"""A random model under every layout, and its export."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.checkpoint.export import export_model
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.hf import random_init
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.random_init import RandomInitCheckpoint
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.models import random_tensors
from nemo_rl.policy.trainer import Trainer
from tests.distributed.cases import axes, case
from tests.distributed.ranks import open_checkpoint, run_on_ranks, update
from tests.distributed.syncing import as_stored, synced_weights


def _draw(folder):
    return RandomInitCheckpoint.draw(folder, ModelConfig.read(folder, {}), seed=3)


def _build_and_export(folder, layouts, target):
    """What a generator would be sent under each layout, and whether the reference is the same."""
    random_tensors._CHUNK, random_init._FILE_BYTES = 1000, 100_000
    source, outcomes = _draw(folder), []
    for settings in layouts:
        config = PolicyConfig(model_name=str(folder), precision="float32", dtensor_cfg=settings)
        trainer = Trainer(config, source, torch.device("cpu"), frozen_models=["reference"])
        held, reference = (
            trainer.policy.model.local_shards(),
            trainer.runners["reference"].model.local_shards(),
        )
        is_same = all(
            torch.equal(shard.values, held[name].values) for name, shard in reference.items()
        )
        outcomes.append((synced_weights(trainer), is_same))
    export_model(trainer.policy.model, source, target)
    return outcomes if dist.get_rank() == 0 else [(None, same) for _, same in outcomes]


@pytest.mark.parametrize(
    "family",
    [case(family, quick=family == "qwen3_5_moe") for family in tiny.FAMILIES],
)
def test_every_layout_gives_the_same_bits_and_the_export_loads(tmp_path, monkeypatch, family):
    folder, target = tmp_path / "config", tmp_path / "export"
    tiny.model_config(family).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    monkeypatch.setattr(random_tensors, "_CHUNK", 1000)
    source = _draw(folder)
    expected = {name: source.get_tensor(name) for name in source.tensors}

    ep = 2 if family in tiny.WITH_EXPERTS else 1
    layouts = [axes(), axes(tp=4, sp=True, ep=ep * ep), axes(tp=2, ep=ep, replicas=2)]
    outcomes = run_on_ranks(4, _build_and_export, folder, layouts, target)
    assert all(is_same for rank in outcomes for _, is_same in rank)
    # A run without images sends no vision tower, which only the export holds.
    text_model = {name: tensor for name, tensor in expected.items() if name not in source.towers}
    for sent, _ in outcomes[0]:
        torch.testing.assert_close(
            as_stored(sent, family), tiny.as_sent(family, text_model), rtol=0, atol=0
        )

    shutil.rmtree(folder)
    files = [*map(load_file, target.glob("*.safetensors"))]
    exported = {name: tensor for file in files for name, tensor in file.items()}
    assert len(files) > 1 and open_checkpoint(target).tensors.keys() == expected.keys()
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    model = tiny.hf_model(target)
    assert model.config.architectures == [type(model).__name__]
    loaded = {*model.state_dict(keep_vars=True).values()}
    totals = [
        sum(tensor.double().abs().sum().item() for tensor in x) for x in (loaded, expected.values())
    ]
    assert totals[0] == pytest.approx(totals[1], rel=1e-12)


def _gradient_norm(folder, tokens):
    config = PolicyConfig(model_name=str(folder), precision="float32")
    trainer = Trainer(config, _draw(folder), torch.device("cpu"))
    return update(trainer, Batch.of([tokens[:1]], [tokens[1:]]), cross_entropy_loss).grad_norm


def test_a_deep_model_learns_from_a_sample_that_begins_with_the_padding_token(tmp_path):
    """Packed text is cut anywhere, and many models pad with EOS."""
    tiny.model_config("llama", num_hidden_layers=32, pad_token_id=2).save_pretrained(tmp_path)
    assert run_on_ranks(1, _gradient_norm, tmp_path, torch.arange(2, 12))[0] < 1000
