"""An MTP head learns as it would on transformers' blocks, and changes nothing of the model."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from fixtures import drafted, tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.cli import main
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.policy.trainer import Trainer
from nemo_rl.sampling import Sampling
from tests.distributed.cases import EVERYTHING, axes, case
from tests.distributed.ranks import (
    as_on_a_gpu,
    full_tensors,
    own_micro_batches,
    policy_config,
    run_on_ranks,
    take_steps,
    update,
    whole_state,
)
from tests.distributed.sft_steps import train
from tests.mtp_oracle import HfMtpHead
from tests.oracle import assert_near, weighted_likelihood, with_advantages

EXACT = {"rtol": 0, "atol": 0}
TEMPERATURE = 0.7
TRAINED = "policy.train_mtp_head=true"


def _batch():
    """Three prompts share their first 64 tokens, and the last of them differs in the next one."""
    random = torch.Generator().manual_seed(0)

    def tokens(length):
        return torch.randint(4, tiny.VOCAB, (length,), generator=random)

    start = tokens(64)
    first, other = (torch.cat([start, torch.tensor([token]), tokens(4)]) for token in (4, 5))
    batch = Batch.of([first, first, other, tokens(3)], [*map(tokens, (9, 1, 12, 20))])
    return with_advantages(batch, torch.randn(4, generator=random))


BATCH = _batch()


def _trainer(folder, layout, trains_mtp=True, **settings):
    config = policy_config(
        folder, layout, precision="float32", train_mtp_head=trains_mtp, **settings
    )
    base_model = HfCheckpoint.open(folder, ModelConfig.read(folder, {}).with_head(config, 0))
    return Trainer(config, base_model, torch.device("cpu"), ["reference"])


def _expected(folder):
    model = tiny.hf_model(folder)
    head, total, count = HfMtpHead(folder, model), 0, 0
    for tokens, mask in zip(*BATCH.samples(), strict=True):
        losses = F.cross_entropy(
            head(model, tokens.long()) / TEMPERATURE, tokens[2:].long(), reduction="none"
        )
        is_guessed = mask[1:-1] & mask[2:]
        total, count = total + losses[is_guessed].sum(), count + is_guessed.sum().item()
    total.backward()
    return total.item(), count, {f"mtp.{name}": it.grad for name, it in head.named_parameters()}


def _gradients(folder, layout, first):
    if first:
        first()
    trainer = _trainer(folder, layout)
    assert not any("mtp" in name for name in trainer.runners["reference"].model.state_dict())
    micro_batches = own_micro_batches(trainer, BATCH, 256)
    sampling = Sampling(TEMPERATURE)
    sums = trainer.policy.accumulate_gradients(micro_batches, sampling, weighted_likelihood)
    named = trainer.policy.model.named_parameters()
    return sums, full_tensors(trainer, [(name, it.grad) for name, it in named if "mtp." in name])


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "first"),
    [
        case("qwen3_5_moe", 1, axes(), None, quick=True),
        case("qwen3_5", 2, axes(tp=2), as_on_a_gpu),
        case("qwen3_next", 2, axes(cp=2, ep=2), None),
        case("nemotron_h", 4, EVERYTHING, None),
        case("qwen3_5_moe", 4, axes(pp=2, ep=2, dispatcher="fused", cpu_offload=True), None),
    ],
)
def test_no_layout_changes_the_heads_loss_or_gradient(tmp_path, family, ranks, layout, first):
    folder = drafted.disturb_its_head(drafted.save_model(tmp_path, family))
    total, count, expected = _expected(folder)
    for sums, gradients in run_on_ranks(ranks, _gradients, folder, layout, first):
        assert sums["mtp_targets"] == count
        assert sums["mtp_loss"] == pytest.approx(total, rel=1e-5)
        assert_near(gradients, expected, 1e-4)


def _trained_both_ways(folder, layout):
    """Plain SGD shows the scale of a gradient, and every update here is clipped."""
    sgd, outcomes = {"name": "torch.optim.SGD", "kwargs": {"lr": 1.0}}, []
    for trains_mtp in (False, True):
        trainer = _trainer(folder, layout, trains_mtp, optimizer=sgd, max_grad_norm=0.01)
        before = {name: it.clone() for name, it in whole_state(trainer).items()}
        norm = update(trainer, BATCH).grad_norm
        steps = {name: it - before[name] for name, it in whole_state(trainer).items()}
        outcomes.append((norm, steps))
    return outcomes


@pytest.mark.parametrize(
    ("ranks", "layout", "tied"), [case(1, axes(), True), case(2, axes(pp=2), False)]
)
def test_the_head_is_clipped_apart_and_changes_nothing_else(tmp_path, ranks, layout, tied):
    folder = drafted.save_model(tmp_path, "qwen3_5_text", tie_word_embeddings=tied)
    outcomes = run_on_ranks(ranks, _trained_both_ways, drafted.disturb_its_head(folder), layout)
    (norm, steps), (norm_with_head, steps_with_head) = outcomes[0]
    of_head = [steps_with_head.pop(name) for name in steps_with_head.keys() - steps.keys()]
    assert norm > 0.01 and norm_with_head == pytest.approx(norm, rel=1e-5)
    assert torch.nn.utils.get_total_norm(of_head) == pytest.approx(0.01, rel=1e-2)
    torch.testing.assert_close(steps_with_head, steps, rtol=1e-3, atol=2e-7)


def _train(folder, layout, seeds, resume_from=None, save_to=None):
    trainer = _trainer(folder, layout, optimizer={"kwargs": {"lr": 1e-3, "eps": 1e-4}})
    take_steps(trainer, seeds, resume_from, save_to)
    return whole_state(trainer)


@pytest.mark.parametrize(
    ("family", "tied", "ranks", "layout"),
    [case("qwen3_5_text", True, 2, axes(pp=2)), case("nemotron_h", False, 4, axes(pp=2, ep=2))],
)
def test_a_head_that_pipeline_stages_saved_resumes_with_or_without_them(
    tmp_path, family, tied, ranks, layout
):
    """The last stage holds the head, and a second copy of the embedding."""
    folder = drafted.save_model(tmp_path / "model", family, tie_word_embeddings=tied)
    drafted.disturb_its_head(folder)
    unbroken = run_on_ranks(ranks, _train, folder, layout, [0, 1])[0]
    saved = run_on_ranks(ranks, _train, folder, layout, [0], None, tmp_path)[0]
    assert saved["mtp.join.weight/exp_avg"].any()
    for resumed in run_on_ranks(ranks, _train, folder, layout, [1], tmp_path):
        torch.testing.assert_close(resumed, unbroken, **EXACT)
    on_one_rank = run_on_ranks(1, _train, folder, axes(), [1], tmp_path)[0]
    torch.testing.assert_close(on_one_rank, unbroken, rtol=1e-3, atol=1e-5)


def _export(step, target):
    assert main(["export", str(step), str(target)]) == 0
    return load_file(target / "model.safetensors")


def _head_of(tensors):
    return {name: it for name, it in tensors.items() if name.startswith("mtp.")}


@pytest.mark.slow
def test_a_trained_head_resumes_and_is_exported_also_by_a_later_run(tmp_path, capsys):
    model = drafted.disturb_its_head(drafted.save_model(tmp_path / "model", "nemotron_h"))
    unbroken = train(tmp_path / "unbroken", model, TRAINED)
    train(tmp_path / "run", model, TRAINED, "sft.max_num_steps=1")
    train(tmp_path / "run", model, status=2)
    assert "was trained with policy.train_mtp_head=true" in capsys.readouterr().err
    torch.testing.assert_close(train(tmp_path / "run", model, TRAINED).last, unbroken.last, **EXACT)

    exported = _export(tmp_path / "run/step_2", tmp_path / "export")
    assert exported.keys() == load_file(model / "model.safetensors").keys()
    head = HfMtpHead(tmp_path / "export", tiny.hf_model(tmp_path / "export"))
    torch.testing.assert_close(head.state_dict(prefix="mtp."), _head_of(unbroken.last), **EXACT)
    assert not torch.equal(unbroken.first["mtp.join.weight"], unbroken.last["mtp.join.weight"])

    train(tmp_path / "later", tmp_path / "run/step_2")
    later = _export(tmp_path / "later/step_2", tmp_path / "later-export")
    torch.testing.assert_close(_head_of(later), _head_of(exported), **EXACT)


@pytest.mark.parametrize("family", [case("qwen3_5_moe"), case("qwen3_next"), case("nemotron_h")])
def test_a_random_model_has_the_head_that_its_config_declares(tmp_path, family):
    model = drafted.save_model(tmp_path / "model", family)
    count = sum(it.numel() for it in _head_of(load_file(model / "model.safetensors")).values())
    settings = ("policy.init=random", "data.pack_text=false")
    train(tmp_path / "frozen", model, *settings)
    drawn = _head_of(_export(tmp_path / "frozen/step_2", tmp_path / "export"))
    assert sum(it.numel() for it in drawn.values()) == count

    head = HfMtpHead(tmp_path / "export", tiny.hf_model(tmp_path / "export"))
    assert head.join.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert head.hidden_norm(torch.ones(64)).detach() == pytest.approx(1, abs=1e-4)
    first = _head_of(train(tmp_path / "trained", model, *settings, TRAINED).first)
    torch.testing.assert_close(head.state_dict(prefix="mtp."), first, **EXACT)
