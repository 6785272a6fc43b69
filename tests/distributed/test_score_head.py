"""A score head's gradients under every axis equal those of plain transformers."""

import pytest
import torch
import torch.nn.functional as F

from fixtures import tiny
from nemo_rl.batch.packing import pack
from nemo_rl.data.preferences import Pair, to_scored_batch
from nemo_rl.data.sft import Example
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.losses.pairs import reward_model_loss
from nemo_rl.policy.trainer import Trainer
from tests.distributed.cases import LAYOUTS, case
from tests.distributed.ranks import full_tensors, loss_and_gradients, policy_config, run_on_ranks
from tests.oracle import assert_near, pair_batch
from tests.reward_models import hf_classifier, save_reward_model

TOKENS, MASKS = pair_batch(7).samples()
SAMPLES = [tokens.long() for tokens in TOKENS]
SAMPLES[2][-2:] = tiny.PAD  # As when the pad token is also the one that ends a reply.
EXAMPLES = [Example(ids.numpy(), mask.numpy()) for ids, mask in zip(SAMPLES, MASKS, strict=True)]
PAIRS = to_scored_batch([*map(Pair, EXAMPLES[::2], EXAMPLES[1::2])], tiny.PAD)
ALL_AXES = "pp2 tp2 sp cp2 ep2"


def _trainer(folder, layout):
    model = ModelConfig.read(folder, {}).with_score_head(seed=0)
    if not model.dimensions.experts:
        layout = layout | {"expert_parallel_size": 1}
    config = policy_config(folder, layout, precision="float32")
    return Trainer(config, HfCheckpoint.open(folder, model), torch.device("cpu"))


def _head(trainer):
    weights = trainer.policy.model.named_parameters()
    return full_tensors(trainer, (it for it in weights if it[0] == "score.weight"))["score.weight"]


def _gradients(folder, layout, batch, loss_fn):
    trainer = _trainer(folder, layout)
    return _head(trainer), *loss_and_gradients(trainer, batch, 200, loss_fn=loss_fn)


def _assert_matches(outcome, loss, weights):
    loss.backward()
    expected = {name: weight.grad for name, weight in weights.items()}
    assert outcome[1] == pytest.approx(loss.item(), rel=1e-5)
    assert_near(outcome[2], expected, 1e-4)
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    assert outcome[3] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case("qwen3_moe", "tp2 sp cp2 ep2"),
        case("qwen3_moe", ALL_AXES),
        case("qwen3_moe", "fsdp2 tp2 cp2 ep2 without sp"),
        case("gemma3_text", ALL_AXES),
        case("gemma3_text", "hsdp2x2"),
        case("qwen3_5_text", "fsdp2 tp2 sp cp2 ep2 saving"),
    ],
)
def test_no_layout_changes_a_reward_models_gradient(tmp_path, family, layout):
    folder = save_reward_model(tmp_path, family)
    ranks, settings = LAYOUTS[layout]
    for outcome in run_on_ranks(ranks, _gradients, folder, settings, PAIRS, reward_model_loss):
        model = hf_classifier(folder)
        scores = torch.cat([model(ids[None], use_cache=False).logits[0] for ids in SAMPLES])
        loss = F.softplus(scores[1::2] - scores[::2]).mean()
        _assert_matches(outcome, loss, dict(model.named_parameters()))


def test_a_pairs_prompt_is_computed_once():
    segments = pack(*PAIRS.select([0, 1]).samples(), torch.device("cpu")).segments
    shared = sum(segments.key_lengths) - sum(segments.query_lengths)
    assert shared == (~MASKS[0]).sum() - 1  # Each sample computes the prompt's last token.


def _new_head(folder, layout):
    return _head(_trainer(folder, layout))


@pytest.mark.slow
def test_a_new_head_is_the_same_under_any_layout(model_folder):
    (alone,) = run_on_ranks(1, _new_head, model_folder, {})
    assert alone.std().item() == pytest.approx(0.02, rel=0.3)
    for head in run_on_ranks(4, _new_head, model_folder, LAYOUTS["pp2"][1]):
        assert torch.equal(head, alone)
