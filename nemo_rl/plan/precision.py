"""This module refuses kernel, FP8 and CUDA graph settings that cannot work.

It checks them against the model, the GPU and the installed packages.
"""

import importlib.util

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.kernels import cudnn_delta_rule
from nemo_rl.kernels.te import HOW_TO_INSTALL, fp8_recipes
from nemo_rl.models.layers.experts import GatedExperts
from nemo_rl.parallel.head_norms import AllHeadsNormTP
from nemo_rl.plan.gpus import Gpu

_FUSED_MULTIPLE = 64  # The fused grouped MLP needs widths that are multiples of this.


def check_for_model(policy: PolicyConfig, model: ModelConfig) -> None:
    """Refuse kernels, FP8 settings and CUDA graphs that the model cannot use."""
    fp8 = policy.fp8_cfg
    name = policy.model_name
    layers = model.text.num_hidden_layers
    asked = policy.transformer_engine_keys
    if fp8.enabled:
        asked.append("fp8_cfg.enabled=true")
    asked += [f"cuda_graph_scope={scope}" for scope in policy.cuda_graph_scope]
    if asked and not model.dimensions.splittable:
        raise UserError(f"policy.{asked[0]} needs a declared family, and {name} is of none")
    if fp8.enabled and not fp8.covers(layers):
        raise UserError(
            f"policy.fp8_cfg keeps the first {fp8.num_first_layers_in_bf16} and the last "
            f"{fp8.num_last_layers_in_bf16} blocks out of FP8, and {name} has only {layers}"
        )
    for scope in policy.cuda_graph_scope:
        if scope.startswith("moe_") and not model.dimensions.experts:
            raise UserError(f"policy.cuda_graph_scope has {scope}, and {name} has no experts")
    if "attn" in policy.cuda_graph_scope and model.family.attends_in_chunks:
        raise UserError(
            f"policy.cuda_graph_scope has attn, and {name} has {model.family.unusual_attention}, "
            "whose kernel no CUDA graph can capture; take attn out"
        )
    if policy.backend.attn == "te" and (reason := model.family.unusual_attention):
        raise UserError(
            f"policy.backend.attn=te cannot run {name}, which has {reason}; set it to torch"
        )
    spans_heads = any(isinstance(it, AllHeadsNormTP) for it in model.family.splits.values())
    if "attn" in policy.cuda_graph_scope and spans_heads and policy.layout.tensor_parallel_size > 1:
        raise UserError(
            f"policy.cuda_graph_scope has attn, and under TP the norms in the attention of {name} "
            "need an all-reduce, which no CUDA graph here captures; take attn out"
        )
    if policy.backend.te_op_fuser and not _has_fusable_experts(model):
        raise UserError(
            "policy.backend.te_op_fuser needs SwiGLU experts whose widths are multiples of "
            f"{_FUSED_MULTIPLE}, and {name} has none"
        )


def check_for_gpu(policy: PolicyConfig, gpu: Gpu) -> None:
    """Refuse FP8 settings and kernels that `gpu` cannot run.

    A GPU that is known only by its size passes. Each worker checks its own GPU again.
    """
    if gpu.capability is None:
        return
    recipes = fp8_recipes(gpu.capability)
    policy.fp8_cfg.check_runs_on(gpu.name, recipes)
    if policy.generation.vllm_cfg.precision == "fp8" and not recipes:
        raise UserError(f"policy.generation.vllm_cfg.precision=fp8, and {gpu.name} has no FP8")
    if policy.backend.gdn == "cudnn":
        cudnn_delta_rule.check_gpu(gpu.name, gpu.capability)


def check_for_run(policy: PolicyConfig, device_type: str) -> None:
    """Refuse FP8 and Transformer Engine settings whose GPU or package the run lacks.

    `nemo-rl plan` skips this, since it may plan for another machine. Transformer Engine is looked
    for without importing it, which only a worker may do.
    """
    if device_type == "cpu":
        policy.fp8_cfg.check_runs_on("a CPU", ())
    if device_type == "cpu" and policy.generation.vllm_cfg.precision == "fp8":
        raise UserError("policy.generation.vllm_cfg.precision=fp8 needs a GPU")
    keys = policy.transformer_engine_keys
    if not keys:
        return
    if importlib.util.find_spec("transformer_engine") is None:
        raise UserError(
            f"policy.{keys[0]} needs Transformer Engine, which is not installed; {HOW_TO_INSTALL}"
        )
    if device_type == "cpu":
        raise UserError(f"policy.{keys[0]} needs a GPU; on a CPU, use torch")


def _has_fusable_experts(model: ModelConfig) -> bool:
    text = model.text
    return (
        GatedExperts in model.family.swaps.values()
        and getattr(text, "hidden_act", None) in ("silu", "swish")
        and text.hidden_size % _FUSED_MULTIPLE == 0
        and (getattr(text, "moe_intermediate_size", None) or text.intermediate_size)
        % _FUSED_MULTIPLE
        == 0
    )
