"""`nemo-rl plan --choose` ranks the layouts that fit, and its shortcuts change no answer."""

import random
import re
from dataclasses import replace

import pytest

from benchmarks.predicted_time import LENGTHS, TOLERANCE, predicted
from fixtures import real_shapes, tiny
from nemo_rl.batch.microbatches import Pipeline
from nemo_rl.cli import main
from nemo_rl.config.load import load_config
from nemo_rl.config.policy import LoraConfig
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.layout import Layout, clashes
from nemo_rl.plan import step_time
from nemo_rl.plan.choose import AXES as CHOSEN
from nemo_rl.plan.choose import candidates
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.planning import make_chooser
from nemo_rl.plan.shapes import count_rank_parameters
from nemo_rl.plan.sizes import ModelSizes
from tests.distributed.cases import SCOPES, TE
from tests.plans import AXES, BUDGET, H100, plan_of, plan_offline_with_cached_shapes, recipe

GEMMA = "grpo-gemma3-1b*tp1"
SIX_GEMMA_BLOCKS = real_shapes.GEMMA3_27B | {"num_hidden_layers": 6, "vocab_size": 4096}
DEEP_SMALL_MOE = real_shapes.SMALL_MOE | {"num_hidden_layers": 24}
RECOMPUTING = {"dtensor_cfg": {"activation_checkpointing": True}}
ON_THE_FASTEST_HOST, ON_THE_SLOWEST_HOST = {"launch": 0.0036}, {"launch": 0.0058}
WITH_TE, GRAPHED = {"backend": TE}, {"cuda_graph_scope": SCOPES}
WITH_EXTRAS = [
    ("llama", "lora"),
    ("nemotron_h", "lora"),
    ("gemma3", "frozen"),
    ("qwen3_5_moe", "trained"),
    ("qwen3", "score head"),
    ("nemotron_h", "mtp"),
]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    plan_offline_with_cached_shapes(monkeypatch)


def chooser_of(pattern, *overrides):
    return make_chooser(load_config(recipe(pattern), [H100, *overrides]))


def random_layouts(model, count):
    """Yield layouts with their ranks. Three ranks divide few shapes, so FSDP must pad for them."""
    draw = random.Random(0)
    while count:
        sizes = {key: draw.choice((1, 2, 2, 4)) for key in CHOSEN if key.endswith("size")}
        if not model.dimensions.splittable:
            sizes = {"dp_replicate_size": sizes["dp_replicate_size"]}
        layout, ranks = Layout(**sizes, max_length=64), draw.choice((8, 24, 64))
        if not any(clashes(layout, ranks, model.dimensions)):
            count -= 1
            yield layout, ranks


@pytest.mark.parametrize(
    ("family", "extra", "count"),
    [
        *((family, extra, 1) for family, extra in WITH_EXTRAS),
        *(pytest.param(family, extra, 8, marks=pytest.mark.slow) for family, extra in WITH_EXTRAS),
        *(pytest.param(family, None, 8, marks=pytest.mark.slow) for family in tiny.FAMILIES),
    ],
)
def test_arithmetic_gives_the_counts_of_the_real_parallelizer(tmp_path, family, extra, count):
    has_tower = extra in ("frozen", "trained")
    tiny.model_config(family, images=has_tower).save_pretrained(tmp_path)
    model = ModelConfig.read(tmp_path, {}).with_tower(extra != "trained", has_tower)
    if extra == "mtp":
        model = replace(
            ModelConfig.read(tmp_path, {"num_nextn_predict_layers": 1}), trains_mtp=True
        )
    model = model.with_score_head(seed=0) if extra == "score head" else model
    model = model.with_lora(LoraConfig(enabled=extra == "lora"), seed=0)
    sizes = ModelSizes(model, 64)
    for layout, ranks in random_layouts(model, count):
        assert sizes.counts(layout, ranks) == count_rank_parameters(model, layout, ranks), layout


def test_trying_another_layout_builds_no_model(monkeypatch):
    chooser = chooser_of("grpo-mixtral*")
    assert chooser.plan({})
    monkeypatch.setattr(CausalLM, "__init__", lambda *_, **__: pytest.fail("built a model"))
    assert chooser.plan({f"{AXES}.expert_parallel_size": 4})


@pytest.mark.slow
def test_the_fastest_layout_for_235b_has_the_plan_that_a_run_would_make():
    name = "pretrain-qwen3-235b*gb200"
    overrides = ("policy.fp8_cfg.recipe=blockwise", "cluster={num_nodes: 16, gpus_per_node: 8}")
    (best,) = chooser_of(name, *overrides).fastest(1)
    real = plan_of(name, *overrides, *(f"{key}={size}" for key, size in best.change.items()))
    assert real.parameter_counts == best.plan.parameter_counts
    assert real.phases == best.plan.phases and not real.problems


@pytest.mark.parametrize(
    ("gpus", "gib"), [(2, 20), pytest.param(8, 14, marks=pytest.mark.slow)], ids=str
)
def test_the_search_finds_what_trying_every_layout_finds(gpus, gib):
    cluster = f"cluster={{gpus_per_node: {gpus}, gpu_type: {gib}GiB}}"
    chooser = chooser_of(GEMMA, cluster, "policy.max_total_sequence_length=8192")
    choices = [
        chooser.choice({f"{AXES}.{key}": getattr(layout, key) for key in CHOSEN})
        for layout in candidates(chooser.config, chooser.model.dimensions)
    ]
    assert None in choices, "memory must rule some out"
    ranked = sorted((choice.is_tight, choice.time.total) for choice in choices if choice)
    assert [(choice.is_tight, choice.time.total) for choice in chooser.fastest(5)] == ranked[:5]


@pytest.mark.parametrize(("experts", "least"), [("torch", 1), ("te", 8)])
def test_no_rank_is_given_more_of_transformer_engines_experts(experts, least):
    chooser = chooser_of("sft-qwen3.5*", f"policy.backend.experts={experts}")
    layouts = candidates(chooser.config, chooser.model.dimensions)
    assert min(layout.expert_parallel_size for layout in layouts) == least


def test_a_layout_that_barely_fits_gives_way_to_a_slower_one():
    one_gpu = (
        "cluster.gpus_per_node=1",
        "policy.generation.backend=transformers",
        f"{BUDGET}=8192",
    )
    (roomy,) = chooser_of(GEMMA, *one_gpu).fastest(1)
    gib = roomy.plan.phases["training"].total / GIB + 0.1
    first, *_, last = chooser_of(GEMMA, *one_gpu, f"cluster.gpu_type={gib:.2f}GiB").fastest(5)
    assert last.change == roomy.change != first.change and last.time.total < first.time.total


def test_the_printed_overrides_mend_a_layout_that_the_model_cannot_have(capsys):
    words = ["plan", "--config", str(recipe(GEMMA)), H100, f"{AXES}.tensor_parallel_size=8"]
    assert main([*words, "--choose"]) == 0
    out = capsys.readouterr().out
    assert "Assumed, not measured: 360 GB/s within 8 GPU(s), 40 GB/s over the network" in out
    seconds = [float(row.split()[-3]) for row in re.findall(r"^ *\d .*%$", out, re.MULTILINE)]
    assert len(seconds) == 5 and seconds == sorted(seconds) and "yours" not in out
    assert main([*words, *out.splitlines()[-1].split()]) == 0
    assert out.startswith(capsys.readouterr().out.removesuffix("It fits on H100.\n"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        pytest.param(f"{BUDGET}=1000000", f"\n  {BUDGET}=auto", marks=pytest.mark.slow),
        ("policy.max_total_sequence_length=40000", "beyond the model's 8192 positions"),
    ],
)
def test_what_no_layout_can_mend_is_named(capsys, override, message):
    words = ["plan", "--choose", "--config", str(recipe("grpo-smollm2*")), "cluster.gpu_type=24GiB"]
    assert main([*words, "cluster.host_memory_gib=16", override]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_same_transfers_take_longer_between_nodes():
    def transfers(gpus_per_node, **axes):
        cluster = f"cluster={{num_nodes: {4 // gpus_per_node}, gpus_per_node: {gpus_per_node}}}"
        chooser = chooser_of(GEMMA, cluster)
        layout = replace(chooser.config.policy.layout, **axes)
        return chooser.timer(chooser.config).update(layout, 16384).transfers

    # FSDP sends 3/4 of 1B weights twice in bfloat16 and once in float32, for 4 micro-batches. They
    # take less time than the computation, so that only a fifth counts.
    assert transfers(4) == pytest.approx(4 * 0.75 * 8e9 / 360e9 / 5, rel=0.01)
    assert transfers(1, context_parallel_size=4) > 5 * transfers(4, context_parallel_size=4)


def update_on_four_gpus(**axes):
    """Predict Gemma3-1B's update on 16 x 16,384 tokens. It has 26 blocks of width 1,152."""
    chooser = chooser_of(GEMMA, "cluster.gpus_per_node=4")
    layout = replace(chooser.config.policy.layout, **axes)
    return chooser.timer(chooser.config).update(layout, 16384)


def test_each_axis_sends_the_bytes_that_were_counted_by_hand():
    def sent(**axes):
        return update_on_four_gpus(**axes).transfers * 360e9

    # FSDP sends 8 bytes for each of 1B weights, and a fifth of that does not overlap.
    fsdp = 8e9 / 5
    # A rank sends half of its weights within its replica, and its half of the gradients across.
    assert sent(dp_replicate_size=2) == pytest.approx(4 * (fsdp / 2 + 4e9 / 2 / 5), rel=0.01)
    # Forward and backward, each of 52 modules gathers and scatters half of the hidden states.
    tp = 2 * 52 * 2 * (16384 * 1152 * 2) / 2
    with_tp = sent(tensor_parallel_size=2, sequence_parallel=True)
    assert with_tp == pytest.approx(8 * (fsdp / 4 + tp), rel=0.01)
    # A stage sends hidden states and gradients, and the busiest has a little over half the work.
    by_fsdp = sent(pipeline_parallel_size=2) / 8 - 2 * 16384 * 1152 * 2
    assert 0.5 < by_fsdp / (fsdp / 2) < 0.55


def test_each_of_two_stages_waits_for_one_of_its_eight_micro_batches():
    whole, staged = update_on_four_gpus(), update_on_four_gpus(pipeline_parallel_size=2)
    assert 1 < staged.compute / whole.compute < 1.1
    assert staged.bubble == pytest.approx((staged.compute + staged.transfers) / 8, rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        GEMMA,
        "pretrain-qwen3-235b*gb200",
        *(
            pytest.param(it, marks=pytest.mark.slow)
            for it in ("sft-qwen3.5*", "grpo-nanov3*", "rm-*")
        ),
    ],
)
@pytest.mark.parametrize("stages", [2, 4])
def test_no_other_size_of_a_pipelines_micro_batches_is_much_faster(monkeypatch, name, stages):
    chooser = make_chooser(load_config(recipe(name), []))
    timer, own = chooser.timer(chooser.config), chooser.config.policy.layout
    experts = min(own.expert_parallel_size, timer.ranks // stages)
    layout = replace(own, pipeline_parallel_size=stages, expert_parallel_size=experts)
    chosen = timer.update(layout, 16384 * layout.cp_tp_size).total
    monkeypatch.setattr(step_time, "pipeline_of", lambda *_: Pipeline(stages, 10**9))
    others = (timer.update(layout, 2**power * layout.cp_tp_size).total for power in range(9, 15))
    assert chosen < 1.05 * min(others)


@pytest.mark.slow
def test_the_dispatcher_is_kept_and_its_own_traffic_is_counted():
    """Under EP 2, 4 of a token's 8 copies leave in each of 2 passes, or if fused, one in 3."""
    seconds = {}
    for dispatcher in ("all_to_all", "fused"):
        chooser = chooser_of("sft-qwen3.5*", f"policy.backend.dispatcher={dispatcher}")
        layout = Layout(expert_parallel_size=2, dispatcher=dispatcher)
        seconds[dispatcher] = chooser.timer(chooser.config)._expert_transfers(layout)
        whole = chooser.timer(chooser.config)._activation_transfers(layout)
        assert whole == pytest.approx(2 * seconds[dispatcher]), "EP sends bfloat16"
        assert chooser.fastest(1)[0].plan.config.policy.layout.dispatcher == dispatcher
    assert seconds["fused"] / seconds["all_to_all"] == pytest.approx(3 / (2 * 4), rel=0.01)


@pytest.mark.parametrize(
    ("shape", "length", "settings", "seconds"),
    [
        (real_shapes.GEMMA3_1B, 2048, {}, 0.124),
        (real_shapes.GEMMA3_1B, 16384, {}, 0.238),
        (real_shapes.GEMMA3_1B, 32768, {}, 0.486),
        (real_shapes.QWEN3_5_SLICE, 8192, {}, 0.095),
        (real_shapes.QWEN3_5_SLICE, 16384, {}, 0.171),
        (real_shapes.QWEN3_5_SLICE, 32768, {}, 0.366),
        (real_shapes.NEMOTRON_SLICE, 4096, {}, 0.054),
        (real_shapes.NEMOTRON_SLICE, 8192, {}, 0.084),
        (real_shapes.NEMOTRON_SLICE, 16384, {}, 0.157),
        (real_shapes.NEMOTRON_SLICE, 225_280, RECOMPUTING, 225_280 / 41_640),
        (real_shapes.GEMMA3_1B, 2048, ON_THE_SLOWEST_HOST, 0.150),
        (real_shapes.NEMOTRON_SLICE, 4096, ON_THE_SLOWEST_HOST, 0.059),
        (SIX_GEMMA_BLOCKS, 4096, {"samples": 4}, 0.432),
        (SIX_GEMMA_BLOCKS, 4096, {"samples": 4, "fp8_cfg": {"enabled": True}}, 0.294),
        (DEEP_SMALL_MOE, 512, {"samples": 2} | ON_THE_FASTEST_HOST, 0.087),
        (DEEP_SMALL_MOE, 512, {"samples": 2} | ON_THE_FASTEST_HOST | WITH_TE, 0.336),
        (DEEP_SMALL_MOE, 512, {"samples": 2} | ON_THE_FASTEST_HOST | WITH_TE | GRAPHED, 0.229),
    ],
)
def test_predictions_stay_near_the_measured_passes(shape, length, settings, seconds):
    assert predicted(shape, length, "H200", **settings) == pytest.approx(seconds, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("QWEN3_NEXT_SLICE", 0.068),
        ("QWEN3_VL_SLICE", 0.114),
        ("QWEN2_5_VL_SLICE", 0.119),
        ("GLM4_5_SLICE", 0.193),
        ("GLM4_SLICE", 0.118),
        ("MISTRAL_SLICE", 0.120),
        ("MIXTRAL_SLICE", 0.107),
        ("MINIMAX_M2_SLICE", 0.120),
        ("GPT_OSS_SLICE", 0.088),
        ("DEEPSEEK_V3_SLICE", 0.196),
        ("GEMMA4_SLICE", 0.391),
        ("GEMMA2_SLICE", 0.301),
    ],
)
def test_each_familys_prediction_stays_near_a_pass_that_no_rate_was_fitted_to(name, seconds):
    (length,) = LENGTHS[name]
    prediction = predicted(getattr(real_shapes, name), length, "H200")
    assert prediction == pytest.approx(seconds, rel=TOLERANCE)
