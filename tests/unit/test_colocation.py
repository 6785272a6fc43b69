"""These tests cover how many engines a GPU gets and whether they sleep, for real models' shapes."""

import json
from functools import cache

import pytest

from fixtures.real_shapes import GEMMA3_1B, GEMMA3_27B, QWEN3_5_35B, QWEN3_5_SLICE
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import EngineAllocation
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.colocation import choose_allocation
from nemo_rl.plan.gpus import GIB, Gpu
from tests.plans import VLLM, cached_counts

SMALL = GEMMA3_1B | {"num_hidden_layers": 2}  # 0.36B parameters.
STEP = (
    "grpo={num_prompts_per_step: 32, num_generations_per_prompt: 16}",
    "policy={train_global_batch_size: 512, max_total_sequence_length: 1024, precision: bfloat16}",
)


@cache
def model_of(shape_as_json):
    return ModelConfig.of(json.loads(shape_as_json), {}, "shape")


@pytest.fixture
def choose(config_file):
    def allocation(shape, *overrides, gib=139, cores=16, backend="vllm", tokens=None):
        config = load_config(
            config_file, [*STEP, *overrides, f"policy.generation.backend={backend}"]
        )
        model = model_of(json.dumps(shape))
        counts = cached_counts(model, config.policy.layout, len(config.policy_devices))
        gpu = Gpu("GPU", gib * GIB, cores // config.cluster.gpus_per_node)
        return choose_allocation(config, model, counts, gpu, tokens)

    return allocation


def test_the_cache_holds_every_sample_at_full_length(choose):
    """16 of the 32 groups; 26 layers of one key and one value of 256, in two bytes."""
    allocation = choose(GEMMA3_1B)
    assert (allocation.engines, allocation.samples, allocation.sleeps) == (2, 256, False)
    assert 1 < allocation.cache_bytes / (256 * 1024 * 26 * 2 * 256 * 2) < 1.05
    assert allocation.memory_fraction * 139 * GIB > 2 * (2e9 + allocation.cache_bytes)
    assert allocation == choose(GEMMA3_1B, f"{VLLM}.engines_per_gpu=2")
    assert choose(GEMMA3_1B, f"{VLLM}.engines_per_gpu=3").samples == 11 * 16


@pytest.mark.parametrize(
    ("overrides", "cores", "engines"),
    [
        ((), 16, 4),
        ((), 7, 2),
        ((), 2, 1),
        (("cluster.gpus_per_node=2",), 64, 2),
        (("grpo.num_prompts_per_step=8", "policy.train_global_batch_size=128"), 16, 1),
        (("grpo={num_prompts_per_step: 2, num_generations_per_prompt: 256}",), 16, 2),
        ((f"{VLLM}.gpu_memory_utilization=0.1",), 16, 2),
        ((f"{VLLM}.engines_per_gpu=5",), 2, 5),
    ],
)
def test_an_engine_needs_cores_samples_groups_and_memory(choose, overrides, cores, engines):
    assert choose(SMALL, *overrides, cores=cores).engines == engines


@pytest.mark.parametrize(("tokens", "engines"), [(256 * 64, 1), (2_500_000, 2), (10**8, 4)])
def test_a_short_job_starts_fewer_engines(choose, tokens, engines):
    assert choose(SMALL, tokens=tokens).engines == engines
    assert choose(SMALL, f"{VLLM}.engines_per_gpu=3", tokens=tokens).engines == 3


def test_a_gpu_that_does_not_train_gets_one_engine_which_never_sleeps(choose):
    apart = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
    allocation = choose(SMALL, "cluster.gpus_per_node=2", apart, gib=24)
    assert (allocation.engines, allocation.sleeps) == (1, False)


@pytest.mark.parametrize(
    ("override", "gib"),
    [
        ("grpo.seed=1", 48),
        ("policy.generation.colocated.always_sleep=true", 139),
        ("policy.sequence_packing.train_mb_tokens=65536", 139),
    ],
)
def test_engines_sleep_if_asked_to_or_if_the_trainer_needs_their_memory(choose, override, gib):
    assert choose(GEMMA3_1B, override, gib=gib).sleeps


@pytest.mark.parametrize(
    ("shape", "overrides", "backend"),
    [
        (GEMMA3_27B, (), "vllm"),
        (GEMMA3_1B, ("policy.max_total_sequence_length=32768",), "vllm"),
        (SMALL, ("cluster.gpus_per_node=2", f"{VLLM}.tensor_parallel_size=2"), "vllm"),
        (SMALL, (), "transformers"),
    ],
    ids=["large", "long", "wide", "transformers"],
)
def test_otherwise_one_engine_takes_all_its_memory_and_sleeps(choose, shape, overrides, backend):
    samples = 512 if backend == "vllm" else None
    assert choose(shape, *overrides, backend=backend) == EngineAllocation(1, 0.6, True, samples)


def test_a_tensor_parallel_engine_takes_no_more_samples_than_it_gets_or_has_states_for(choose):
    """At TP 2, a GPU holds 16 heads of 128 x 128 floats for each of Qwen3.5's 30 recurrences."""
    node, many = "cluster.gpus_per_node=8", "grpo.num_prompts_per_step=320"
    tp_2, tp_8 = (f"{VLLM}.tensor_parallel_size={size}" for size in (2, 8))
    assert choose(QWEN3_5_35B, node, tp_2).samples == 512 // 4
    assert choose(QWEN3_5_35B, node, tp_8, many).samples == 1024
    crowded = choose(QWEN3_5_35B, node, tp_2, many, gib=80).samples
    left_by_weights = 0.6 * 80 * GIB - 35e9
    assert 0.1 < crowded * 30 * 16 * 128 * 128 * 4 / left_by_weights < 0.5


def test_an_engine_is_not_throttled_by_weights_that_the_plan_overestimates(choose):
    """In bfloat16, the weights would take 65 GiB of the 48 or 72 that the engine may use."""
    fp8 = (f"{VLLM}.precision=fp8", "loss_fn.use_importance_sampling_correction=true")
    more = f"{VLLM}.gpu_memory_utilization=0.9"
    in_bfloat16 = choose(QWEN3_5_35B, more, gib=80).samples
    assert choose(QWEN3_5_35B, more, *fp8, gib=80).samples > 4 * in_bfloat16
    assert choose(QWEN3_5_35B, gib=80).samples == 512


def test_each_replica_of_hsdp_needs_room_for_the_whole_state(choose):
    four_billion, node = GEMMA3_1B | {"intermediate_size": 40_000}, "cluster.gpus_per_node=8"
    saving = "policy.dtensor_cfg.activation_checkpointing=true"
    replicas = (f"policy.dtensor_cfg.dp_replicate_size={size}" for size in (1, 8))
    sleeps = [choose(four_billion, node, saving, hsdp, gib=80).sleeps for hsdp in replicas]
    assert sleeps == [False, True]


@pytest.mark.parametrize(
    ("configured", "samples"),
    [("{}", 1024), ("{max_num_seqs: 1200}", 1200), ("{max_num_batched_tokens: 512}", 512)],
)
def test_no_cache_is_held_for_samples_that_must_wait(choose, configured, samples):
    many, kwargs = "grpo.num_prompts_per_step=320", f"policy.generation.vllm_kwargs={configured}"
    assert choose(SMALL, many, kwargs).samples == samples


def test_an_engines_memory_covers_the_sampler_and_the_copies_of_a_sync(choose):
    """512 samples' logits four times in float32, and the embedding twice in bfloat16."""
    allocation = choose(QWEN3_5_SLICE, f"{VLLM}.engines_per_gpu=1")
    weights, logits, copies = 2 * 1.97e9, 16 * 512 * 248_320, 4 * 2048 * 248_320
    besides = allocation.memory_fraction * 139 * GIB - allocation.cache_bytes
    assert besides == pytest.approx(weights + logits + copies + 4 * GIB, rel=0.01)


def test_more_engines_than_fit_are_refused(choose):
    with pytest.raises(UserError, match=r"engines_per_gpu=8 needs 6\d GiB, .* gives 48; use auto"):
        choose(GEMMA3_1B, f"{VLLM}.engines_per_gpu=8", gib=80)
