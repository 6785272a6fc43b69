"""From a config to its plan: for `nemo-rl plan`, and for a run that is about to start."""

import logging
from typing import TypeVar

import torch

from nemo_rl.cluster.node import usable_cores
from nemo_rl.cluster.placement import DeviceType, gpu_name
from nemo_rl.cluster.runtime import cluster_address
from nemo_rl.config.run import ClusterConfig
from nemo_rl.config.schema import Config
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.estimate import Plan, estimate
from nemo_rl.plan.gpus import UNNAMED, Card, known_card, stated_card
from nemo_rl.plan.precision import check_for_card
from nemo_rl.plan.report import describe, refuse_unless_it_fits
from nemo_rl.plan.shapes import architecture, share_of
from nemo_rl.policy.memory_estimate import Share
from nemo_rl.policy.optimizer import check_optimizer

log = logging.getLogger(__name__)

Run = TypeVar("Run", bound=Config)


def make_plan(config: Config) -> Plan:
    config, cluster = with_precision(config, "cuda"), config.cluster
    card = _stated_card(cluster) or _local_card(cluster) or stated_card("H100")
    check_optimizer(config.policy)
    model = architecture(config.policy)
    model = model.with_lora(config.policy.dtensor_cfg.lora_cfg, config.schedule.seed)
    check_model(model, config)
    check_for_card(config.policy, card)
    share = share_of(model, config.policy.layout, len(config.policy_devices))
    return estimate(config, model, share, card)


def check_memory(config: Config, model: ModelConfig, share: Share) -> None:
    """Against the cards that the run will get, whichever it was planned for."""
    if card := _card_of_the_run(config.cluster):
        check_for_card(config.policy, card)
    if not config.cluster.check_memory:
        return
    if not card:
        log.warning("The cluster's cards are unknown. To check memory, set cluster.gpu_type.")
        return
    plan = estimate(config, model, share, card)
    way_out = "This is an estimate; cluster.check_memory=false starts the run all the same."
    refuse_unless_it_fits(plan, f"\n\n{describe(plan)}\n\n{way_out}")


def with_precision(config: Run, device_type: DeviceType) -> Run:
    if config.policy.precision != "auto":
        return config
    precision = "bfloat16" if device_type == "cuda" else "float32"
    policy = config.policy.model_copy(update={"precision": precision})
    return config.model_copy(update={"policy": policy})


def _stated_card(cluster: ClusterConfig) -> Card | None:
    return stated_card(cluster.gpu_type) if cluster.gpu_type else None


def _card_of_the_run(cluster: ClusterConfig) -> Card | None:
    stated = _stated_card(cluster)
    if not cluster_address():
        return _local_card(cluster) or stated
    named = known_card(gpu_name(cluster) or "")
    # Ray gives one name to cards of several sizes, such as the A100s of 40 and 80 GB.
    is_more_exact = stated and named and stated.name.split("-")[0] in (named.name, UNNAMED)
    return stated if is_more_exact else named or stated


def _local_card(cluster: ClusterConfig) -> Card | None:
    if cluster.device == "cpu" or not torch.cuda.device_count():
        return None
    card = torch.cuda.get_device_properties(0)  # This makes no CUDA context.
    cores = usable_cores() // cluster.gpus_per_node
    return Card(card.name, card.total_memory, cores, (card.major, card.minor))
