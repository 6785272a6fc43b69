"""This module gives the policy's LoRA adapters to vLLM's own LoRA, which applies them unmerged."""

import os
from typing import Any, get_args

from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.weight_sync.manifest import factor_names, lora_weights
from nemo_rl.weight_sync.receiver import Adapters

ADAPTER = LoRARequest("policy", 1, os.devnull)
"""Every request names this adapter. If no sync has set it, vLLM fails as it reads the path."""


def lora_args(spec: EngineSpec) -> dict[str, Any]:
    """Return the arguments that turn on vLLM's LoRA, or none if every adapter must be merged."""
    config = spec.base_model.config
    # vLLM's model for an undeclared family may have no LoRA, or may name its layers otherwise.
    if config.lora is None or not config.family.splits or config.family.merges_lora:
        return {}
    ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= config.lora.dim]
    has_kernels = spec.device_type == "cpu" or spec.policy.engine_precision != "float32"
    layers = {layer.rpartition(".")[2] for layer in config.lora.layers}
    if getattr(config.text, "n_groups", 0) % spec.devices_per_engine:
        # vLLM 0.36 then repeats groups in Mamba2's in_proj, but would slice its adapter evenly.
        layers.discard("in_proj")
    if spec.devices_per_engine > 1:
        # vLLM 0.36 would slice these adapters of Qwen3-Next as two halves, unlike their weights.
        layers -= {"in_proj_qkvz", "in_proj_ba"}
    if not (ranks and has_kernels and layers):
        return {}
    return {
        "enable_lora": True,
        "max_lora_rank": min(ranks),
        "lora_target_modules": sorted(layers),
        "lora_split_k_reduction": "kernel",  # The default sums in an order that varies.
    }


def adapted_weights(model: Any, base_model: HfCheckpoint) -> frozenset[str]:
    """Return the LoRA weights whose layers vLLM has wrapped. It would ignore any other adapter."""
    manager = getattr(model, "lora_manager", None)
    if manager is None:
        return frozenset()
    fused = manager.packed_modules
    wrapped = {layer for module in manager.modules for layer in fused.get(module, [module])}
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    renames = mapper and mapper.get_rename_mapper()
    return frozenset(
        weight
        for weight in lora_weights(base_model)
        if parse_fine_tuned_lora_name(factor_names(weight)[0], renames)[0] in wrapped
    )


def request_to_replace(adapters: Adapters) -> LoRARequest:
    """Return the request with which one of vLLM's workers makes `adapters` its `ADAPTER`."""
    tensors = {
        name: factor
        for weight, factors in adapters.items()
        for name, factor in zip(factor_names(weight), factors, strict=True)
    }
    down, _ = next(iter(adapters.values()))
    # vLLM 0.36's public request can only name files. An alpha equal to the rank scales by 1.
    return _TensorLoRARequest(
        ADAPTER.lora_name,
        ADAPTER.lora_int_id,
        ADAPTER.lora_path,
        load_inplace=True,
        _lora_tensors=tensors,
        _peft_config={"r": len(down), "lora_alpha": len(down), "target_modules": []},
    )
