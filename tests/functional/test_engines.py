"""Both engines in real actors, fed by real policy workers."""

import json
import zlib
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from fixtures import tiny
from nemo_rl.algorithms.grpo import GRPO, start_actors
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.placement import open_cluster
from nemo_rl.config.load import load_config
from nemo_rl.data.prompts import Prompt
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Engine
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.rollouts import weight_sync as sync_module
from nemo_rl.rollouts.collector import RolloutRequest
from nemo_rl.rollouts.types import to_batch
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from nemo_rl.weight_sync.transports import BucketHandle
from tests.oracle import with_advantages

SECOND_END = 20
STOP_STRING = "7"
VLLM = "policy.generation.backend=vllm"
TRANSFORMERS = "policy.generation.backend=transformers"
TWO = "cluster.gpus_per_node=2"
WIDE = "policy.generation.vllm_cfg.tensor_parallel_size=2"
APART = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
GPU = ("cluster.device=cuda", "policy.precision=bfloat16")
EAGER = "policy.generation.vllm_cfg.enforce_eager=true"
OTHER_ROTARY = (
    "policy.hf_config_overrides={rope_theta: 50, rope_scaling: {type: linear, factor: 2.0}}"
)
PAIR = "policy.generation.vllm_cfg.engines_per_gpu=2"
SLEEPING = "policy.generation.colocated.always_sleep=true"
CROWDED = "policy.generation.vllm_cfg.gpu_memory_utilization=0.985"


def setup(name, family, *overrides, gpus=0, slow=False):
    marks = [pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")]
    return pytest.param((family, overrides), id=name, marks=marks + [pytest.mark.slow] * slow)


SETUPS = [
    setup("transformers", "qwen2", TWO),
    setup("vllm", "llama", VLLM, TWO),
    setup("vllm-pair", "gemma3_text", VLLM, PAIR, slow=True),
    setup("vllm-tp2", "qwen3", VLLM, TWO, WIDE, slow=True),
    setup("vllm-apart", "qwen2", VLLM, TWO, APART, slow=True),
    setup("transformers-qwen3.5", "qwen3_5_moe", slow=True),
    setup("transformers-nemotron", "nemotron_h", slow=True),
    setup("vllm-nemotron", "nemotron_h", VLLM, slow=True),
    setup("gpu-vllm-experts", "qwen3_moe", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
    setup("gpu-vllm-sleeping", "llama", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
    setup("gpu-vllm-pair", "llama", VLLM, EAGER, PAIR, *GPU, gpus=1),
    setup("gpu-transformers-offloaded", "qwen3", TRANSFORMERS, CROWDED, *GPU, gpus=1),
    setup("gpus-vllm-tp2", "qwen3", VLLM, TWO, WIDE, *GPU, gpus=2),
    setup("gpus-vllm-nccl", "qwen3", VLLM, TWO, APART, *GPU, gpus=2),
]


def prompt(length, seed=0):
    tokens = np.random.default_rng(seed).integers(4, 40, length, dtype=np.int32)
    return Prompt(tokens, "", "", "python")


def reply(rollout):
    return rollout.turns[0].reply


@dataclass
class Rig:
    run: GRPO
    tolerance: float
    sent_names: list[str]

    def roll(self, prompts, sampling=None, seed=0, samples=8):
        request = RolloutRequest(prompts, samples, sampling or Sampling(), [seed])
        with self.generating():
            return self.run.collector.start(request).wait(Timer())

    @contextmanager
    def generating(self):
        self.run.weight_sync.sync_weights(Timer())
        yield
        self.run.weight_sync.release_gpus(Timer())

    def gaps(self, rollouts, sampling=None):
        """[targets] How far the trainer now is from the log-probabilities of `rollouts`."""
        batch = to_batch(rollouts)
        trained = self.run.policy.logprobs(batch, sampling or Sampling()).sampled
        return (trained - batch["generation_logprobs"]).abs()

    def train(self, rollouts):
        batch = with_advantages(to_batch(rollouts), torch.linspace(-1, 1, len(rollouts)))
        self.run.policy.train([batch], Sampling(), GRPOLoss(self.run.config.loss_fn))

    def roll_across_a_sync(self, prompts):
        collector = self.run.collector
        with collector.generator.paused():
            running = collector.start(RolloutRequest(prompts, 8, Sampling(), [3]))
            for _ in range(2):
                assert not any(results(collector.generator.on_all(Engine.collect, 0)))
            self.run.weight_sync.transfer()
        return running.wait(Timer())


@contextmanager
def open_rig(folder, model, overrides):
    inputs, engine = read_generation_inputs(
        load_config(tiny.write_config(folder, model), overrides)
    )
    with open_cluster(inputs.config.cluster, inputs.device_type) as cluster:
        run = start_actors(engine, inputs, cluster, TrainState(inputs, None, 0), tracker=None)
        yield Rig(
            run, 0.1 if inputs.device_type == "cuda" else 1e-4, list(inputs.base_model.engine_names)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        pytest.param(*case.values[0], id=case.id, marks=case.marks)
        for case in (
            setup("transformers-qwen3.5", "qwen3_5_moe"),
            setup("transformers-nemotron", "nemotron_h"),
            setup("vllm-nemotron", "nemotron_h", VLLM),
            setup("gpu-vllm-qwen3.5", "qwen3_5", VLLM, EAGER, *GPU, gpus=1),
            setup("gpu-vllm-nemotron", "nemotron_h", VLLM, EAGER, SLEEPING, *GPU, gpus=1),
        )
    ],
)
def test_a_bfloat16_generator_keeps_sensitive_weights_in_float32(tmp_path, family, overrides):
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


@pytest.fixture(scope="module", params=SETUPS)
def rig(request, tmp_path_factory):
    family, overrides = request.param
    folder = tmp_path_factory.mktemp("rig")
    changes = {"max_window_layers": 0} if family == "qwen2" else {}
    if family in tiny.WITH_EXPERTS and GPU[0] in overrides:
        changes["num_experts_per_tok"] = 8  # All of them, or rounding would change some choices.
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
    """M5. Rounding may move one token across the edge of the nucleus."""
    gaps = rig.gaps(rig.roll([prompt(3), prompt(17), prompt(1)], sampling), sampling)
    assert gaps.quantile(0.8 if sampling.filters else 1.0) < rig.tolerance


def test_ids_beyond_the_tokenizer_are_sampled_and_trained_on_like_any_other(rig):
    """M9."""
    rollouts = rig.roll([prompt(5)], samples=32)
    assert max(reply(it).tokens.max() for it in rollouts) >= len(tiny.tokenizer())
    assert rig.gaps(rollouts).max() < rig.tolerance


def test_a_reply_ends_at_any_end_token_or_stop_string_or_else_is_cut_off(rig):
    """M7."""
    ends = {tiny.EOS, SECOND_END, tiny.tokenizer().convert_tokens_to_ids(STOP_STRING)}
    responses = [reply(it) for it in rig.roll([prompt(4, it) for it in range(8)], samples=16)]
    assert {it.tokens[-1] for it in responses if not it.truncated} == ends
    assert {len(it.tokens) for it in responses if it.truncated} == {6}
    for response in responses:
        assert not ends & set(response.tokens[: None if response.truncated else -1])
    assert max(len(reply(it).tokens) for it in rig.roll([prompt(318)])) == 2


def test_samples_differ_across_replicas_and_seeds_and_repeat_for_a_seed(rig):
    """M8. With two replicas, each gets one copy of the prompt."""
    first, again, other = (
        [reply(it).tokens.tolist() for it in rig.roll([prompt(5)] * 2, seed=seed)]
        for seed in (1, 1, 2)
    )
    assert first == again and first != other
    assert first[:8] != first[8:] and first[0] != first[1]


def test_greedy_replies_do_not_depend_on_the_seed(rig):
    first, second = (rig.roll([prompt(5)], Sampling(0), seed, samples=1)[0] for seed in (1, 2))
    assert reply(first).tokens.tolist() == reply(second).tokens.tolist()


def test_after_a_sync_the_generator_is_the_new_policy_and_has_no_old_prefixes(rig, monkeypatch):
    """S3 and S6, and on a GPU, if the engine sleeps in between, S1.

    The small buckets part tensors that vLLM fuses.
    """
    long_prompts = [prompt(300, seed) for seed in (1, 2)]
    for bucket_bytes in (2**29, 2**14):
        monkeypatch.setattr(sync_module, "_BUCKET_BYTES", bucket_bytes)
        before = rig.roll(long_prompts)
        rig.train(before)
        assert rig.gaps(before).max() > 0.5
        assert rig.gaps(rig.roll(long_prompts)).max() < rig.tolerance


def test_a_sync_back_to_earlier_weights_gives_the_earlier_samples(rig, tmp_path):
    """S2. Each load must start from the order of the checkpoint, not from that of the kernel."""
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
    """S6, for the caches of running samples. Each token is wholly of one policy or the other."""
    policy, long_prompts = rig.run.policy, [prompt(100, seed) for seed in range(4)]
    if rig.run.collector.generator.spec.allocation.sleeps:
        pytest.skip("an engine that sleeps is never at work during a sync")
    earlier = rig.roll(long_prompts)
    policy.save(tmp_path, with_optimizer=False)
    rig.train(earlier)
    rollouts = rig.roll_across_a_sync(long_prompts)
    is_new = rig.gaps(rollouts) < rig.tolerance
    policy.resume(tmp_path, 0)
    is_old = rig.gaps(rollouts) < rig.tolerance
    assert (is_old | is_new).all() and not is_old.all() and not is_new.all()


def test_a_sync_that_withholds_one_tensor_stops_the_run(rig, monkeypatch):
    """S3. vLLM fuses or transforms this tensor as it loads. It goes last: it spoils the engine."""

    def without_one(entries, handles):
        return BucketHandle([it for it in entries if it.name != withheld], handles)

    withheld = next(it for it in rig.sent_names if it.endswith((".k_proj.weight", ".A_log")))
    monkeypatch.setattr(sync_module, "BucketHandle", without_one)
    rig.run.policy.version += 1
    with pytest.raises(RunStopped, match=r"layers\.0\.\w+\.(k_proj|qkv_proj|A)"):
        rig.roll([prompt(5)])
