"""Distillation's gradients equal those of plain transformers, however both models are laid out."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.distillation_run import DistillationLossConfig
from nemo_rl.losses.distillation import DistillationLoss
from nemo_rl.models.top_k_heads import CandidateHead, TopKHead
from nemo_rl.policy import model_group
from nemo_rl.policy.trainer import SideModel, Trainer
from nemo_rl.run.teacher import Teacher
from nemo_rl.sampling import Sampling
from tests.distillation_oracle import hf_logits, top_k_kl
from tests.distributed.cases import EVERYTHING, SAVING, axes, case
from tests.distributed.ranks import loss_and_gradients, open_checkpoint, policy_config, run_on_ranks
from tests.oracle import agent_batch, assert_near

BATCH = agent_batch(2, calls=3)
K, TEMPERATURE = 20, 0.7  # With a TP of 4, one rank has fewer than K rows, and some are padding.
ALL_AXES = axes(pp=2, tp=2, sp=True, cp=2, ep=2, **SAVING)
LAYOUTS = {
    "tp2 from pp2": (2, axes(tp=2), axes(pp=2)),
    "tp2 sp cp2 ep2 from tp4": (4, EVERYTHING, axes(tp=4)),
    "tp4 from tp2 sp cp2 ep2": (4, axes(tp=4), EVERYTHING),
    "fsdp2 pp2 from fsdp4": (4, axes(pp=2), axes()),
    "all axes from fsdp4 cp2": (8, ALL_AXES, axes(cp=2)),
    "all axes in both": (8, ALL_AXES, ALL_AXES),
}


class _OneOfTheWorkers:
    """Every rank runs the controller's code, and makes only the call that is meant for itself."""

    def __init__(self, trainer, rank):
        self.trainer, self.is_own = trainer, rank == torch.distributed.get_rank()

    def call(self, method, *arguments):
        return method(self.trainer, *arguments) if self.is_own else None


def _gradients(folders, layouts, zero_outside_topk):
    own, other = (
        policy_config(
            folder,
            layout,
            precision="float32",
            logprob_chunk_size=7,
            max_total_sequence_length=size,
        )
        for folder, layout, size in zip(folders, layouts, (512, 100), strict=True)
    )
    trainer = Trainer(
        own,
        open_checkpoint(folders[0]),
        torch.device("cpu"),
        side_models={"teacher": SideModel(other, open_checkpoint(folders[1]))},
        heads={"policy": CandidateHead(), "teacher": TopKHead(K, tiny.VOCAB)},
    )
    world = trainer.policy.model.mesh.all_stages
    model_group.results = lambda calls: world.gather_objects(calls[world.rank])
    workers = [_OneOfTheWorkers(trainer, rank) for rank in range(world.size)]
    teacher = model_group.ModelGroup("teacher", other, workers)
    teacher.size_micro_batches(open_checkpoint(folders[1]).config, on_gpus=False)
    batch = Teacher(teacher, tiny.VOCAB + 20, TEMPERATURE).with_top_k(BATCH)

    settings = DistillationLossConfig(mixed_kl_weight=0.3, zero_outside_topk=zero_outside_topk)
    segments = trainer.policy.model.pack(*batch.select([0, 1]).samples()).segments
    shares_prefix = sum(segments.key_lengths) > sum(segments.query_lengths)
    sampling, loss_fn = Sampling(TEMPERATURE), DistillationLoss(settings)
    loss, gradients, _ = loss_and_gradients(trainer, batch, 400, sampling, loss_fn)
    return loss, gradients, shares_prefix, batch["teacher_logprobs"]


@pytest.mark.parametrize(
    ("student", "teacher", "layout", "zero_outside_topk"),
    [
        case("llama", "gemma3_text", "tp2 from pp2", None, quick=True),
        case("qwen3_5_moe", "nemotron_h", "tp2 sp cp2 ep2 from tp4", False),
        case("nemotron_h", "gemma3_text", "tp2 sp cp2 ep2 from tp4", True),
        case("gemma3_text", "qwen3_5_moe", "tp4 from tp2 sp cp2 ep2", True),
        case("gemma3_text", "llama", "fsdp2 pp2 from fsdp4", False),
        case("qwen3_5_moe", "gemma3_text", "all axes from fsdp4 cp2", True),
        case("nemotron_h", "qwen3_5_moe", "all axes in both", False),
        case("qwen3_5_moe", "nemotron_h", "all axes in both", None),
    ],
)
def test_no_layout_changes_a_gradient(tmp_path, student, teacher, layout, zero_outside_topk):
    """The teacher has 20 more ids than the student, which it must never choose."""
    folders = (
        tiny.save_model(tmp_path / "student", student),
        tiny.save_model(tmp_path / "teacher", teacher, seed=1, vocab_size=tiny.VOCAB + 20),
    )
    ranks, *layouts = LAYOUTS[layout]
    layouts = [
        settings if family in tiny.WITH_EXPERTS else settings | {"expert_parallel_size": 1}
        for settings, family in zip(layouts, (student, teacher), strict=True)
    ]
    models = [tiny.hf_model(folder) for folder in folders]
    logits = [hf_logits(model, BATCH, TEMPERATURE) for model in models]
    expected_loss = top_k_kl(*logits, K, 0.3, zero_outside_topk)
    expected_loss.backward()
    expected = tiny.text_tensors((name, it.grad) for name, it in models[0].named_parameters())

    outcomes = run_on_ranks(ranks, _gradients, folders, layouts, zero_outside_topk)
    of_targets = logits[1].log_softmax(1)[range(BATCH.num_targets), BATCH.tokens[BATCH.loss_mask]]
    for loss, gradients, shares_prefix, teacher_logprobs in outcomes:
        torch.testing.assert_close(teacher_logprobs, of_targets, atol=1e-4, rtol=0)
        assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
        assert_near(gradients, expected, 1e-4)
        assert shares_prefix
