"""These tests check the names in other libraries that we use although they are private.

A new version may drop such a name without warning. Some are used only on a GPU, and some are only
assigned to, which never fails. The libraries' source is searched, as importing them takes long.
"""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
# Each key is a file of a library, and its value holds the names that the file must define.
PRIVATE_NAMES = {
    "flash_attn/cute/interface.py": "_flash_attn_bwd _flash_attn_fwd",
    "latex2sympy2_extended/latex2sympy2.py": "_Latex2Sympy",
    "latex2sympy2_extended/sets.py": "_unsorted_args",
    "omegaconf/base.py": (
        "_evaluate_custom_resolver _get_parent _key _resolve_key_and_root "
        "_resolve_node_interpolation _value"
    ),
    "ray/_common/utils.py": "get_system_memory",
    "ray/_private/node.py": "kill_all_processes start_api_server start_ray_client_server",
    "ray/_private/ray_constants.py": "ENABLE_RAY_CLUSTER RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
    "ray/_private/services.py": "get_node_ip_address start_ray_process",
    "ray/_private/utils.py": "set_sigterm_handler",
    "torch/_C/_VariableFunctions.pyi": (
        "_foreach_add_ _foreach_copy_ _foreach_lerp_ _foreach_mul_ _foreach_norm _foreach_zero_"
    ),
    "torch/_C/__init__.pyi": "_accelerator_getAllocatorSettings _accelerator_setAllocatorSettings",
    "torch/_C/_distributed_c10d.pyi": "FakeStore _get_backend _timeout get_buffer",
    "torch/_dynamo/backends/registry.py": "lookup_backend",
    "torch/_dynamo/config.py": "disable",
    "torch/_dynamo/decorators.py": "maybe_mark_dynamic",
    "torch/_functorch/config.py": (
        "ban_recompute_long_fusible_chains ban_recompute_materialized_backward "
        "ban_recompute_used_far_apart"
    ),
    "torch/_inductor/config.py": "coalesce_tiling_analysis unroll_reductions_threshold",
    "torch/_inductor/runtime/cache_dir_utils.py": "default_cache_dir",
    "torch/distributed/_composable/checkpoint_activation.py": "checkpoint",
    "torch/distributed/_symmetric_memory/__init__.py": (
        "_fused_all_gather_matmul _fused_all_gather_matmul_fallback _fused_matmul_reduce_scatter "
        "_fused_matmul_reduce_scatter_fallback empty get_symm_mem_workspace rendezvous"
    ),
    "torch/distributed/distributed_c10d.py": "_world pg_names",
    "torch/distributed/fsdp/_fully_shard/_fsdp_param.py": (
        "_module_info all_gather_outputs free_unsharded_param init_all_gather_outputs "
        "init_dtype_attrs orig_dtype padded_sharded_param_size param_dtype sharded_size "
        "unsharded_param"
    ),
    "torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py": "fsdp_params",
    "torch/distributed/fsdp/_fully_shard/_fsdp_state.py": "_fsdp_param_group",
    "torch/distributed/fsdp/_fully_shard/_fully_shard.py": "_get_fsdp_state",
    "torch/distributed/tensor/_api.py": "_local_tensor _spec",
    "torch/distributed/tensor/_utils.py": "compute_local_shape_and_global_offset",
    "torch/nn/modules/module.py": "_non_persistent_buffers_set _parameters",
    "torch/nn/utils/stateless.py": "_reparametrize_module",
    "torch/utils/_python_dispatch.py": "TorchDispatchMode",
    "torch/utils/_pytree.py": "tree_leaves",
    "torchgen/packaged/ATen/native/native_functions.yaml": (
        "_flash_attention_backward _flash_attention_forward"
    ),
    "transformers/configuration_utils.py": "_attn_implementation _decode_special_floats",
    "transformers/initialization.py": "TORCH_INIT_FUNCTIONS",
    "transformers/models/auto/tokenization_auto.py": "MODEL_IDS_TO_TOKENIZERS_BACKEND",
    "transformers/utils/chat_template_utils.py": "render_jinja_template",
    "vllm/distributed/device_communicators/flashinfer_all_reduce.py": "_resolve_fi_ar_backend",
    "vllm/envs.py": (
        "VLLM_ALLREDUCE_USE_FLASHINFER VLLM_ENABLE_V1_MULTIPROCESSING VLLM_HOST_IP "
        "VLLM_NO_USAGE_STATS VLLM_USE_FLASHINFER_SAMPLER"
    ),
    "vllm/lora/request.py": "_TensorLoRARequest _lora_tensors _peft_config",
    "vllm/model_executor/layers/minimax_rms_norm/rms_norm_tp.py": "_MINIMAX_FUSED_AR_RMS_QK",
    "vllm/model_executor/model_loader/reload/types.py": "load_numel load_numel_total",
    "vllm/sampling_params.py": "for_sampler_warmup",
    "vllm/v1/attention/backends/registry.py": "FLASH_ATTN TRITON_ATTN",
    "vllm/v1/sample/ops/topk_topp_triton.py": "register_warmups",
    "wandb/sdk/wandb_run.py": "_console_stop",
}
ONLY_IN_TORCHS_BINARY = {"_dump_fr_trace_json", "_dump_nccl_trace_json"}
IN_VERIFIERS = {"_interception"}  # It is not installed here; test_verifiers.py checks this name.
IN_PYTHON_ITSELF = {
    "_DummyThread",
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_make",
    "_replace",
}
PRIVATE_PACKAGES = {"_C", "_common", "_distributed_c10d", "_dynamo", "_functorch", "_private"}


def source_of(file):
    package, _, rest = file.partition("/")
    return Path(find_spec(package).submodule_search_locations[0], rest).read_text()


def defines(source, name):
    """Return whether `source` has a function, class, operator or assignment of that name."""
    return bool(re.search(rf"(def|class|func:) {name}\b|^\s*(\w+\.)?{name}(:| = )", source, re.M))


@pytest.mark.parametrize("file", PRIVATE_NAMES)
def test_the_library_still_has_the_names(file):
    source = source_of(file)
    assert [name for name in PRIVATE_NAMES[file].split() if not defines(source, name)] == []


def test_torch_still_has_its_flight_recorders():
    assert ONLY_IN_TORCHS_BINARY - set(dir(torch._C._distributed_c10d)) == set()


def test_every_private_name_that_we_use_is_listed():
    used, own = set(), set()
    for path in (ROOT / "nemo_rl").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(value=ast.Name("self" | "cls"), attr=name):
                    own.add(name)
                case ast.Attribute(attr=name) if re.match("_[^_]", name):
                    used.add(name)
                case ast.ImportFrom(module=module, names=aliases) if "nemo_rl" not in module:
                    names = [alias.name for alias in aliases]
                    used.update(name for name in names if "._" in f"{module}.{name}")
                case ast.FunctionDef(name=name):
                    own.add(name)
    listed = {name for names in PRIVATE_NAMES.values() for name in names.split()}
    listed |= ONLY_IN_TORCHS_BINARY | IN_VERIFIERS
    assert "_local_tensor" in used
    assert used - own - listed - IN_PYTHON_ITSELF - PRIVATE_PACKAGES == set()
