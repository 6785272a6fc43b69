"""These tests drive both engines directly, with real policy workers to give them weights."""

import asyncio
import json
import zlib
from dataclasses import replace

import pytest
import torch

from fixtures import tiny
from nemo_rl.cluster.actors import results
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Engine, Request
from nemo_rl.generation.generator import RoutedRequest
from nemo_rl.rollouts import weight_sync as sync_module
from nemo_rl.sampling import Sampling
from tests.functional.launching import IN_PROCESS, TWO_WORKERS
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
from tests.functional.with_mismatch import plant

SECOND_END = 20
STOP_STRING = "7"
TRANSFORMERS = "policy.generation.backend=transformers"
WIDE = "policy.generation.vllm_cfg.tensor_parallel_size=2"
EXPERTS_APART = "policy.generation.vllm_cfg.expert_parallel_size=2"
APART = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
OTHER_ROTARY = (
    "policy.hf_config_overrides={rope_theta: 50, rope_scaling: {type: linear, factor: 2.0}}"
)
PAIR = "policy.generation.vllm_cfg.engines_per_gpu=2"
SLEEPING = "policy.generation.colocated.always_sleep=true"
CROWDED = "policy.generation.vllm_cfg.gpu_memory_utilization=0.985"


SETUPS = [
    setup("transformers", "qwen2", IN_PROCESS),
    setup("transformers-two-workers", "qwen2", TWO_WORKERS, slow=True),
    setup("vllm", "llama", VLLM, TWO_WORKERS, slow=True),
    setup("vllm-pair", "gemma3_text", VLLM, PAIR, slow=True),
    setup("vllm-tp2", "qwen3", VLLM, TWO_WORKERS, WIDE, slow=True),
    setup("vllm-apart", "qwen2", VLLM, TWO_WORKERS, APART, slow=True),
    setup("transformers-qwen3.5", "qwen3_5_moe", IN_PROCESS, slow=True),
    setup("transformers-nemotron", "nemotron_h", IN_PROCESS, slow=True),
    setup("vllm-nemotron", "nemotron_h", VLLM, slow=True),
    setup("vllm-ep2", "qwen3_moe", VLLM, TWO_WORKERS, WIDE, EXPERTS_APART, slow=True),
    setup("vllm-gpt-oss-tp2", "gpt_oss", VLLM, WIDE, TWO_WORKERS, slow=True),
    setup("vllm-deepseek", "deepseek_v3", VLLM, slow=True),
    setup("vllm-gemma4", "gemma4", VLLM, slow=True),
    setup("transformers-gpt-oss", "gpt_oss", IN_PROCESS, slow=True),
    setup("transformers-deepseek", "deepseek_v3", IN_PROCESS, slow=True),
    setup("transformers-gemma2", "gemma2", IN_PROCESS, slow=True),
    setup("transformers-gemma4", "gemma4", IN_PROCESS, slow=True),
    setup("gpu-vllm-experts", "qwen3_moe", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
    setup("gpu-vllm-sleeping", "llama", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
    setup("gpu-vllm-pair", "llama", VLLM, EAGER, PAIR, *GPU, gpus=1),
    setup("gpu-transformers-offloaded", "qwen3", TRANSFORMERS, CROWDED, *GPU, gpus=1),
    setup("gpus-vllm-tp2", "qwen3", VLLM, WIDE, *GPU, gpus=2),
    setup("gpus-vllm-ep2", "qwen3_moe", VLLM, WIDE, EXPERTS_APART, *GPU, gpus=2),
    setup("gpus-vllm-nccl", "qwen3", VLLM, APART, *GPU, gpus=2),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        setup("transformers-qwen3.5", "qwen3_5_moe", IN_PROCESS),
        setup("transformers-nemotron", "nemotron_h", IN_PROCESS),
        setup("vllm-nemotron", "nemotron_h", VLLM),
        setup("gpu-vllm-qwen3.5", "qwen3_5", VLLM, EAGER, *GPU, gpus=1),
        setup("gpu-vllm-nemotron", "nemotron_h", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
    ],
)
def test_a_bfloat16_generator_keeps_sensitive_weights_in_float32(tmp_path, case):
    """This test must come before those of `rig`, since only one cluster can be open at a time."""
    family, overrides = case
    changes = {"num_experts_per_tok": 8} if family in tiny.WITH_EXPERTS else {}
    if family == "qwen3_5":
        changes["linear_key_head_dim"] = 32  # vLLM's kernel needs keys and values of one width.
    model = tiny.save_model(tmp_path / "model", family, torch.bfloat16, **changes)
    exact = tiny.store_sensitive_weights_in_float32(model)
    with open_rig(tmp_path, model, (*overrides, "policy.precision=bfloat16")) as rig:
        assert rig.gaps(rig.roll([prompt(9)])).max() < 0.1
        with rig.generating():
            (held,) = results(rig.run.collector.generator.on_all(Engine.checksums))
    for name, tensor in exact.items():
        checksum = zlib.crc32(tensor.numpy().data)
        # vLLM holds A in place of its logarithm, and reports a hash of its ranks' checksums.
        is_transformed = VLLM in overrides and family == "nemotron_h" and name.endswith("A_log")
        assert is_transformed or {checksum, hash((checksum,))} & set(held.values()), name


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_vllm_takes_the_router_of_a_bfloat16_model_with_latent_attention(tmp_path, family):
    """vLLM picks its kernel by the dtype that it was built with. This too comes before `rig`."""
    model = tiny.save_model(tmp_path / "model", family, torch.bfloat16, num_experts_per_tok=8)
    with open_rig(tmp_path, model, (VLLM, "policy.precision=bfloat16")) as rig:
        assert rig.gaps(rig.roll([prompt(9)])).max() < 0.1


@pytest.fixture(scope="module", params=SETUPS)
def rig(request, tmp_path_factory):
    family, overrides = request.param
    folder = tmp_path_factory.mktemp("rig")
    changes = {"max_window_layers": 0} if family == "qwen2" else {}
    if family in tiny.WITH_EXPERTS and GPU[0] in overrides:
        changes["num_experts_per_tok"] = 8  # With fewer, rounding would change some choices.
    model = tiny.save_model(folder / "model", family, **changes)
    # The model's own sampling defaults must not reach the engine, but its end tokens must.
    defaults = {"eos_token_id": [tiny.EOS, SECOND_END], "top_k": 2, "repetition_penalty": 2.0}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    overrides += (
        "policy.max_total_sequence_length=320",
        f"policy.generation.stop_strings=['{STOP_STRING}']",
        "policy.optimizer.kwargs.lr=1e-2",
    )
    if family in ("llama", "qwen2", "qwen3"):
        overrides += (OTHER_ROTARY,)
    with open_rig(folder, model, overrides) as opened:
        yield opened


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0.5), Sampling(top_p=0.8), Sampling(1.3, 0.9, 7)],
    ids=["plain", "temperature", "top-p", "all"],
)
def test_generator_and_trainer_give_the_same_logprobs(rig, sampling):
    """Rounding may move one token across the edge of the nucleus."""
    gaps = rig.gaps(rig.roll([prompt(3), prompt(17), prompt(1)], sampling), sampling)
    assert gaps.quantile(0.8 if sampling.filters else 1.0) < rig.tolerance


def test_only_under_expert_parallelism_does_each_rank_hold_its_own_experts(rig):
    is_split = rig.run.config.policy.generation.vllm_cfg.expert_parallel_size > 1
    by_rank, *_ = results(rig.run.collector.generator.on_all(Engine.needs))
    held = [needs.experts and sorted(needs.experts) for needs in by_rank]
    assert held == ([[0, 1, 2, 3], [4, 5, 6, 7]] if is_split else [None] * len(held))


def test_ids_beyond_the_tokenizer_are_sampled_and_trained_on_like_any_other(rig):
    rollouts = rig.roll([prompt(5)], samples=32)
    assert max(reply(rollout).tokens.max() for rollout in rollouts) >= len(tiny.tokenizer())
    assert rig.gaps(rollouts).max() < rig.tolerance


def test_a_reply_ends_at_any_end_token_or_stop_string_or_else_is_cut_off(rig):
    ends = {tiny.EOS, SECOND_END, tiny.tokenizer().convert_tokens_to_ids(STOP_STRING)}
    prompts = [prompt(4, seed) for seed in range(8)]
    responses = [reply(rollout) for rollout in rig.roll(prompts, samples=16)]
    assert {response.tokens[-1] for response in responses if not response.truncated} == ends
    assert {len(response.tokens) for response in responses if response.truncated} == {6}
    for response in responses:
        assert not ends & set(response.tokens[: None if response.truncated else -1])
    assert max(len(reply(rollout).tokens) for rollout in rig.roll([prompt(318)])) == 2


def test_a_request_s_stop_strings_end_only_its_own_samples(rig):
    """The config's stop string still holds, and a string may span tokens."""
    tokenizer, generator = tiny.tokenizer(), rig.run.collector.generator
    plain = Request(prompt(4).tokens, 32, 6, Sampling(), seed=5)

    async def submit(requests):
        routed = [RoutedRequest(0, request) for request in requests]
        return await asyncio.gather(*generator.submit(routed, seed=None))

    with rig.generating():
        (free,) = generator.loop.start(submit([plain])).result()
        # Some of the model's ids are beyond the tokenizer's, and have no text.
        pairs = [tokenizer.decode(response.tokens[1:3]) for response in free if response.truncated]
        stop = next(pair for pair in pairs if len(pair) == 2)
        together = [replace(plain, stop=[stop]), plain]
        stopped, beside = generator.loop.start(submit(together)).result()

    assert any(stop in tokenizer.decode(response.tokens[:-1]) for response in beside)
    ended = [response for response in stopped if stop in tokenizer.decode(response.tokens)]
    assert ended and not any(response.truncated for response in ended)
    for response in stopped:
        before_the_last = tokenizer.decode(response.tokens[:-1])
        assert stop not in before_the_last and STOP_STRING not in before_the_last


def test_samples_differ_across_engines_and_seeds_and_repeat_for_a_seed(rig):
    """With two engines, each gets one copy of the prompt."""
    first, again, other = (
        [reply(rollout).tokens.tolist() for rollout in rig.roll([prompt(5)] * 2, seed=seed)]
        for seed in (1, 1, 2)
    )
    assert first == again and first != other
    assert first[:8] != first[8:] and first[0] != first[1]


def test_greedy_replies_do_not_depend_on_the_seed(rig):
    first, second = (rig.roll([prompt(5)], Sampling(0), seed, samples=1)[0] for seed in (1, 2))
    assert reply(first).tokens.tolist() == reply(second).tokens.tolist()


def test_after_a_sync_the_generator_is_the_new_policy_and_has_no_old_prefixes(rig, monkeypatch):
    """The small buckets separate tensors that vLLM fuses. On a GPU, the engine may also sleep."""
    long_prompts = [prompt(300, seed) for seed in (1, 2)]
    for bucket_bytes in (2**29, 2**14):
        monkeypatch.setattr(sync_module, "_BUCKET_BYTES", bucket_bytes)
        rig.plan_again()
        before = rig.roll(long_prompts)
        rig.train(before)
        assert rig.gaps(before).max() > 0.5
        assert rig.gaps(rig.roll(long_prompts)).max() < rig.tolerance


def test_a_sync_back_to_earlier_weights_gives_the_earlier_samples(rig, tmp_path):
    """Each load must start from the order of the checkpoint, not from that of the kernel."""
    prompts, policy = [prompt(9), prompt(4)], rig.run.policy
    policy.save(tmp_path, with_optimizer=False)
    first = rig.roll(prompts)
    rig.train(first)
    second = rig.roll(prompts)
    assert rig.gaps(second).max() < rig.tolerance < rig.gaps(first).max()
    policy.resume(tmp_path, 0)
    for before, after in zip(first, rig.roll(prompts), strict=True):
        assert reply(after).logprobs.tolist() == reply(before).logprobs.tolist()


def test_samples_that_a_sync_interrupts_go_on_under_the_new_weights(rig, tmp_path):
    """Each token comes wholly from one policy or the other, so no running sample kept its cache."""
    long_prompts = [prompt(100, seed) for seed in range(4)]
    assert_a_sync_interrupts_cleanly(rig, tmp_path, long_prompts)


def test_a_sync_that_withholds_one_tensor_stops_the_run(rig, monkeypatch):
    """vLLM fuses or transforms this tensor as it loads. The test spoils `rig`, so it is last."""
    endings = (".k_proj.weight", ".kv_b_proj.weight", ".A_log")
    withheld = next(name for name in rig.sent_names if name.endswith(endings))
    plant(f"withheld {withheld}", monkeypatch)
    rig.plan_again()
    rig.run.policy.version += 1
    with pytest.raises(RunStopped, match=r"layers\.0\.\w+\.(k_proj|qkv_proj|kv_b_proj|A)"):
        rig.roll([prompt(5)])
