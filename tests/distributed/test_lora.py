"""Adapters against peft: their gradients, the reference, syncs, checkpoints and exports."""

import shutil

import pytest
import torch
from torch.distributed.tensor import DTensor

from fixtures import tiny
from nemo_rl.checkpoint.description import describe_base_model
from nemo_rl.checkpoint.export import export, export_adapter
from nemo_rl.checkpoint.store import TrainingInfo, write_training_info
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.policy.runner import WithoutAdapters
from nemo_rl.sampling import Sampling
from tests import graphs_on_cpu, te_on_cpu
from tests.distributed.cases import ASYNC_TP, LAYOUTS, SAVING, SCOPES, TE, axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    full_tensors,
    lora_trainer,
    own_micro_batches,
    randomize_adapters,
    run_on_ranks,
    trained_parameters,
    update,
)
from tests.distributed.syncing import synced_weights
from tests.image_batches import batch_of_rows
from tests.oracle import (
    assert_near,
    hf_inputs,
    hf_logprobs,
    random_batch,
    weighted_likelihood,
)
from tests.peft_oracle import load_adapter, peft_gradients, with_peft

BATCH = random_batch(4, 3, longest=40)
FAMILIES = (
    "gemma3",
    "qwen3_5_moe",
    "qwen3_next",
    "nemotron_h",
    "glm4_moe",
    "gpt_oss",
    "deepseek_v3",
    "gemma4",
)
EVERYTHING = axes(tp=2, sp=True, cp=2, ep=2, **SAVING)
WITH_EXPERTS = ["all-linear", "experts"]


def loss_and_gradients(trainer, batch=BATCH):
    micro_batches = own_micro_batches(trainer, batch, 160)
    sums = trainer.policy.accumulate_gradients(micro_batches, Sampling(), weighted_likelihood)
    named, weight = trainer.policy.model.named_parameters(), sums["weight"]
    gradients = full_tensors(
        trainer,
        ((n, parameter.grad / weight) for n, parameter in named if parameter.grad is not None),
    )
    return sums["total"] / weight, gradients, weight


def _outcome(folder, batch, first, settings):
    if first:
        first()
    trainer = lora_trainer(folder, **settings)
    adapters = randomize_adapters(trainer)
    # Compiled code and graphs must see the adapters go off, and come on again.
    logprobs = [trainer.logprobs([batch], Sampling(), name) for name in trainer.runners]
    of_last_stage = trainer.policy.model.mesh.pp.gather_objects(logprobs)[-1]
    policy, reference = (of_model.sampled for of_model in of_last_stage)
    loss, gradients, weight = loss_and_gradients(trainer, batch)
    return adapters, policy, reference, loss, gradients, trainer.policy.apply_gradients(weight)


def assert_equal_to_peft(folder, ranks, first=None, batch=BATCH, inputs=None, **settings):
    """Returns the names of the adapters' weights."""
    outcomes = run_on_ranks(ranks, _outcome, folder, batch, first, settings)
    adapters = outcomes[0][0]
    expected_loss, expected = peft_gradients(folder, adapters, batch, inputs)
    expected_norm = torch.nn.utils.get_total_norm(expected.values()).item()
    base = hf_logprobs(tiny.hf_model(folder), batch, inputs).detach()
    for _, policy, reference, loss, gradients, norm in outcomes:
        assert loss == pytest.approx(expected_loss, rel=1e-4)
        assert_near(gradients, expected, 1e-4)
        assert norm == pytest.approx(expected_norm, rel=1e-4)
        torch.testing.assert_close(reference, base, rtol=0, atol=1e-4)
        assert (policy - base).abs().max() > 0.01
    return list(adapters)


QUICK = ("nemotron_h", "everything")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, quick=(family, layout) == QUICK)
        for family in FAMILIES
        for layout in (
            *("one rank", "hsdp2x2", "checkpointed", "tp4 above the kv heads", "tp2 sp", "cp2"),
            *("tp2 ep2 without sp", "pp2", "everything", "async tp4 above the kv heads"),
            *(["ep4 fused"] if family in tiny.WITH_EXPERTS else []),
        )
    ],
)
def test_no_layout_changes_an_adapters_gradient_or_the_reference(tmp_path, family, layout):
    ranks, layout = LAYOUTS.get(layout, (4, EVERYTHING))
    lora = {"target_modules": ["*"]}
    assert_equal_to_peft(tiny.save_model(tmp_path, family), ranks, layout=layout, lora=lora)


@pytest.mark.parametrize(
    ("family", "layout", "targets", "first"),
    [
        case("qwen3_moe", "one rank", ["experts.down_proj"], None, quick=True),
        case("qwen3_5_moe", "ep4 fused", ["experts"], None),
        case("nemotron_h", "everything", WITH_EXPERTS, None),
        case("nemotron_h", "ep2", ["layers.4.*.experts"], as_on_a_gpu),
        case("glm4_moe", "fsdp3", WITH_EXPERTS, None),
        case("gpt_oss", "tp2 ep2 without sp", WITH_EXPERTS, None),
        case("mixtral", "pp2", ["experts"], None),
    ],
)
def test_nor_that_of_the_routed_experts_adapters(tmp_path, family, layout, targets, first):
    ranks, layout = LAYOUTS.get(layout, (4, EVERYTHING))
    folder, lora = tiny.save_model(tmp_path, family), {"target_modules": targets}
    names = assert_equal_to_peft(folder, ranks, first, layout=layout, lora=lora)
    assert any(".experts.adapters." in name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("llama", "o_proj"),
        ("qwen3_5_moe", "in_proj_a"),
        ("qwen3_5_moe", "in_proj_z"),
        ("qwen3_5_moe", "layers.1.*.v_proj"),
        ("nemotron_h", "shared_experts.down_proj"),
    ],
)
def test_nor_when_the_layers_before_the_first_adapter_need_no_gradient(tmp_path, family, target):
    lora = {"target_modules": [target]}
    assert_equal_to_peft(tiny.save_model(tmp_path, family), 4, layout=EVERYTHING, lora=lora)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["o_proj", "k_proj", "layers.1.*.up_proj"])
def test_nor_when_async_tp_joins_adapted_layers_with_frozen_ones(model_folder, target):
    assert_equal_to_peft(model_folder, 2, layout=ASYNC_TP, lora={"target_modules": [target]})


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        case("llama", 1, {}),
        case("llama", 2, ASYNC_TP),
        case("llama", 2, axes(tp=2)),
        case("nemotron_h", 4, EVERYTHING),
    ],
)
def test_compiled_blocks_that_differ_only_in_their_adapters_are_told_apart(
    tmp_path, family, ranks, layout
):
    deep = {"num_hidden_layers": 3} if family == "llama" else {}
    folder, lora = tiny.save_model(tmp_path, family, **deep), {"exclude_modules": ["layers.1.*"]}
    names = assert_equal_to_peft(folder, ranks, as_on_a_gpu, layout=layout, lora=lora)
    assert not any(".layers.1." in name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "settings"),
    [
        (te_on_cpu.install, {"backend": TE, "fp8_cfg": {"enabled": True}}),
        (graphs_on_cpu.install, {"cuda_graph_scope": SCOPES}),
    ],
    ids=["te", "graphs"],
)
def test_other_kernels_change_no_gradient(tmp_path, first, settings):
    layout = axes(tp=2, sp=True, ep=2, activation_checkpointing=True)
    folder = tiny.save_model(tmp_path, "qwen3_moe")
    assert_equal_to_peft(folder, 2, first, layout=layout, **settings)


@pytest.mark.slow
def test_nor_does_one_graph_for_each_block(tmp_path):
    folder, first = tiny.save_model(tmp_path, "qwen3_moe"), graphs_on_cpu.install_with_experts
    assert_equal_to_peft(folder, 1, first, cuda_graph_scope=SCOPES)


@pytest.mark.slow
def test_graphs_under_cp_may_return_keys_that_need_no_gradient(tmp_path):
    settings = {"lora": {"target_modules": ["q_proj", "o_proj"]}, "cuda_graph_scope": ["attn"]}
    folder = tiny.save_model(tmp_path, "qwen3")
    assert_equal_to_peft(folder, 2, graphs_on_cpu.install, layout=axes(cp=2), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_frozen_tower_shows_images_to_the_adapters(tmp_path, family):
    folder = tiny.save_model(tmp_path / "model", family, images=True)
    rows = tiny.image_rows(tmp_path, 6)
    batch, inputs = batch_of_rows(folder, tmp_path, rows), hf_inputs(folder, tmp_path, rows)
    assert_equal_to_peft(folder, 2, None, batch, inputs, layout=axes(tp=2, sp=True), images=True)


def _in_bfloat16(folder, layout, settings):
    trainer = lora_trainer(folder, layout, dtype="bfloat16", **settings)
    dtypes = {(weight.requires_grad, weight.dtype) for weight in trainer.policy.model.parameters()}
    assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}
    assert isinstance(trainer.runners["reference"], WithoutAdapters)
    adapters, path, seen = randomize_adapters(trainer), "model.layers.0.mlp.up_proj.adapter", []
    adapter = trainer.policy.model.get_submodule(path)
    adapter.register_forward_pre_hook(lambda module, _: seen.append(module.down.clone()))
    first, last, sharded = trainer.policy.model.blocks[0], trainer.policy.model.blocks[-1], []
    last.register_forward_pre_hook(lambda *_: sharded.extend(first.parameters()))
    gradients = loss_and_gradients(trainer)[1]
    assert {type(weight) for weight in sharded} == {DTensor}, "a block's gathered copy is freed"
    assert torch.equal(seen[0], adapters[f"{path}.down"].bfloat16()), "never gathered in FP8"
    return adapters, gradients


FP8_GATHER = {
    "fp8_cfg": {"enabled": True, "recipe": "mxfp8", "emulate": True, "param_all_gather": True}
}


@pytest.mark.parametrize(
    ("ranks", "layout", "settings", "tolerance"),
    [
        case(1, {}, {}, 0.05, quick=True),
        case(4, axes(tp=2), {}, 0.05),
        case(2, {}, FP8_GATHER, 0.3),
    ],
)
def test_one_base_is_held_in_the_compute_dtype(model_folder, ranks, layout, settings, tolerance):
    adapters, gradients = run_on_ranks(ranks, _in_bfloat16, model_folder, layout, settings)[0]
    assert_near(gradients, peft_gradients(model_folder, adapters, BATCH)[1], tolerance)


def _experts_on_a_gpus_paths(folder):
    as_on_a_gpu()
    trainer = lora_trainer(folder, axes(ep=2), {"target_modules": ["experts"]}, dtype="bfloat16")
    return randomize_adapters(trainer), loss_and_gradients(trainer)[1]


@pytest.mark.slow
def test_the_grouped_matmul_takes_adapters_of_an_unaligned_rank(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts_per_tok=8)
    adapters, gradients = run_on_ranks(2, _experts_on_a_gpus_paths, folder)[0]
    assert_near(gradients, peft_gradients(folder, adapters, BATCH)[1], 0.05)


def _new_adapters(folder, layout, seeds):
    trainers = (lora_trainer(folder, layout, seed=seed) for seed in seeds)
    return [full_tensors(trainer, trained_parameters(trainer).items()) for trainer in trainers]


@pytest.mark.slow
def test_new_adapters_change_nothing_and_depend_only_on_the_seed(model_folder):
    first, other = run_on_ranks(1, _new_adapters, model_folder, {}, [0, 1])[0]
    assert_near(run_on_ranks(4, _new_adapters, model_folder, axes(tp=2), [0])[0][0], first, 0)
    for name, weight in first.items():
        if name.endswith(".up"):
            assert not weight.any()
        else:
            assert (
                0.9 < weight.abs().max() * weight.shape[1] ** 0.5 <= 1
                and weight.min() < 0 < weight.max()
            )
            assert not torch.equal(weight, other[name])


def _train_and_save(folder, step, lora, size):
    trainer = lora_trainer(folder, axes(tp=2, ep=2), lora)
    randomize_adapters(trainer, size)
    update(trainer, BATCH)
    trainer.save(step / "policy", with_optimizer=False)
    sent = synced_weights(trainer)
    return (
        full_tensors(trainer, trained_parameters(trainer).items()),
        sent,
        trainer.policy.base_model,
    )


def save_step(folder, step, lora=None, size=0.1):
    """Returns the adapters, and what a generator would be sent."""
    adapters, sent, source = run_on_ranks(2, _train_and_save, folder, step, lora, size)[0]
    describe_base_model(source, step / "policy")
    tiny.tokenizer().save_pretrained(step / "policy/tokenizer")
    (step / "config.yaml").write_text(f"policy: {{model_name: {folder}}}")
    write_training_info(
        step,
        TrainingInfo(
            step=1,
            epoch=0,
            prompts_drawn=0,
            model_fingerprint=source.fingerprint,
            data_fingerprint="",
            tokens_that_fit=None,
            metrics={},
        ),
    )
    return adapters, sent


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *(case(it, [], quick=it == "qwen3_5_moe", id=it) for it in tiny.FAMILIES),
        *(case(it, WITH_EXPERTS, id=f"{it}-experts") for it in tiny.WITH_EXPERTS),
        case("qwen3_moe", ["experts.gate_up_proj"], id="only-experts"),
    ],
)
def test_a_sync_and_both_exports_are_the_model_that_was_trained(tmp_path, family, targets):
    folder, step = (
        tiny.save_model(tmp_path / "model", family, shard_size="200KB"),
        tmp_path / "step",
    )
    adapters, sent = save_step(folder, step, {"target_modules": targets})
    export(step, tmp_path / "merged")
    export_adapter(step, tmp_path / "adapter")

    expected = hf_logprobs(with_peft(folder, adapters)[0], BATCH)
    assert (expected - hf_logprobs(tiny.hf_model(folder), BATCH)).abs().max() > 0.01
    merged = tiny.hf_model(tmp_path / "merged")
    for model in (merged, load_adapter(folder, tmp_path / "adapter")):
        torch.testing.assert_close(hf_logprobs(model, BATCH), expected, rtol=0, atol=1e-4)
    weights = tiny.text_tensors(merged.state_dict().items())
    places = HfCheckpoint.open(folder, ModelConfig.read(folder, {})).engine_names
    assert not any("adapter" in name for name in sent)
    for name, place in places.items():
        torch.testing.assert_close(sent[name], place.of(weights[place.weight]))


@pytest.mark.slow
def test_an_export_that_would_be_wrong_or_unreadable_is_refused(tmp_path):
    folder, step = tiny.save_model(tmp_path / "model", "nemotron_h"), tmp_path / "step"
    save_step(folder, step, {"target_modules": ["out_proj"]})
    with pytest.raises(UserError, match="peft refuses an adapter on the out_proj"):
        export_adapter(step, tmp_path / "out")
    tiny.save_model(folder, "nemotron_h", seed=1)
    with pytest.raises(UserError, match="is no longer in"):
        export(step, tmp_path / "out")
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="is no longer in"):
        export(step, tmp_path / "out")


def _under_dropout(folder, layout, first):
    """The loss, and its slope along the gradient, by backward pass and by finite differences."""
    if first:
        first()
    trainer = lora_trainer(folder, layout, {"dropout": 0.5})
    adapters = randomize_adapters(trainer)
    evaluated = trainer.logprobs([BATCH], Sampling()).sampled
    loss, gradients, _ = loss_and_gradients(trainer)
    norm, moved = torch.nn.utils.get_total_norm(gradients.values()), []
    for step in (0.01, -0.01):
        for name, held in trainer.policy.model.local_shards().items():
            if name in adapters and (overlap := held.overlap((0, 0), held.full_shape)):
                overlap[0].copy_((adapters[name] + step * gradients[name] / norm)[overlap[1]])
        moved.append(loss_and_gradients(trainer)[0])
    return adapters, evaluated, loss, norm.item(), (moved[0] - moved[1]) / 0.02


@pytest.mark.parametrize(
    ("first", "is_async"),
    [case(None, False, quick=True), case(as_on_a_gpu, False), case(None, True)],
)
def test_a_block_that_is_computed_again_drops_the_same_inputs(model_folder, first, is_async):
    layout = axes(tp=2, sp=True, activation_checkpointing=True, async_tensor_parallel=is_async)
    outcome = run_on_ranks(2, _under_dropout, model_folder, layout, first)[0]
    adapters, evaluated, loss, norm, slope = outcome
    assert slope == pytest.approx(norm, rel=0.01)
    assert loss != pytest.approx(peft_gradients(model_folder, adapters, BATCH)[0], rel=1e-4)
    undropped = hf_logprobs(with_peft(model_folder, adapters)[0], BATCH)
    torch.testing.assert_close(evaluated, undropped, rtol=0, atol=1e-4)


def _dropped_ones(folder):
    """What an adapter makes of ones, after each of two updates."""
    trainer, seen = lora_trainer(folder, lora={"dropout": 0.25}), []
    for _ in range(2):
        update(trainer, BATCH)
        adapter = trainer.policy.model.get_submodule("model.layers.0.mlp.up_proj.adapter")
        seen.append(adapter._dropped(torch.ones(500, 64)))
    return seen


def test_dropout_drops_its_share_anew_in_each_update_and_keeps_the_mean(model_folder):
    first, second = run_on_ranks(1, _dropped_ones, model_folder)[0]
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert not torch.equal(first, second)
