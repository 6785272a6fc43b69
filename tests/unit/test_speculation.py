"""These tests cover what is settled before speculative decoding starts: refusals and memory."""

import math
import re

import pytest

from fixtures import drafted, tiny
from fixtures.real_shapes import GEMMA3_1B, QWEN3_5_35B
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.errors import UserError
from nemo_rl.generation.speculation import check_mtp_weights
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.colocation import engine_minimum, engine_weights, mtp_weights

KWARGS = "policy.generation.vllm_kwargs"
DRAFT = f"{KWARGS}.speculative_config"
NGRAM = f"{DRAFT}={{method: ngram, num_speculative_tokens: 3}}"
MTP = f"{DRAFT}={{method: mtp, num_speculative_tokens: 3}}"
SCHEDULE = f"{DRAFT}.num_speculative_tokens_per_batch_size"


@pytest.fixture(scope="module")
def gemma():
    return ModelConfig.of(GEMMA3_1B | {"num_hidden_layers": 1}, {}, "gemma")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{DRAFT}.rejection_sample_method=synthetic", "=synthetic: it keeps tokens that"),
        (f"{DRAFT}.rejection_sample_method=fly", "=fly: it keeps tokens that"),
        (f"{DRAFT}.rejection_sample_method=block", "=block: only standard is tested"),
        (f"{DRAFT}.rejection-sample-method=fly", "rejection-sample-method is not supported"),
        (f"{DRAFT}.method=eagle3", "method=eagle3: a draft must come from n-grams or"),
        (f"{DRAFT}.model=other/model", "speculative_config.model is not supported"),
        (f"{DRAFT}.max_model_len=8", "max_model_len is not supported"),
        (f"{DRAFT}.method=mtp", "this gemma3_text model is none of those"),
        (f"{DRAFT}.num_speculative_tokens=0", "num_speculative_tokens=0: "),
        (f"{DRAFT}.draft_sample_method=probabilistic", "is only for method=mtp"),
        (f"{DRAFT}={{prompt_lookup_min: 3, prompt_lookup_max: 2}}", "min=3 is above"),
        (f"{DRAFT}=ngram", "must be a map"),
        (f"{SCHEDULE}=[[2, 8, 3]]", "ranges that start at 1"),
        (f"{SCHEDULE}=[[1, 8, 3], [8, 9, 0]]", "do not overlap"),
        (f"{KWARGS}.spec_model=other/model", "cannot set spec_model"),
    ],
)
def test_what_is_not_exact_or_cannot_work_is_refused(config_file, gemma, override, message):
    check_model(gemma, load_config(config_file, [NGRAM]))
    with pytest.raises(UserError, match=re.escape(message)):
        check_model(gemma, load_config(config_file, [NGRAM, override]))


@pytest.mark.parametrize(("depth", "message"), [(0, "declares an MTP head"), (2, "for 2 guesses")])
def test_only_a_head_for_one_guess_can_be_trained(config_file, depth, message):
    raw = tiny.model_config("qwen3_5_text", mtp_num_hidden_layers=depth).to_dict()
    policy = load_config(config_file, ["policy.train_mtp_head=true"]).policy
    with pytest.raises(UserError, match=message):
        ModelConfig.of(raw, {}, "model").with_head(policy, seed=0)


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "minimax_m2"])
def test_a_head_that_is_only_copied_is_refused_for_training(config_file, family):
    model = ModelConfig.of(tiny.model_config(family).to_dict(), {}, "model")
    policy = load_config(config_file, ["policy.train_mtp_head=true"]).policy
    with pytest.raises(UserError, match=f"train_mtp_head is set .* this {family} model is none"):
        model.with_head(policy, 0)


def test_a_head_that_is_declared_but_not_stored_is_refused(config_file, tmp_path):
    folder = tiny.save_model(tmp_path / "headless", "qwen3_5_text", mtp_num_hidden_layers=1)
    config, model = load_config(config_file, [MTP]), ModelConfig.read(folder, {})
    check_model(model, config)
    with pytest.raises(UserError, match="has no tensor named mtp"):
        check_mtp_weights(config.policy.generation, HfCheckpoint.open(folder, model))


def test_an_evaluation_does_not_speculate():
    config = load_config(QUICK_START, [NGRAM, f"{KWARGS}.max_num_seqs=4"], EvalRun)
    assert config.policy.generation.vllm_kwargs == {"max_num_seqs": 4}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "nemotron_h"])
def test_the_plan_counts_exactly_the_heads_stored_weights(config_file, tmp_path, family):
    folder = drafted.save_model(tmp_path / "drafted", family)
    model = ModelConfig.read(folder, {})
    checkpoint = HfCheckpoint.open(folder, model)
    # The plan counts no buffer, such as this bias of a router.
    names = [name for name in checkpoint.mtp_names if not name.endswith("correction_bias")]
    stored = 4 * sum(math.prod(checkpoint.tensors[name].shape) for name in names)
    plain, ngram, mtp = (load_config(config_file, it).policy for it in ([], [NGRAM], [MTP]))
    assert engine_weights(ngram, model) == engine_weights(plain, model)
    assert engine_weights(mtp, model) - engine_weights(plain, model) == stored
    assert mtp_weights(mtp, model) == stored


def test_the_plan_counts_a_state_for_each_draft_token_and_the_heads_cache(config_file):
    """Three of the four blocks have 32 states of 128 x 128, and one caches 2 x 2 x 256 elements."""
    shape = QWEN3_5_35B | {"num_hidden_layers": 4, "mtp_num_hidden_layers": 1}
    model = ModelConfig.of(shape, {}, "qwen")
    plain, ngram, mtp = (
        engine_minimum(policy, model) - engine_weights(policy, model)
        for policy in (load_config(config_file, it).policy for it in ([], [NGRAM], [MTP]))
    )
    per_token = 4 * 2 * 2 * 256
    assert ngram - plain == 3 * (4 * 3 * 32 * 128 * 128 + per_token)
    assert mtp - ngram == (32 + 3 + 32) * per_token
