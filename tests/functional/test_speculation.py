"""These tests show that speculative decoding changes neither the samples nor their probabilities.

On a CPU, Triton's interpreter runs the kernels of vLLM's GPU model runner, among them its rejection
sampler and its search for n-grams. That takes about a tenth of a second for each sample's step.
"""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from fixtures import drafted, tiny
from nemo_rl.checkpoint.description import describe_base_model
from nemo_rl.checkpoint.export import export
from nemo_rl.checkpoint.from_checkpoint import open_weights
from nemo_rl.checkpoint.store import TrainingInfo, write_training_info
from nemo_rl.data.prompts import Prompt
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.losses.cross_entropy import cross_entropy_loss
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import to_batch
from nemo_rl.rollouts.weight_sync import IncompleteSync
from nemo_rl.run.metrics import update_metrics
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from tests.functional.command import metrics
from tests.functional.documented import (
    WITH_A_DRAFT,
    WITH_A_TRAINED_DRAFT,
    assert_documented_metrics_are_logged,
)
from tests.functional.launching import TWO_WORKERS, grpo
from tests.functional.rig import (
    EAGER,
    GPU,
    VLLM,
    assert_a_sync_interrupts_cleanly,
    open_rig,
    prompt,
    reply,
    setup,
)
from tests.mtp_oracle import HfMtpHead

pytestmark = pytest.mark.slow

DRAFT = "policy.generation.vllm_kwargs.speculative_config"
NGRAM = f"{DRAFT}={{method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 1}}"
MTP = f"{DRAFT}={{method: mtp, num_speculative_tokens: 3}}"
TRAINED_HEAD = "policy.train_mtp_head=true"
SAMPLED = f"{DRAFT}.draft_sample_method=probabilistic"
# The number of draft tokens changes as samples end, and is 0 at first and again at the end.
SCHEDULE = (
    f"{DRAFT}.num_speculative_tokens_per_batch_size=[[1, 1, 0], [2, 4, 1], [5, 7, 3], [8, 8, 0]]"
)
INTERPRETED = "policy.generation.vllm_cfg.env_vars={TRITON_INTERPRET: '1'}"
BFLOAT16 = "policy.precision=bfloat16"
SLEEPING = "policy.generation.colocated.always_sleep=true"
WIDE = "policy.generation.vllm_cfg.tensor_parallel_size=2"
EXPERTS_APART = "policy.generation.vllm_cfg.expert_parallel_size=2"
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
REPLAY = "policy.router_replay.enabled=true"
STOP_STRINGS = ("12", "31")
STOPS = f"policy.generation.stop_strings={[*STOP_STRINGS]}"
FP8 = (
    "policy.generation.vllm_cfg.precision=fp8",
    "loss_fn.use_importance_sampling_correction=true",
)
AMONG_FAVORITES = Sampling(1.3, top_k=len(drafted.FAVORITES))


def save_model(folder, family, overrides, **changes):
    is_rounded = BFLOAT16 in overrides
    if is_rounded and family in tiny.WITH_EXPERTS and REPLAY not in overrides:
        changes["num_experts_per_tok"] = 8  # With fewer, rounding would change some choices.
    if GPU[0] in overrides and family.startswith("qwen3_5"):
        changes["linear_key_head_dim"] = 32  # vLLM's kernel needs keys and values of one width.
    if family == "qwen3_next":
        changes["seed"] = 1  # With seed 0 it repeats one token, which its head always guesses.
    dtype = torch.bfloat16 if is_rounded else torch.float32
    return drafted.save_model(folder / "model", family, dtype, **changes)


@contextmanager
def speculating(folder, model, overrides):
    # After one larger step, a model may have a single favorite, which a draft never guesses.
    policy = "policy={max_total_sequence_length: 192, optimizer: {kwargs: {lr: 1.0e-3}}}"
    overrides = (VLLM, policy, "policy.generation.max_new_tokens=16", *overrides)
    if GPU[0] not in overrides:
        overrides += (INTERPRETED,)
    with open_rig(folder, model, overrides) as rig:
        if BFLOAT16 in overrides:
            rig.tolerance = 0.5 if FP8[0] in overrides else 0.1
        yield rig


def whole_sample(rollout):
    """Return a prompt that has all the tokens of `rollout`."""
    return Prompt(np.concatenate([rollout.prompt.tokens, reply(rollout).tokens]), "", "", "python")


def acceptance_rate(rollouts):
    replies = [*map(reply, rollouts)]
    return sum(it.accepted for it in replies) / sum(it.drafted for it in replies)


def assert_logprobs_are_the_trainers(rig, rollouts, sampling=None):
    """The replies must hold accepted guesses, and tokens that replaced rejected ones."""
    gaps = rig.gaps(rollouts, sampling)
    print(f"accepted {acceptance_rate(rollouts):.2f}; the largest gap is {gaps.max():.1e}")
    assert 0.03 < acceptance_rate(rollouts) < 0.97
    # In bfloat16, rounding may move a token across the edge of the nucleus.
    has_soft_edge = sampling and sampling.top_p < 1 and rig.tolerance > 1e-4
    assert gaps.quantile(0.8 if has_soft_edge else 1.0, interpolation="lower") < rig.tolerance


def assert_the_head_uses_the_engines_tables(rig, folder):
    """Give the engine a model that always agrees with the head, through its new tables alone."""
    run = rig.run
    base_model = run.collector.generator.spec.base_model
    other = shutil.copytree(base_model.folder, folder / "other")
    drafted.make_its_head_right(other)
    weights = DiskWeights.of(open_weights(other, base_model.config), run.config.policy.precision)
    request = RolloutRequest([prompt(4, seed) for seed in range(8)], 1, Sampling(0), [0])
    with rig.generating():
        run.weight_sync.load_from_disk(weights)
        run.collector.generator.weights_version = -1  # No policy has it, so a sync will follow.
        rollouts = run.collector.start(request).wait(Timer())
    # Rounding may swap the two likeliest tokens.
    assert acceptance_rate(rollouts) >= (1 if rig.tolerance == 1e-4 else 0.6)


@pytest.mark.parametrize(
    "case",
    [
        setup("window", "gemma3_text", NGRAM),
        setup("lora", "nemotron_h", MTP, LORA),
        setup("tp2-ep2", "nemotron_h", MTP, TWO_WORKERS, WIDE, EXPERTS_APART),
        setup("gpu-window", "gemma3_text", NGRAM, EAGER, *GPU, gpus=1),
        setup(
            "gpu-lora", "qwen3_5", MTP, LORA, "policy.optimizer.kwargs.lr=3e-3", EAGER, *GPU, gpus=1
        ),
        setup("gpu-fp8", "qwen3_5", MTP, *FP8, EAGER, SLEEPING, *GPU, gpus=1),
        setup("gpus-tp2-ep2", "qwen3_5_moe", MTP, WIDE, EXPERTS_APART, EAGER, *GPU, gpus=2),
    ],
)
def test_logprobs_stay_exact_beside_other_features(tmp_path, case):
    """Like all that open a rig of their own, this test must come before those of `rig`."""
    family, overrides = case
    with speculating(tmp_path, save_model(tmp_path, family, overrides), overrides) as rig:
        prompts = [prompt(9), prompt(70)]
        before = rig.roll(prompts, samples=2)
        rig.train(before)
        if LORA in overrides:
            assert rig.gaps(before).max() > rig.tolerance, "ignoring the adapters would not show"
        assert_logprobs_are_the_trainers(rig, rig.roll(prompts, samples=4))
        if MTP in overrides and LORA not in overrides:
            assert_the_head_uses_the_engines_tables(rig, tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        setup("qwen3-moe", "qwen3_moe", NGRAM),
        setup("nemotron-scheduled", "nemotron_h", MTP, SCHEDULE),
        setup("qwen3.5-scheduled", "qwen3_5_moe", NGRAM, SCHEDULE, BFLOAT16),
        setup("gpu-qwen3.5-scheduled", "qwen3_5_moe", MTP, SCHEDULE, EAGER, *GPU, gpus=1),
        setup("gpu-nemotron-scheduled", "nemotron_h", NGRAM, SCHEDULE, EAGER, *GPU, gpus=1),
    ],
)
def test_a_reply_and_its_experts_end_at_a_stop_string_inside_a_step(tmp_path, case):
    """The experts are compared with those of the whole sample as a prompt, which has no draft."""
    family, overrides = case
    overrides += (REPLAY, STOPS)
    with speculating(tmp_path, save_model(tmp_path, family, overrides), overrides) as rig:
        rollouts = [
            rollout
            for seed in range(3)
            for rollout in rig.roll([prompt(9, seed)], AMONG_FAVORITES, seed)
        ]
        assert_logprobs_are_the_trainers(rig, rollouts, AMONG_FAVORITES)
        rig.run.policy.version += 1  # The sync empties the prefix cache, which holds experts too.
        prompts = [*map(whole_sample, rollouts)]
        with rig.generating():
            request = RolloutRequest(prompts, 1, Sampling(), [0], unscored_tokens=1)
            again = rig.run.collector.start(request).wait(Timer())

    assert sum(not rollout.truncated for rollout in rollouts) > 8
    for rollout in rollouts:
        assert not any(stop in rollout.text[:-1] for stop in STOP_STRINGS)
        assert rollout.text.endswith(STOP_STRINGS) != rollout.truncated
    agree = [
        (np.sort(reply(first).experts) == np.sort(reply(second).experts[:-1])).all(-1)[9:]
        for first, second in zip(rollouts, again, strict=True)
    ]
    assert np.concatenate(agree).mean() >= (0.9 if BFLOAT16 in overrides else 1)


@torch.no_grad()
def miscounts(policy_folder, head_folder, rollouts):
    """Sum how far the accepted guesses of greedy replies are from this head's, at one a step."""
    model = tiny.hf_model(policy_folder)
    head, total = HfMtpHead(head_folder, model), 0
    for rollout in rollouts:
        tokens = torch.from_numpy(whole_sample(rollout).tokens).long()
        is_right = head(model, tokens).argmax(-1) == tokens[2:]
        position, accepted = len(rollout.prompt.tokens) + 1, 0
        while position < len(tokens):
            accepted += is_right[position - 2].item()
            position += 1 + is_right[position - 2].item()
        total += abs(accepted - reply(rollout).accepted)
    return total


@pytest.mark.parametrize(
    "case",
    [
        setup("nemotron", "nemotron_h"),
        setup("qwen3.5-tp2-ep2", "qwen3_5_moe", BFLOAT16, TWO_WORKERS, WIDE, EXPERTS_APART),
        setup("qwen3-next", "qwen3_next", BFLOAT16),
        setup("gpu", "qwen3_5_moe", EAGER, SLEEPING, *GPU, gpus=1),
    ],
)
def test_the_engine_drafts_with_the_head_as_it_was_trained(tmp_path, case):
    """The oracle's head, from an export, must make the same guesses as the engine's."""
    family, overrides = case
    model = drafted.disturb_its_head(save_model(tmp_path, family, overrides))
    overrides += (MTP, f"{DRAFT}.num_speculative_tokens=1", TRAINED_HEAD)
    prompts = [prompt(9, seed) for seed in range(6)]
    with speculating(tmp_path, model, overrides) as rig:
        stale = rig.roll(prompts, Sampling(0), samples=1)
        for _ in range(8):
            updates = rig.run.policy.train([to_batch(stale)], Sampling(), cross_entropy_loss)
        fresh = rig.roll(prompts, Sampling(0), samples=1)
        assert_documented_metrics_are_logged(WITH_A_TRAINED_DRAFT, update_metrics(updates))
        rig.run.policy.save(tmp_path / "step/policy", with_optimizer=False)
        export_saved(rig.run.collector.generator.spec.base_model, tmp_path)
    trained, rounding = tmp_path / "export", 3 if BFLOAT16 in overrides else 0
    assert acceptance_rate(fresh) > acceptance_rate(stale)
    assert miscounts(model, model, stale) <= rounding
    assert miscounts(trained, trained, fresh) <= rounding < miscounts(trained, model, fresh)


def export_saved(base_model, folder):
    """Export the weights in `folder`/step into `folder`/export."""
    describe_base_model(base_model, folder / "step/policy")
    tiny.tokenizer().save_pretrained(folder / "step/policy/tokenizer")
    write_training_info(folder / "step", TrainingInfo.without_a_run(base_model.fingerprint))
    export(folder / "step", folder / "export")


@pytest.mark.parametrize(
    "case", [setup("cpu", "qwen3_5", BFLOAT16), setup("gpu", "qwen3_5", EAGER, *GPU, gpus=1)]
)
def test_a_head_that_lacks_part_of_a_fused_weight_stops_the_run(tmp_path, case):
    family, overrides = case
    model = save_model(tmp_path, family, overrides)
    drafted.remove_tensor(model, "mtp.layers.0.self_attn.k_proj.weight")
    with (
        speculating(tmp_path, model, (MTP, *overrides)) as rig,
        pytest.raises(IncompleteSync, match=r"left 1 .* draft\.model\.layers\.0\.self_attn\.qkv"),
    ):
        rig.roll([prompt(5)])


def test_a_run_logs_its_acceptance_rate_and_its_checkpoint_still_has_the_head(tmp_path):
    """The model's output layer is tied to its embedding, as a small Qwen3.5's is."""
    model = save_model(tmp_path, "qwen3_5_text", [BFLOAT16], tie_word_embeddings=True)
    small = ("grpo.num_prompts_per_step=2", "policy.train_global_batch_size=8")
    sampling = "policy.generation.top_k=2"
    grpo(tiny.write_config(tmp_path, model), VLLM, MTP, INTERPRETED, BFLOAT16, sampling, *small)
    for line in metrics(tmp_path).values():
        assert_documented_metrics_are_logged(WITH_A_DRAFT, line)
        assert 0 < line["train/spec_acceptance_rate"] < 1

    config = ModelConfig.read(model, {})
    saved = open_weights(tmp_path / "results/step_2/policy/model", config)
    original = dict(open_weights(model, config).read_mtp())
    assert original
    torch.testing.assert_close(dict(saved.read_mtp()), original, rtol=0, atol=0)


@pytest.fixture(
    scope="module",
    params=[
        setup("ngram", "llama", NGRAM),
        setup("mtp-qwen3.5", "qwen3_5_moe", MTP, BFLOAT16),
        setup("mtp-nemotron-sampled", "nemotron_h", MTP, SAMPLED),
        setup("gpu-ngram", "llama", NGRAM, *GPU, gpus=1),
        setup("gpu-mtp-qwen3.5", "qwen3_5_moe", MTP, EAGER, SLEEPING, *GPU, gpus=1),
        setup("gpu-mtp-nemotron-sampled", "nemotron_h", MTP, SAMPLED, EAGER, *GPU, gpus=1),
    ],
)
def rig(request, tmp_path_factory):
    family, overrides = request.param
    overrides += ("policy.optimizer.kwargs.lr=1e-2",)
    folder = tmp_path_factory.mktemp("rig")
    with speculating(folder, save_model(folder, family, overrides), overrides) as opened:
        yield opened


def guesses_for(samples, model):
    """Return the guesses [samples, tokens] of each kind of draft, for the token after each token.

    An n-gram guesses what followed the same token last time, and the fixture's MTP head guesses
    what the model would say without its blocks.
    """
    repeated = samples.clone()
    for guesses, tokens in zip(repeated, samples.tolist(), strict=True):
        followers = {}
        for position in range(1, len(tokens)):
            followers[tokens[position - 1]] = tokens[position]
            guesses[position] = followers.get(tokens[position], tokens[position])
    text = model.get_decoder()
    norm = text.norm if hasattr(text, "norm") else text.norm_f
    without_blocks = model.lm_head(norm(model.get_input_embeddings()(samples))).argmax(-1)
    return {"ngram": repeated, "mtp": without_blocks}


@torch.no_grad()
def test_tokens_are_drawn_from_the_policys_distribution(rig):
    """A faulty sampler would draw a draft's guess too often or too seldom.

    So this counts the tokens that equal a guess, and compares the count with its expectation under
    transformers' own model. Each guess depends only on earlier tokens, so for an exact sampler the
    difference is a martingale, and is close to normal. The limit is 4 standard deviations.
    """
    spec, length = rig.run.collector.generator.spec.base_model, 5
    samples = 512 if rig.run.config.cluster.device == "cuda" else 32
    rollouts = rig.roll(
        [prompt(length, seed) for seed in range(4)], AMONG_FAVORITES, 1, samples // 4
    )
    whole = [whole_sample(rollout).tokens for rollout in rollouts]
    tokens, model = torch.from_numpy(np.stack(whole)).long(), tiny.hf_model(spec.folder)
    inputs, drawn = tokens[:, :-1], tokens[:, length:].flatten()
    logits = model(inputs).logits[:, length - 1 :].flatten(0, 1) / AMONG_FAVORITES.temperature
    edge = logits.topk(AMONG_FAVORITES.top_k).values[:, -1:]
    probs = logits.masked_fill(logits < edge, -torch.inf).softmax(-1)

    guesses = {
        name: it[:, length - 1 :].flatten() for name, it in guesses_for(inputs, model).items()
    }
    guesses |= {f"rank {rank}": it for rank, it in enumerate(probs.topk(3).indices.T)}
    guesses |= {f"token {token}": torch.full_like(drawn, token) for token in drafted.FAVORITES}
    for name, guess in guesses.items():
        chances = probs.gather(1, guess[:, None])[:, 0]
        deviation = (chances * (1 - chances)).sum().sqrt()
        excess = ((drawn == guess).sum() - chances.sum()) / deviation
        print(f"{name}: {excess:+.1f} standard deviations of {deviation:.1f} tokens")
        assert abs(excess) < 4, name
        # A sampler that could draw a rejected guess again would be off by this many deviations.
        assert deviation > 6 or name not in ("ngram", "mtp")
    assert_logprobs_are_the_trainers(rig, rollouts, AMONG_FAVORITES)


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.7, top_p=0.9)], ids=["plain", "temperature-and-top-p"]
)
def test_generator_and_trainer_give_the_same_logprobs(rig, sampling):
    rollouts = rig.roll([prompt(1), prompt(17)], sampling, samples=3)
    assert_logprobs_are_the_trainers(rig, rollouts, sampling)


def test_a_next_turn_finds_no_rejected_token_in_the_prefix_cache(rig):
    """A cache's blocks have 16 to 128 tokens here, so some of the first replies complete one."""
    first = rig.roll([prompt(length) for length in (58, 74, 90, 122)], samples=1)
    rollouts = rig.roll([*map(whole_sample, first)], samples=1)
    assert_logprobs_are_the_trainers(rig, first + rollouts)


def test_a_seed_repeats_its_samples(rig):
    first, again = (rig.roll([prompt(5)], seed=7, samples=2) for _ in range(2))
    assert [it.text for it in first] == [it.text for it in again]
    assert first[0].text != first[1].text


def test_after_a_sync_an_mtp_head_uses_the_new_tables(rig, tmp_path):
    """On a GPU, the engine may have slept before this sync."""
    if rig.run.config.policy.generation.vllm_kwargs["speculative_config"]["method"] != "mtp":
        pytest.skip("n-grams have no weights")
    assert_the_head_uses_the_engines_tables(rig, tmp_path)


def test_samples_that_a_sync_interrupts_go_on_under_the_new_weights(rig, tmp_path):
    """Each token comes wholly from one policy or the other, whatever had been drafted."""
    assert_a_sync_interrupts_cleanly(rig, tmp_path, [prompt(140)], samples=2)
