"""A pipeline's stages are balanced, and its schedule cannot deadlock."""

import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate, combinations, pairwise, product

import pytest
import torch

from fixtures import tiny
from nemo_rl.batch.microbatches import Pipeline, plan_micro_batches
from nemo_rl.config.policy import LoraConfig, PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import TowerCosts
from nemo_rl.parallel.layout import Layout, check_layout
from nemo_rl.parallel.schedule import Pass, _simulate, schedule, warm_up_passes
from nemo_rl.parallel.stages import parts_by_stage
from nemo_rl.plan.shapes import count_rank_parameters
from nemo_rl.plan.sizes import ModelSizes
from nemo_rl.plan.step_time import MicroBatches
from nemo_rl.policy.backends import prepare
from nemo_rl.policy.memory_estimate import transient_bytes


def layout(stages, virtual=1):
    return Layout(pipeline_parallel_size=stages, virtual_pipeline_parallel_size=virtual)


def run_with_blocking_messages(steps, parts):
    """Return the passes that run, if a stage can do nothing until its messages have been taken."""
    places, delivered, ran = [0] * len(steps), set(), []
    while any(place < len(own) for place, own in zip(places, steps, strict=True)):
        before = sum(places) + len(delivered)
        now = {
            stage: own[at]
            for stage, (own, at) in enumerate(zip(steps, places, strict=True))
            if own[at:]
        }
        posted = Counter(message for step in now.values() for message in step.messages)
        for message in (message for message, ends in posted.items() if ends == 2):
            assert message.source in ran
            delivered.add(message)
        for stage, (messages, run) in now.items():
            if delivered.issuperset(messages):
                places[stage] += 1
                if run:
                    needs_input = run.part != (parts - 1 if run.is_backward else 0)
                    assert needs_input == any(message.target == run for message in delivered)
                    assert not run.is_backward or Pass(*run[:2]) in ran
                    ran.append(run)
        assert sum(places) + len(delivered) > before, "the stages wait for each other"
    return ran


@pytest.mark.parametrize(("stages", "virtual"), [(1, 1), *product((2, 3, 5), (1, 2, 3))])
def test_any_number_of_micro_batches_runs_even_if_every_send_blocks(stages, virtual):
    for count, with_backward in product(range(2 * stages + 2), (False, True)):
        steps = schedule(count, stages, virtual, with_backward)
        expected = product(range(count), range(stages * virtual), {False, with_backward})
        assert sorted(run_with_blocking_messages(steps, stages * virtual)) == sorted(expected)


@pytest.mark.parametrize(("stages", "virtual"), [(1, 1), (4, 1), (4, 2)])
def test_a_stage_holds_as_many_passes_as_the_plan_says(stages, virtual):
    for stage, steps in enumerate(schedule(16, stages, virtual, True)):
        held = accumulate(-1 if run.is_backward else 1 for _, run in steps if run)
        assert max(held) == warm_up_passes(stage, stages, virtual) + 1


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cut_has_a_cheaper_costliest_part(seed):
    rng = random.Random(seed)
    blocks, head = [rng.choice([1, 2, 7]) for _ in range(9)], rng.choice([0, 9])
    stages, virtual = rng.choice([(2, 1), (3, 1), (2, 2), (3, 3)])

    def costliest(cuts):
        return max(sum(blocks[start:stop]) + head * (stop == 9) for start, stop in pairwise(cuts))

    by_stage = parts_by_stage(layout(stages, virtual), blocks, head)
    parts = sorted(part for of_stage in by_stage for part in of_stage)
    assert [number for part in parts for number in part.blocks] == [*range(9)]
    assert all(part.blocks and part in by_stage[part.number % stages] for part in parts)
    least = min(costliest([0, *cuts, 9]) for cuts in combinations(range(1, 9), len(parts) - 1))
    assert costliest([0, *(part.blocks.stop for part in parts)]) == least


def model_of(folder, family, **changes):
    tiny.model_config(family, **changes).save_pretrained(folder)
    return ModelConfig.read(folder, {})


def test_the_blocks_that_take_a_towers_features_stay_in_its_part():
    config = tiny.model_config("qwen3_vl", num_hidden_layers=4)
    config.vision_config.deepstack_visual_indexes = [0, 1, 2]
    model = CausalLM(config)
    assert [part.blocks for (part,) in model.stage_parts(layout(2, 1))] == [range(3), range(3, 4)]
    with pytest.raises(UserError, match="would part the first 3 of the 4 blocks of qwen3_vl"):
        check_layout(layout(3, 1), 3, model.dimensions)


def test_a_large_head_and_long_attention_count_for_what_they_cost(tmp_path):
    def sizes(family, length, **changes):
        model = CausalLM(model_of(tmp_path, family, num_hidden_layers=6, **changes).parsed)
        by_stage = model.stage_parts(Layout(pipeline_parallel_size=2, max_length=length))
        return [len(part.blocks) for (part,) in by_stage]

    assert (sizes("llama", 8), sizes("llama", 8, vocab_size=2500)) == ([3, 3], [5, 1])
    kinds = {"layer_types": ["full_attention"] * 2 + ["sliding_attention"] * 4}
    assert (sizes("gemma3_text", 8, **kinds), sizes("gemma3_text", 99_999, **kinds)) == (
        [3, 3],
        [1, 5],
    )


def test_the_plan_counts_each_stage(tmp_path):
    model = model_of(tmp_path, "llama", num_hidden_layers=6)
    (whole,), stages = (count_rank_parameters(model, layout(it), it) for it in (1, 3))
    table, blocks = whole.head_rows * model.costs.width, 2 * whole.blocks[0]
    assert [stage.held - blocks for stage in stages] == [table, 0, whole.outside_blocks]
    assert [stage.head_rows for stage in stages] == [0, 0, whole.head_rows]
    assert [stage.in_flight for stage in (*stages, whole)] == [3, 2, 1, 1]
    assert [len(stage.costs.saved_activations) for stage in stages] == [2, 2, 2]


@pytest.mark.parametrize(("stages", "virtual"), [(1, 1), (2, 1), (2, 2), (3, 2), (2, 3)])
def test_the_plan_counts_a_trained_tower_as_often_as_the_schedule_holds_it(stages, virtual):
    first_stage = schedule(4 * stages, stages, virtual, True)[0]
    passes = [run for _, run in first_stage if run and run.part == 0]
    held = max(accumulate(-1 if run.is_backward else 1 for run in passes))

    axes = {"pipeline_parallel_size": stages, "virtual_pipeline_parallel_size": virtual}
    policy = PolicyConfig(model_name="-", dtensor_cfg=axes)
    model = ModelConfig.of(tiny.model_config("llama", num_hidden_layers=6).to_dict(), {}, "llama")
    counts = ModelSizes(model, 64).counts(policy.layout, stages)[0]
    tower = TowerCosts(is_trained=True, blocks=1, patches_per_token=1, saved_per_patch=1000)
    without, with_tower = (
        transient_bytes(replace(counts, costs=replace(counts.costs, tower=it)), policy, stages, 1)
        for it in (TowerCosts(), tower)
    )
    assert with_tower[0].activations - without[0].activations == 2 * 1000 * held


@pytest.mark.parametrize("micro_batches", [1, 2, 3, 5, 8, 9, 33, 47])
@pytest.mark.parametrize(("stages", "virtual"), [(4, 1), (2, 3), (2, 4), (4, 2), (4, 4), (8, 4)])
def test_the_plans_bubble_is_that_of_the_schedule(micro_batches, stages, virtual):
    orders = [
        [run for _, run in steps if run] for steps in schedule(micro_batches, stages, virtual, True)
    ]
    starts, _ = _simulate(orders, stages * virtual)
    in_micro_batches = (max(starts.values()) + 2) / (3 * virtual)  # A backward pass takes 2 of 3.
    waiting = MicroBatches(micro_batches, 1).waiting(layout(stages, virtual))
    assert in_micro_batches == pytest.approx(micro_batches + waiting)


@pytest.mark.parametrize(
    ("ranks", "sizes", "cause"),
    [
        (4, (3,), "pipeline_parallel_size=3 does not divide the 4 policy workers"),
        (4, (2, 2), "is more than the 2 blocks of llama(.|\n)*virtual_pipeline_parallel_size=1"),
        (4, (2, 10**12), "is more than the 2 blocks(.|\n)*virtual_pipeline_parallel_size=1\n"),
        (4, (1, 2), "interleaves stages, and there is only one"),
    ],
)
def test_stages_that_do_not_fit_are_refused(tmp_path, ranks, sizes, cause):
    with pytest.raises(UserError, match=cause):
        check_layout(layout(*sizes), ranks, model_of(tmp_path, "llama").dimensions)


def test_a_stage_with_nothing_to_train_is_refused(tmp_path):
    lora = LoraConfig(enabled=True, target_modules=["layers.1.*"])
    model = model_of(tmp_path, "llama").with_lora(lora, 0)
    with pytest.raises(UserError, match="stage 0 would have no LoRA adapter"):
        count_rank_parameters(model, layout(2), 2)
    # A run on CPUs has no plan.
    config = PolicyConfig(model_name=str(tmp_path), dtensor_cfg={"pipeline_parallel_size": 2})
    with pytest.raises(UserError, match="stage 0 would have no LoRA adapter"):
        prepare(CausalLM(model.parsed), config, torch.device("cpu"), model.lora)


def test_micro_batches_shrink_to_fill_a_pipeline_but_stay_large_enough_to_be_fast():
    assert Pipeline(1, 4096).budget(65_536, 320_000) == 65_536
    budgets = [Pipeline(4, 4096).budget(65_536, tokens) for tokens in (9_000, 320_000, 10**8)]
    assert budgets == [4096, 10_000, 65_536]


def test_a_budget_lowered_below_the_samples_length_makes_no_empty_micro_batches():
    budget = Pipeline(4, 4096).budget(32_768, 8 * 30_000)
    plan = plan_micro_batches([30_000] * 16, [0] * 16, 2, budget)
    assert budget < 30_000 and [[*map(len, of_rank)] for of_rank in plan] == [[1] * 8] * 2
