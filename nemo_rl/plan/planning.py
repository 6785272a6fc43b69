"""This module makes the plan, both for `nemo-rl plan` and for a run that is about to start."""

import logging
from typing import TypeVar

import torch

from nemo_rl.cluster.base import DeviceType
from nemo_rl.cluster.node import usable_cores, usable_memory
from nemo_rl.cluster.resources import gpu_name, node_memory
from nemo_rl.cluster.runtime import cluster_address
from nemo_rl.config.base_run import Config
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.config.side_keys import naming_section
from nemo_rl.generation.settings import uses_vllm_on_gpus
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.parallel.layout import Layout
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.choose import AXES, Chooser, changed
from nemo_rl.plan.estimate import Plan, estimate
from nemo_rl.plan.gpus import GIB, UNNAMED, Gpu, configured_gpu, known_gpu
from nemo_rl.plan.precision import check_for_gpu
from nemo_rl.plan.report import BLOCKING_SAVES, describe, refuse_unless_it_fits
from nemo_rl.plan.shapes import architecture, count_rank_parameters
from nemo_rl.policy.memory_estimate import RankParameterCounts
from nemo_rl.policy.optimizer import check_optimizer

log = logging.getLogger(__name__)

Run = TypeVar("Run", bound=Config)


def make_plan(config: Config) -> Plan:
    """Check `config` against its model, and estimate its memory.

    The estimate is for the GPU that `cluster.gpu_type` names, or else the local GPU, or else an
    H100. With `cluster.device=cpu` it is still for a GPU, but never the local one.
    """
    config = with_precision(config, "cuda")
    model, gpu = _checked_model_and_gpu(config)
    counts = count_rank_parameters(model, config.policy.layout, len(config.policy_devices))
    return estimate(config, model, counts, gpu)


def make_chooser(config: Config) -> Chooser:
    """Check `config` as `make_plan` does, except for its layout, which is about to be chosen."""
    config = with_precision(config, "cuda")
    plain = {f"policy.dtensor_cfg.{key}": getattr(Layout(), key) for key in AXES}
    return Chooser(config, *_checked_model_and_gpu(changed(config, plain)))


def _checked_model_and_gpu(config: Config) -> tuple[ModelConfig, Gpu]:
    cluster = config.cluster
    gpu = _gpu_from_config(cluster) or _local_gpu(cluster) or configured_gpu("H100")
    gpu = _with_configured_host(gpu, cluster)
    check_optimizer(config.policy)
    model = architecture(config.policy).with_head(config.policy, config.schedule.seed)
    model = model.with_lora(config.policy.dtensor_cfg.lora_cfg, config.schedule.seed)
    check_model(model, config)
    if config.generates and uses_vllm_on_gpus(config):
        model.check_for_vllm(config.policy)
    _check_kernels(config, gpu)
    return model, _divided_if_emulating(gpu, cluster)


def check_memory(config: Run, model: ModelConfig, counts: list[RankParameterCounts]) -> Run:
    """Refuse a run that does not fit the GPUs that it will get, or needs FP8 that they lack.

    Return `config`, with blocking saves if `async_save` is `auto` and the host needs them. With
    `cluster.check_memory=false`, nothing is refused for its memory. If the GPUs cannot be
    identified, this does none of that.
    """
    cluster = config.cluster
    gpu = _gpu_of_the_run(cluster)
    if not gpu:
        if cluster.check_memory:
            log.warning("The cluster's GPUs are unknown. To check memory, set cluster.gpu_type.")
        return config
    _check_kernels(config, gpu)
    if cluster_address() and not cluster.in_process:
        gpu = gpu._replace(host_bytes=node_memory(cluster))
    gpu = _with_configured_host(gpu, cluster)
    plan = estimate(config, model, counts, _divided_if_emulating(gpu, cluster))
    if cluster.check_memory:
        way_out = "This is an estimate; cluster.check_memory=false starts the run all the same."
        if plan.overfills_host:
            way_out += " If the nodes have more memory than was found, set cluster.host_memory_gib."
        refuse_unless_it_fits(plan, f"\n\n{describe(plan)}\n\n{way_out}")
    if not plan.must_block_for_saves:
        return config
    log.warning(BLOCKING_SAVES)
    checkpointing = config.checkpointing.model_copy(update={"async_save": False})
    return config.model_copy(update={"checkpointing": checkpointing})


def with_precision(config: Run, device_type: DeviceType) -> Run:
    """Return `config` with a `policy.precision` of `auto` decided for `device_type`."""
    if config.policy.precision != "auto":
        return config
    precision = "bfloat16" if device_type == "cuda" else "float32"
    policy = config.policy.model_copy(update={"precision": precision})
    return config.model_copy(update={"policy": policy})


def _check_kernels(config: Config, gpu: Gpu) -> None:
    check_for_gpu(config.policy, gpu)
    for name, side in config.side_models.items():
        with naming_section(name):
            check_for_gpu(side.config, gpu)


def _with_configured_host(gpu: Gpu, cluster: ClusterConfig) -> Gpu:
    if cluster.host_memory_gib is None:
        return gpu
    return gpu._replace(host_bytes=int(cluster.host_memory_gib * GIB))


def _divided_if_emulating(gpu: Gpu, cluster: ClusterConfig) -> Gpu:
    """Return `gpu`, or under `cluster.emulate_gpus`, one of the GPUs that it stands in for."""
    if not cluster.emulate_gpus:
        return gpu
    return gpu._replace(name=f"emulated {gpu.name}", bytes=gpu.bytes // cluster.gpus_per_node)


def _gpu_from_config(cluster: ClusterConfig) -> Gpu | None:
    return configured_gpu(cluster.gpu_type) if cluster.gpu_type else None


def _gpu_of_the_run(cluster: ClusterConfig) -> Gpu | None:
    """Return the GPU that the run will get, or else the one that `cluster.gpu_type` names.

    The result is None if neither is known.

    Ray gives one name to GPUs of several sizes. So on a cluster at RAY_ADDRESS, `gpu_type`
    overrides Ray's name if it is more exact: a size such as `48GiB`, or a variant such as
    `A100-40GB` where Ray reports `A100`.
    """
    configured = _gpu_from_config(cluster)
    if cluster.in_process or not cluster_address():
        return _local_gpu(cluster) or configured
    from_ray = known_gpu(gpu_name(cluster) or "")
    # Ray gives one name to GPUs of several sizes, such as the A100s of 40 and 80 GB.
    is_more_exact = (
        configured and from_ray and configured.name.split("-")[0] in (from_ray.name, UNNAMED)
    )
    return configured if is_more_exact else from_ray or configured


def _local_gpu(cluster: ClusterConfig) -> Gpu | None:
    if cluster.device == "cpu" or not torch.cuda.device_count():
        return None
    gpu = torch.cuda.get_device_properties(0)  # This makes no CUDA context.
    cores = usable_cores() // cluster.gpus_per_node
    return Gpu(gpu.name, gpu.total_memory, cores, (gpu.major, gpu.minor), usable_memory())
