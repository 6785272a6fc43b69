"""What every run reads and checks before Ray starts or a model loads."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from nemo_rl.checkpoint.from_checkpoint import open_weights
from nemo_rl.checkpoint.hub import fetch, tokenizer_folder
from nemo_rl.cluster.env_vars import check_variables
from nemo_rl.cluster.placement import DeviceType
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.images.processor import Processor
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.splits import Row
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.hf.random_init import RandomInitCheckpoint
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.planning import Run, check_memory, with_precision
from nemo_rl.plan.precision import check_for_run
from nemo_rl.plan.shapes import count_rank_parameters
from nemo_rl.policy.memory_estimate import RankParameterCounts
from nemo_rl.policy.optimizer import check_installed, check_optimizer

log = logging.getLogger(__name__)

Splits = tuple[Dataset[Row], Dataset[Row], Sequence[Row]]
"""The `train_rows`, `held_out` and `validation_rows` of `RunInputs`."""


@dataclass(frozen=True)
class RunInputs(Generic[Run, Row]):
    config: Run
    """With the precision decided."""
    device_type: DeviceType
    base_model: HfCheckpoint
    parameter_counts: RankParameterCounts | None
    """Of the model, on one GPU. None on CPUs."""
    chat: ChatTokenizer
    train_rows: Dataset[Row]
    held_out: Dataset[Row]
    validation_rows: Sequence[Row]
    """Those of `held_out` that validation uses, tokenized."""


def read_inputs(
    config: Run,
    device_type: DeviceType,
    read_rows: Callable[[Run, ModelConfig, ChatTokenizer], Splits[Row]],
) -> RunInputs[Run, Row]:
    """The quick checks come first, and the download of weights last."""
    config = with_precision(config, device_type)
    policy = config.policy
    check_variables(policy)
    check_installed(policy.optimizer)
    check_optimizer(policy)
    check_for_run(policy, device_type)

    folder = fetch(policy.model_name, "policy.model_name")
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    model = model.with_tower(policy.freeze_vision_tower)
    model = model.with_lora(policy.dtensor_cfg.lora_cfg, config.schedule.seed)
    check_model(model, config)
    share = _share_that_fits(config, model, device_type)
    chat = open_chat(policy, folder, model)
    rows = read_rows(config, model, chat)

    if not (chat.processor.is_needed or policy.freeze_vision_tower):
        log.warning("policy.freeze_vision_tower=false trains the tower, and no row has an image.")
    is_new = policy.init == "random"
    if chat.processor.is_needed and policy.freeze_vision_tower:  # Only the rows could tell.
        if is_new:
            raise UserError(
                "policy.init=random would show the rows' images to a vision tower that stays "
                "random; set policy.freeze_vision_tower=false"
            )
        model = model.with_tower(frozen=True, has_images=True)
        share = _share_that_fits(config, model, device_type)
    folder = fetch(policy.model_name, "policy.model_name", weights=not is_new)
    seed = config.schedule.seed
    source = (
        RandomInitCheckpoint.draw(folder, model, seed) if is_new else open_weights(folder, model)
    )
    return RunInputs(config, device_type, source, share, chat, *rows)


def open_chat(policy: PolicyConfig, model_folder: Path, model: ModelConfig) -> ChatTokenizer:
    """The run's tokenizer and template, with the image processor of the model in `model_folder`."""
    folder = tokenizer_folder(model_folder)
    processor = Processor(model_folder, model.parsed, folder)
    if policy.tokenizer.name and policy.tokenizer.name != policy.model_name:
        folder = tokenizer_folder(fetch(policy.tokenizer.name, "policy.tokenizer.name"))
    return ChatTokenizer(folder, policy.tokenizer, processor)


def _share_that_fits(
    config: Run, model: ModelConfig, device_type: DeviceType
) -> RankParameterCounts | None:
    if device_type != "cuda":
        return None
    share = count_rank_parameters(model, config.policy.layout, len(config.policy_devices))
    check_memory(config, model, share)
    return share
