"""These tests run `nemo-rl plan` on real models' shapes, and the same checks at a run's start."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import planned_memory
from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.config.load import load_config
from nemo_rl.plan import planning
from nemo_rl.plan.estimate import estimate
from nemo_rl.plan.gpus import GIB, Gpu, known_gpu
from nemo_rl.policy.memory_estimate import RankParameterCounts, transient_bytes
from nemo_rl.run import generation, launch
from tests.plans import (
    AXES,
    BUDGET,
    H100,
    RECIPES,
    VLLM,
    plan_of,
    plan_offline_with_cached_shapes,
    recipe,
)

CPU = torch.device("cpu")
# The other recipes take seconds each to shard, and are planned only in the slow tier.
QUICK_RECIPES = ("grpo-smollm2*", "grpo-gemma3-1b*", "grpo-qwen3.5*", "*-long.yaml")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    plan_offline_with_cached_shapes(monkeypatch)


def in_its_tier(path):
    is_quick = any(path.match(pattern) for pattern in QUICK_RECIPES)
    return pytest.param(path.stem, marks=() if is_quick else pytest.mark.slow)


@pytest.fixture
def command(capsys):
    def plan(pattern, *overrides):
        status = main(["plan", "--config", str(recipe(pattern)), H100, *overrides])
        return status, *capsys.readouterr()

    return plan


@pytest.mark.parametrize("name", [in_its_tier(path) for path in RECIPES])
def test_each_recipe_fits(command, name):
    gpu = load_config(recipe(name)).cluster.gpu_type or "H100"
    status, out, _ = command(name, f"cluster.gpu_type={gpu}")
    assert status == 0 and out.endswith(f"It fits on {gpu}.\n")


@pytest.mark.parametrize("stages", [1, 2])
def test_a_trained_mtp_head_adds_its_blocks_to_the_last_stage(tmp_path, stages):
    config = tiny.model_config("nemotron_h")
    config.num_nextn_predict_layers = 1
    config.save_pretrained(tmp_path)
    overrides = (
        f"policy.model_name={tmp_path}",
        "policy.fp8_cfg={enabled: true, recipe: mxfp8, emulate: true}",
        "policy.max_total_sequence_length=64",
        f"cluster.gpus_per_node={stages}",
        f"{AXES}.pipeline_parallel_size={stages}",
    )
    without, with_head = (
        plan_of("grpo-smollm2*", *overrides, f"policy.train_mtp_head={trains}")
        for trains in (False, True)
    )
    before, after = without.parameter_counts[-1], with_head.parameter_counts[-1]
    assert after.blocks[:-2] == before.blocks and after.block_numbers == before.block_numbers
    assert with_head.stage_peaks[-1] > without.stage_peaks[-1]
    assert with_head.stage_peaks[:-1] == without.stage_peaks[:-1]


def test_what_is_printed(command):
    """27.01B parameters in float32 on 128 ranks are 0.79 GiB each, and vLLM gets 0.6 of 79.1."""
    _, out, _ = command("grpo-gemma3-27b*long")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {
        "Model: google/gemma-3-27b-it, 27.01B parameters",
        "Mesh: 128 rank(s) = 1 replicate x 16 shard x 1 CP x 8 TP with SP",
        "Vocabulary: 262,208 + 64 rows of padding",
        "GiB on each GPU training the sync generation",
        "weights 0.8 0.8 -",
        "gradients 0.8 - -",
        "optimizer 1.6 - -",
        "reference model 0.4 - -",
        "vLLM 3.0 15.6 47.5",
    } <= set(lines)


@pytest.mark.parametrize(
    ("pattern", "overrides", "measured"),
    [
        ("grpo-gemma3-1b*tp1", [f"{BUDGET}=16384"], 29.8),
        ("grpo-gemma3-1b*tp1", [f"{BUDGET}=16384", "cluster.gpus_per_node=1"], 45.8),
        ("grpo-gemma3-27b*long", [f"{BUDGET}=131072"], 23.7),
        ("grpo-qwen3.5*cp2", [f"{BUDGET}=4096"], 57.4),
        ("sft-nanov3*", [f"{BUDGET}=225280"], 22.3),
    ],
)
def test_estimates_stay_near_the_peaks_of_the_benchmark(pattern, overrides, measured):
    training = plan_of(pattern, *overrides).phases["training"]
    planned = training.total - training.engines - training.overhead
    assert planned / GIB == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(("ep", "load"), [(16, 5), (2, 2), (1, 1)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_random_routers_are_planned_to_overload_one_ep_rank(ep, load, checkpointing):
    """A token visits 8 experts. Each saves its input and output of 2,048, and 2 x 512 units."""
    (counts,) = plan_of("grpo-qwen3.5*cp2").parameter_counts
    axes = f"{AXES}={{expert_parallel_size: {ep}, activation_checkpointing: {checkpointing}}}"
    pretrained = load_config(recipe("grpo-qwen3.5*cp2"), [axes, "policy.precision=bfloat16"]).policy
    even, skewed = (
        max(peak.activations for peak in transient_bytes(counts, policy, 16, 2)[1:])
        for policy in (pretrained, pretrained.model_copy(update={"init": "random"}))
    )
    bytes_per_token = 2 * 8 * (2 * 2048 + 2 * 512)
    assert skewed - even == (load - 1) * 2 * bytes_per_token  # Their gradients take as much.


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "gpu", "stages"), [(16, "GB200", 2), (8, "GB300", 1)])
def test_the_235b_recipes_take_micro_batches_that_leave_room_for_uneven_routing(nodes, gpu, stages):
    plan = plan_of(f"pretrain-qwen3-235b*-{nodes}n4g*{gpu.lower()}", f"cluster.gpu_type={gpu}")
    assert (plan.tokens, len(plan.stage_peaks)) == (16384, stages)


@pytest.mark.parametrize(
    ("recomputing", "fullest"), [pytest.param(False, 0, marks=pytest.mark.slow), (True, 1)]
)
def test_the_fullest_stage_is_reported(command, recomputing, fullest):
    """The first stage has two micro-batches' activations, and the last has the logits."""
    axes = f"{AXES}={{pipeline_parallel_size: 2, activation_checkpointing: {recomputing}}}"
    overrides = (axes, "cluster.gpus_per_node=2", f"{BUDGET}=4096")
    plan = plan_of("grpo-smollm2*", *overrides)
    assert (
        plan.phases["training"].total == plan.stage_peaks[fullest] > plan.stage_peaks[1 - fullest]
    )
    assert plan.phases["training"].weights == 4 * plan.parameter_counts[fullest].held
    _, out, _ = command("grpo-smollm2*", *overrides)
    assert f"the table has stage {fullest}, the fullest" in out
    assert "2% of an update, if it has 64 micro-batch(es) of 4,096 tokens" in out


@pytest.mark.slow
def test_the_stage_with_least_room_sizes_every_stages_micro_batches():
    plan = plan_of("sft-qwen3.5*", f"{AXES}={{pipeline_parallel_size: 2, expert_parallel_size: 4}}")
    alone = [estimate(plan.config, plan.model, [it], plan.gpu) for it in plan.parameter_counts]
    assert plan.tokens == alone[0].tokens < alone[1].tokens


@pytest.mark.slow
def test_the_memory_benchmark_trains_the_fullest_stage(config_file):
    overrides = ["cluster={gpus_per_node: 4, gpu_type: H100}", f"{AXES}.pipeline_parallel_size=2"]
    overrides += [
        "policy.precision=float32",
        f"{BUDGET}=128",
        "policy.max_total_sequence_length=64",
    ]
    plan = planning.make_plan(load_config(config_file, overrides))
    for stage, peaks in enumerate(([1, 0], [0, 1])):
        with planned_memory.lone_trainer(replace(plan, stage_peaks=peaks), CPU) as trainer:
            assert RankParameterCounts.of(trainer.policy.model) == plan.parameter_counts[stage]
        planned_memory.train(replace(plan, stage_peaks=peaks), CPU)


def test_a_whole_gpu_stays_near_what_the_one_gpu_recipe_held():
    plan = plan_of("grpo-smollm2*")
    training = plan.phases["training"]
    assert (plan.tokens, plan.allocation.engines) == (32768, 4)
    assert [training.engines / GIB, training.total / GIB] == pytest.approx([18.4, 52.7], rel=0.15)


@pytest.mark.parametrize(
    ("override", "copies"),
    [
        ("grpo.seed=1", (1, 1, 2, 0.5)),
        ("loss_fn.reference_policy_kl_penalty=0", (1, 1, 2, 0)),
        (f"{AXES}.dp_replicate_size=2", (2, 2, 4, 1)),
        (f"{AXES}.cpu_offload=true", (0, 0, 0, 0)),
        ("policy.optimizer.kwargs.amsgrad=true", (1, 1, 3, 0.5)),
        ("policy.optimizer.kwargs={capturable: true, foreach: true}", (1, 1, 2, 0.5)),
        ("policy.optimizer={_override_: true, name: torch.optim.SGD, kwargs: {}}", (1, 1, 0, 0.5)),
        ("policy.optimizer.name=not_installed.FusedAdam", (1, 1, 2, 0.5)),
    ],
)
def test_persistent_state_in_copies_of_a_ranks_float32_weights(override, copies):
    phase = plan_of("grpo-smollm2*", "cluster.gpus_per_node=4", override).phases["training"]
    held = (phase.weights, phase.gradients, phase.optimizer, phase.reference)
    assert held == pytest.approx([count * 4 * 361_821_120 / 4 for count in copies], rel=1e-3)


@pytest.mark.parametrize(
    ("pattern", "overrides", "problem", "suggestion"),
    [
        ("grpo-smollm2*", [f"{BUDGET}=131072"], "training needs", f"{BUDGET}=auto"),
        ("grpo-gemma3-1b*tp1", ["cluster.gpu_type=8GiB"], "gives 4.8", "utilization="),
        ("grpo-smollm2*", [f"{VLLM}.gpu_memory_utilization=0.01"], "gives 0.8", "utilization=0.6"),
        (
            "grpo-smollm2*",
            ["cluster.gpu_type=16GiB", "policy.max_total_sequence_length=8192"],
            "training needs",
            "activation_checkpointing=true",
        ),
        pytest.param(
            "sft-qwen3.5*", ["cluster.gpu_type=L40S"], "44.3", "num_nodes=2", marks=pytest.mark.slow
        ),
    ],
)
def test_each_suggestion_that_is_offered_fits(command, pattern, overrides, problem, suggestion):
    status, out, error = command(pattern, *overrides)
    assert status == 2 and "total" in out and "It fits" not in out
    assert problem in error and suggestion in error
    for line in re.findall(r"^  (\S+=.*)", error, re.MULTILINE):
        assert command(pattern, *overrides, *line.split())[0] == 0


def test_suggestions_that_are_only_tried_give_no_notices(command):
    """Among them is context parallelism over 4 and 8 ranks, on nodes of 2."""
    nodes = "cluster={num_nodes: 4, gpus_per_node: 2}"
    status, _, error = command("grpo-smollm2*", nodes, f"{BUDGET}=131072")
    assert status == 2 and error.startswith("error:")


def test_only_vllm_is_held_to_its_memory_fraction():
    fraction = f"{VLLM}.gpu_memory_utilization=0.01"
    assert plan_of("grpo-smollm2*", fraction).problems
    assert not plan_of("grpo-smollm2*", fraction, "policy.generation.backend=transformers").problems
    in_process = ("policy.generation.backend=auto", "cluster.in_process=true")
    assert not plan_of("grpo-smollm2*", fraction, *in_process).problems


def test_generation_apart_is_planned_apart():
    apart = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 4}}"
    phases = plan_of("grpo-gemma3-1b*tp1", apart).phases
    assert phases["training"].weights == pytest.approx(4 * 0.9999e9 / 4, rel=1e-3)
    assert phases["training"].engines == 0
    assert phases["generation"].total == phases["generation"].engines > 2e9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{AXES}.tensor_parallel_size=8", "does not divide the 4 attention heads"),
        (f"{VLLM}.tensor_parallel_size=8", "does not fit the model's 4 attention heads"),
        ("policy.max_total_sequence_length=40000", "beyond the model's 32768 positions"),
        ("cluster.gpu_type=H1000", "did you mean H100?"),
    ],
)
def test_a_mistake_is_named(command, override, message):
    status, _, error = command("grpo-gemma3-1b*tp1", override)
    assert status == 2 and message in error


@pytest.mark.parametrize(
    ("name", "gpu", "gib"),
    [
        ("NVIDIA H100 80GB HBM3", "H100", 79.1),
        ("gb200", "GB200", 184),
        ("NVIDIA B200", "B200", 178.3),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB", 39.3),
        ("A100-40G", "A100-40GB", 39.3),
        ("A100-80G", "A100", 79.1),
        ("47.5 GiB", "GPU", 47.5),
    ],
)
def test_names_of_gpus(name, gpu, gib):
    assert known_gpu(name)[:2] == (gpu, int(gib * GIB))


@pytest.mark.parametrize(
    ("device", "gpus", "name"), [("auto", 1, "mine"), ("auto", 0, "H100"), ("cpu", 1, "H100")]
)
def test_a_plan_is_for_the_local_gpu_and_joins_no_cluster(device, gpus, name, monkeypatch):
    gpu = SimpleNamespace(name="mine", major=9, minor=0, total_memory=50 * GIB)
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    monkeypatch.setattr(planning, "gpu_name", lambda _: pytest.fail("it was asked"))
    cuda = SimpleNamespace(device_count=lambda: gpus, get_device_properties=lambda _: gpu)
    monkeypatch.setattr(planning, "torch", SimpleNamespace(cuda=cuda))
    plan = plan_of("grpo-smollm2*", "cluster.gpu_type=null", f"cluster.device={device}")
    assert plan.gpu.name == name


@pytest.mark.parametrize(
    ("in_ray", "configured", "gib"),
    [
        ("H200", "H100", 139.7),
        ("A100", None, 79.1),
        ("A100", "A100-40GB", 39.3),
        ("H100", "93GiB", 93),
        ("Z9", "H100", 79.1),
    ],
)
def test_rays_gpus_count_and_gpu_type_may_give_their_size(in_ray, configured, gib, monkeypatch):
    monkeypatch.setattr(planning, "cluster_address", lambda: "head:6379")
    monkeypatch.setattr(planning, "gpu_name", lambda _: in_ray)
    assert planning._gpu_of_the_run(ClusterConfig(gpu_type=configured)).bytes == int(gib * GIB)


@pytest.mark.parametrize(("checked", "status"), [(True, 2), (False, 7)])
def test_a_run_that_cannot_fit_is_refused_before_it_takes_a_gpu(
    config_file, monkeypatch, capsys, checked, status
):
    def open_cluster(*_):
        raise SystemExit(7)

    monkeypatch.setattr(generation, "choose_device_type", lambda _: "cuda")
    monkeypatch.setattr(planning, "_local_gpu", lambda _: Gpu("small GPU", GIB))
    monkeypatch.setattr(launch, "open_cluster", open_cluster)
    words = ["grpo", "--config", str(config_file), H100, f"cluster.check_memory={checked}"]
    with pytest.raises(SystemExit, match=str(status)):
        raise SystemExit(main([*words, "policy.generation.backend=transformers"]))
    assert ("does not fit on small GPU" in capsys.readouterr().err) == checked
