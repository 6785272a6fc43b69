"""A Megatron recipe's layout, optimizer and schedule are translated, and keep their meaning."""

import re

import pytest
import torch

from fixtures import tiny
from fixtures.nemo_rl_bases import BASES, write_base
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.files import BUNDLED
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.checks import check_model
from nemo_rl.policy.optimizer import Schedule, build_optimizer

OUR_BASES = {"grpo": "grpo_math_1B.yaml", "ppo": "ppo_math_1B.yaml"}


def megatron(settings="", *overrides, base="grpo"):
    """Load our own base file, with Megatron on and `settings` in its `megatron_cfg`."""
    path = BUNDLED / "configs" / OUR_BASES.get(base, f"{base}.yaml")
    return load_config(path, [f"policy.megatron_cfg={{enabled: true, {settings}}}", *overrides])


def rates(policy, steps):
    optimizer = build_optimizer([torch.zeros(1)], policy.optimizer)
    schedule, seen = Schedule(optimizer, policy.scheduler), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        schedule.advance()
    return seen


def test_the_parallel_sizes_are_translated_and_named(caplog):
    layout = megatron(
        "tensor_model_parallel_size: 2, pipeline_model_parallel_size: 3, context_parallel_size: 4,"
        "expert_model_parallel_size: 8, sequence_parallel: true, activation_checkpointing: true,"
        "moe_enable_deepep: true, env_vars: {MY_SETTING: not-for-the-log}",
        "cluster={gpus_per_node: 8, num_nodes: 3}",
    ).policy.layout
    sizes = {"tensor": 2, "pipeline": 3, "context": 4, "expert": 8}
    for axis, size in sizes.items():
        assert getattr(layout, f"{axis}_parallel_size") == size
        assert f"dtensor_cfg.{axis}_parallel_size={size}" in caplog.text
    assert layout.sequence_parallel and layout.activation_checkpointing and layout.fuses_dispatch
    assert "not-for-the-log" not in caplog.text


def test_the_keys_of_dtensor_give_way_unless_an_override_sets_them(tmp_path):
    write_base(tmp_path, "sft")
    (recipe := tmp_path / "recipe.yaml").write_text("""
defaults: sft.yaml
policy:
  dtensor_cfg: {enabled: false, context_parallel_size: 2, cpu_offload: true}
  megatron_cfg:
    enabled: true
    tensor_model_parallel_size: 4
    optimizer: {lr: 1e-4, adam_beta1: 0.8, weight_decay: 0.3, clip_grad: 0}
""")
    policy = load_config(recipe, ["policy.optimizer=null", "policy.scheduler=null"]).policy
    kwargs = {"lr": 1e-4, "weight_decay": 0.3, "betas": [0.8, 0.98], "eps": 1e-5}
    assert (policy.optimizer.name, policy.optimizer.kwargs) == ("torch.optim.AdamW", kwargs)
    assert not policy.optimizer.decay_norms_and_biases and policy.max_grad_norm is None
    assert policy.layout.cp_tp_size == 4 and not policy.layout.cpu_offload and policy.scheduler
    ours = ["policy.dtensor_cfg.tensor_parallel_size=2", "policy.optimizer.kwargs.lr=0.5"]
    policy = load_config(recipe, ours).policy
    assert (policy.layout.cp_tp_size, policy.optimizer.kwargs) == (2, kwargs | {"lr": 0.5})


def test_the_schedulers_weight_decay_is_the_one_that_applies():
    settings = "scheduler: {start_weight_decay: 0.2, end_weight_decay: 0.2}"
    assert megatron(settings).policy.optimizer.kwargs["weight_decay"] == 0.2


# The peak is 10 and the floor is 2. The warm-up takes 2 steps from 4, and the decay ends at step 6.
@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("lr_decay_style: constant", [4, 7, 10, 10, 10, 10, 10, 10]),
        ("lr_decay_style: constant, lr_decay_iters: null", [4, 7, 10, 10, 10, 10, 10, 10]),
        ("lr_decay_style: constant, lr_warmup_iters: 0", [10] * 8),
        ("lr_decay_style: linear", [4, 7, 10, 8, 6, 4, 2, 2]),
        ("lr_decay_style: linear, lr_warmup_init: 0", [0, 5, 10, 8, 6, 4, 2, 2]),
        ("lr_decay_style: linear, lr_warmup_iters: 0, lr_decay_iters: 4", [10, 8, 6, 4, 2, 2]),
        ("lr_decay_style: cosine", [4, 7, 10, 8.8284, 6, 3.1716, 2, 2, 2, 2]),
        ("lr_decay_style: inverse-square-root", [4, 7, 10, 8.1650, 7.0711, 6.3246, 5.7735, 2]),
        ("lr_decay_style: WSD, lr_wsd_decay_iters: 2", [4, 7, 10, 10, 10, 5.3137, 2, 2]),
        (
            "lr_decay_style: WSD, lr_wsd_decay_iters: 2, lr_wsd_decay_style: minus_sqrt",
            [4, 7, 10, 10, 10, 4.3431, 2, 2],
        ),
    ],
)
def test_the_learning_rate_follows_megatrons_curve(scheduler, expected):
    policy = megatron(
        "optimizer: {lr: 10, min_lr: 2},"
        "scheduler: {lr_warmup_iters: 2, lr_warmup_init: 4, lr_decay_iters: 6}",
        f"policy.megatron_cfg.scheduler={{{scheduler}}}",
    ).policy
    assert rates(policy, len(expected)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("base", [base for base in BASES if base != "eval"])
def test_a_recipe_trains_alike_on_our_base_file_and_on_nemo_rls(tmp_path, base):
    models = {"ppo": ["policy", "value"]}.get(base, ["policy"])
    switches = [f"{model}.megatron_cfg.enabled=true" for model in models]
    theirs = load_config(write_base(tmp_path, base), switches)
    ours = megatron("", *switches, base=base)
    keys = {"optimizer", "scheduler", "freeze_moe_router", "refuse_models_with"}
    for model in models:
        assert getattr(ours, model).model_dump(include=keys) == (
            getattr(theirs, model).model_dump(include=keys)
        )


def test_a_teacher_gets_its_own_layout(tmp_path):
    settings = ["teacher.megatron_cfg={enabled: true, tensor_model_parallel_size: 8}"]
    config = load_config(write_base(tmp_path, "distillation"), settings)
    assert config.teacher.dtensor_cfg.tensor_parallel_size == 8
    assert config.policy.dtensor_cfg.tensor_parallel_size == 2


def test_adapters_and_fp8_are_translated():
    policy = megatron(
        "peft: {enabled: true, dim: 4, exclude_modules: [linear_fc1]}, fp8_cfg: {enabled: true}"
    ).policy
    lora = policy.dtensor_cfg.lora_cfg
    assert (lora.enabled, lora.dim, lora.lora_A_init) == (True, 4, "xavier")
    assert lora.target_modules == ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]
    assert (policy.fp8_cfg.enabled, policy.fp8_cfg.recipe) == (True, "blockwise")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("expert_tensor_parallel_size: 2", "expert tensor parallelism is not supported"),
        ("scheduler: {end_weight_decay: 0.5}", "a weight decay that moves from"),
        ("scheduler: {lr_decay_style: cosine, lr_decay_iters: null}", "needs lr_decay_iters"),
        ("scheduler: {lr_decay_style: cosine, lr_decay_iters: 13}", "counts the warm-up too"),
        ("scheduler: {lr_decay_style: inverse-square-root, lr_warmup_iters: 0}", "above 0"),
        ("optimizer: {lr: 1e-7}", "lr_warmup_init=5e-07 is above optimizer.lr=1e-07"),
        ("optimizer: {optimizer: lion}", "optimizer.optimizer=lion in the command line"),
        ("peft: {enabled: true, dropout: 0.1}", "dropout on an adapter's outputs is not"),
    ],
)
def test_what_cannot_be_translated_is_refused(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        megatron(settings)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", "", None),
        ("qwen3_moe", "", "Megatron's load-balancing loss is not supported"),
        ("qwen3_moe", "moe_router_load_balancing_type: none", None),
        ("glm4_moe", "moe_router_load_balancing_type: none", "bias_update_rate=0.001 is not"),
    ],
)
def test_balancing_is_refused_only_for_a_model_that_it_would_change(family, settings, message):
    config = megatron(settings, "policy.max_total_sequence_length=16", base="sft")
    model = ModelConfig.of(tiny.model_config(family).to_dict(), {}, family)
    if message:
        with pytest.raises(UserError, match=message):
            check_model(model, config)
    else:
        check_model(model, config)
