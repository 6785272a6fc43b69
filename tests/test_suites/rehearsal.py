"""A rehearsal cuts a recipe down to a tiny random model, generated rows, and axes of 2.

Its `device` is "cpu", or "cuda" for one GPU that emulates all of the run's.
"""

import json
import string

from fixtures import gpu_shapes, tiny
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.errors import UserError
from tests.test_suites.checks import Check

STEPS = 6
FAMILIES = {
    "deepseek-ai/DeepSeek-V3": "deepseek_v3",
    "google/gemma-2-2b-it": "gemma2",
    "google/gemma-3-1b-it": "gemma3_text",
    "google/gemma-3-27b-it": "gemma3",
    "google/gemma-4-26B-A4B-it": "gemma4",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama",
    "zai-org/GLM-4-9B-0414": "glm4",
    "MiniMaxAI/MiniMax-M2.7": "minimax_m2",
    "mistralai/Mistral-7B-Instruct-v0.3": "mistral",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "mixtral",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron_h",
    "Qwen/Qwen2.5-VL-7B-Instruct": "qwen2_5_vl",
    "Qwen/Qwen3-VL-8B-Instruct": "qwen3_vl",
    "Qwen/Qwen3-VL-30B-A3B-Instruct": "qwen3_vl_moe",
    "openai/gpt-oss-20b": "gpt_oss",
    "Qwen/Qwen3-235B-A22B": "qwen3_moe",
    "Qwen/Qwen3-Next-80B-A3B-Instruct": "qwen3_next",
    "Qwen/Qwen3.5-35B-A3B": "qwen3_5_moe",
    "Qwen/Qwen3.5-35B-A3B-Base": "qwen3_5_moe",
    "zai-org/GLM-4.5-Air": "glm4_moe",
    "zai-org/GLM-4.7-Flash": "glm4_moe_lite",
}
_LENGTH = 160
_ROWS = 200
_AXIS_SIZES = (
    "pipeline_parallel_size",
    "dp_replicate_size",
    "tensor_parallel_size",
    "context_parallel_size",
    "expert_parallel_size",
)


def prepare(recipe, folder, device):
    """Write the model and the rows into `folder`, and return the overrides that use them."""
    folder = folder.absolute()
    has_images = not recipe.policy.freeze_vision_tower
    shapes = gpu_shapes if device == "cuda" else tiny
    model = shapes.save_model(folder / "model", _family(recipe), images=has_images)
    rows = [_row(recipe, number) for number in range(_ROWS)]
    if has_images:
        rows[::2] = tiny.image_rows(folder, _ROWS // 2)
    rows = tiny.write_rows(folder / "rows.jsonl", rows)
    settings = {
        "policy.model_name": str(model),
        "data.train.data_path": str(rows),
        "checkpointing.checkpoint_dir": str(folder / "checkpoints"),
        "logger.log_dir": str(folder / "logs"),
        **shrunk(recipe, device),
    }
    if isinstance(recipe, PolicyGradientRun):
        settings["env.python.reward"] = tiny.write_reward(folder)
    if "teacher" in recipe.side_models:
        family = _family_of(recipe.teacher.model_name)
        settings["teacher.model_name"] = str(shapes.save_model(folder / "teacher", family, seed=1))
    return as_overrides(settings)


def as_overrides(settings):
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def shrunk(recipe, device):
    """Return the settings that make the recipe small, except for those that name a file."""
    axes = {key: min(getattr(recipe.policy.layout, key), 2) for key in _AXIS_SIZES}
    stages, replicas, tp, _, _ = axes.values()
    axes["virtual_pipeline_parallel_size"] = 1  # A tiny model has one block for each stage.
    # The two ranks that shard the weights are also those of CP and EP.
    ranks = stages * replicas * tp * min(len(recipe.devices) // (stages * replicas * tp), 2)
    settings = {
        f"{recipe.algorithm}.max_num_steps": STEPS,
        f"{recipe.algorithm}.val_period": min(recipe.schedule.val_period, STEPS // 2),
        "cluster": {"device": device, "emulate_gpus": device == "cuda", "num_nodes": 1},
        "cluster.gpus_per_node": ranks,
        "policy.dtensor_cfg": axes,
        "policy.max_total_sequence_length": _LENGTH,
        "policy.train_global_batch_size": 8,
        "policy.optimizer.kwargs.lr": 0.01,
        "policy.scheduler": None,
        **_kernels(recipe.policy, device),
    }
    if isinstance(recipe, PolicyGradientRun):
        settings |= _rollouts(recipe, ranks, device)
    if recipe.algorithm == "ppo":
        settings |= {"value.optimizer.kwargs.lr": 0.003, "ppo.policy_training_start_step": 1}
    if recipe.algorithm == "rm":  # At the higher rate, its loss swings from step to step.
        settings["policy.optimizer.kwargs.lr"] = 0.003
    if recipe.algorithm == "distillation":
        settings |= _distillation(recipe)
    return settings


def _kernels(policy, device):
    """Emulate MXFP8, which rules out the fused MLP. A CPU also turns off all else that it lacks."""
    variables = policy.dtensor_cfg.env_vars
    kept = {name: value for name, value in variables.items() if "NVTE" not in name}
    settings = {
        "policy.backend": {"te_op_fuser": False, "glu_interleave_size": None},
        "policy.fp8_cfg.emulate": policy.fp8_cfg.enabled,
        "policy.dtensor_cfg.env_vars": {"_override_": True, **kept},
    }
    if device == "cpu":
        settings |= {
            "policy.precision": "float32",
            "policy.backend": {"_override_": True, "dispatcher": policy.backend.dispatcher},
            "policy.cuda_graph_scope": [],
        }
    return settings


def _rollouts(recipe, ranks, device):
    """Return the settings that only GRPO and PPO have, for a policy on `ranks` devices."""
    width = min(recipe.policy.generation.vllm_cfg.tensor_parallel_size, 2)
    sizes = {"num_prompts_per_step": 4, "num_generations_per_prompt": 8, "max_val_samples": 8}
    settings = {
        recipe.algorithm: sizes,
        "policy.train_global_batch_size": 32 // min(recipe.updates_per_step, 2),
        "policy.generation.max_new_tokens": 6,
        "policy.generation.vllm_cfg.tensor_parallel_size": width,
        # A random model solves no problem, so it would get no gradient from the math reward.
        "data.default.env_name": "python",
        "env.python.num_workers": 1,
    }
    if device == "cpu":  # There, only a stand-in reports the experts that vLLM chose.
        settings["policy.router_replay.enabled"] = False
    if recipe.rollouts.reward_shaping.enabled:
        mild = {"overlong_buffer_length": 2, "overlong_buffer_penalty": 0.1}
        settings[f"{recipe.algorithm}.reward_shaping"] = mild | {"max_response_length": 6}
    if recipe.rollouts.use_dynamic_sampling:
        # Once the task is wholly learned, no group has rewards that differ, and the run stops.
        settings["policy.optimizer.kwargs.lr"] = 0.005
    if _is_rounded(recipe):
        settings["policy.generation.vllm_cfg.precision"] = "bfloat16"
    if ranks > 4:  # An engine beside each rank would take more memory than a laptop has.
        apart = {"enabled": False, "resources": {"gpus_per_node": width}}
        settings |= {"policy.generation.colocated": apart, "cluster.gpus_per_node": ranks + width}
    return settings


def _distillation(recipe):
    """Return the settings that only distillation has."""
    axes = {key: min(getattr(recipe.teacher.dtensor_cfg, key), 2) for key in _AXIS_SIZES}
    return {
        "distillation": {"num_prompts_per_step": 16, "num_generations_per_prompt": 2},
        "distillation.topk_logits_k": 16,
        "teacher.dtensor_cfg": axes,
        "policy.train_global_batch_size": 32,
        "policy.optimizer.kwargs.lr": 0.003,
        "policy.generation.max_new_tokens": 6,
        "env.math.num_workers": 1,
    }


def checks(recipe, device):
    """Return checks that a tiny model passes only if it learns, and if each sync arrives."""
    last = f"{STEPS}..{STEPS}"
    if recipe.algorithm == "sft":
        texts = [f"max(train/loss, {last}) < 3"]  # A uniform guess has log(53) = 3.97.
    elif recipe.algorithm == "dpo":  # With no preference, the loss is log(2) = 0.69.
        texts = [f"max(train/preference_loss, {last}) < 0.3", f"min(train/accuracy, {last}) > 0.8"]
    elif recipe.algorithm == "rm":
        texts = [f"max(train/loss, {last}) < 0.3", f"min(train/accuracy, {last}) > 0.8"]
    elif recipe.algorithm == "distillation":
        texts = [
            f"max(validation/loss, {last}) < min(validation/loss, 0..0)",
            f"max(train/token_mult_prob_error) < {1.05 if device == 'cuda' else 1.001}",
        ]
    else:
        scaling = recipe.rollouts.reward_scaling
        half = (scaling.target_min + scaling.target_max) / 2 if scaling.enabled else 0.5
        error = 1.05 if device == "cuda" else 1.02 if _is_rounded(recipe) else 1.001
        texts = [
            f"min(train/reward, {last}) > {half}",  # A uniform guess has about a quarter.
            f"max(train/token_mult_prob_error) < {error}",
        ]
    return [Check.parse(text, STEPS) for text in texts]


def _family(recipe):
    return _family_of(recipe.policy.model_name)


def _family_of(name):
    if name not in FAMILIES:
        raise UserError(f"add the family of {name} to FAMILIES in {__file__}")
    return FAMILIES[name]


def _is_rounded(recipe):
    """Say whether vLLM must run in bfloat16. On a CPU, it runs Gated DeltaNet in nothing else."""
    return _family(recipe) in tiny.WITH_DELTA_RULE


def _row(recipe, number):
    """Return a row with the columns of the recipe's data. Some replies exceed the length limit."""
    if recipe.generates:
        named = recipe.data.train_sources[0].named
        answer = f"{named.answer_marker or ''}{number}"
        return {named.input_key: f"say {number}", named.output_key: answer}
    letters = (string.ascii_lowercase * 20)[number % 26 :][: 20 + number * 37 % _ROWS]
    if recipe.algorithm in ("dpo", "rm"):
        return {"prompt": f"recite {number}", "chosen": letters, "rejected": letters[::-1]}
    if recipe.packs_text:
        return {"text": letters}
    turns = {"user": f"recite {number}", "assistant": letters}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
