"""A score head's gradients under every axis equal those of plain transformers."""

import pytest
import torch
import torch.nn.functional as F

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.batch.packing import pack
from nemo_rl.config.ppo_sections import ValueLossConfig
from nemo_rl.data.preferences import Pair, to_scored_batch
from nemo_rl.data.sft import Example
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.losses.pairs import reward_model_loss
from nemo_rl.losses.value import ValueLoss
from nemo_rl.policy.trainer import Trainer
from tests.distributed.cases import LAYOUTS, case
from tests.distributed.ranks import full_tensors, loss_and_gradients, policy_config, run_on_ranks
from tests.oracle import agent_batch, assert_near, pair_batch
from tests.ppo_oracle import value_loss_by_formula
from tests.reward_models import hf_classifier, hf_token_scores, save_reward_model

TOKENS, MASKS = pair_batch(7).samples()
SAMPLES = [tokens.long() for tokens in TOKENS]
SAMPLES[2][-2:] = tiny.PAD  # As when the pad token is also the one that ends a reply.
EXAMPLES = [Example(ids.numpy(), mask.numpy()) for ids, mask in zip(SAMPLES, MASKS, strict=True)]
PAIRS = to_scored_batch([*map(Pair, EXAMPLES[::2], EXAMPLES[1::2])], tiny.PAD)
_BRANCHES = agent_batch(2, calls=3).samples()
# Every third run of five tokens is an observation.
EPISODES = Batch.from_samples(
    _BRANCHES[0], [mask & (torch.arange(len(mask)) // 5 % 3 > 0) for mask in _BRANCHES[1]]
)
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


def _assert_all_match(outcomes, loss, weights):
    loss.backward()
    expected = {name: weight.grad for name, weight in weights.items()}
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    for _, our_loss, gradients, our_norm in outcomes:
        assert (our_loss, our_norm) == pytest.approx((loss.item(), norm), rel=1e-5)
        assert_near(gradients, expected, 1e-4)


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
    outcomes = run_on_ranks(ranks, _gradients, folder, settings, PAIRS, reward_model_loss)
    model = hf_classifier(folder)
    scores = torch.cat([model(ids[None], use_cache=False).logits[0] for ids in SAMPLES])
    loss = F.softplus(scores[1::2] - scores[::2]).mean()
    _assert_all_match(outcomes, loss, dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case("qwen3_5_moe", "tp2 sp cp2 ep2", quick=True),
        case("qwen3_5_moe", ALL_AXES),
        case("nemotron_h", ALL_AXES),
        case("llama", "hsdp2x2 tp2 sp ep2"),
    ],
)
def test_no_layout_changes_a_critics_gradient(tmp_path, family, layout):
    """The critic starts from a language model. Its samples have several turns, and branch."""
    folder = tiny.save_model(tmp_path, family)
    random = torch.Generator().manual_seed(0)
    old, returns = 0.3 * torch.randn(2, EPISODES.num_targets, generator=random)
    batch = EPISODES.with_columns("target", old_values=old, returns=returns)
    ranks, settings = LAYOUTS[layout]
    outcomes = run_on_ranks(
        ranks, _gradients, folder, settings, batch, ValueLoss(ValueLossConfig())
    )

    model, head = tiny.hf_model(folder), outcomes[0][0].requires_grad_()
    loss = value_loss_by_formula(hf_token_scores(model, head, batch), old, returns)
    weights = tiny.text_tensors(model.named_parameters()) | {"score.weight": head}
    weights.pop("lm_head.weight", None)
    _assert_all_match(outcomes, loss, weights)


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
