"""This module reads and checks a run's config, model and data, before any actor starts."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from nemo_rl.checkpoint.from_checkpoint import open_weights
from nemo_rl.checkpoint.hub import fetch, tokenizer_folder
from nemo_rl.checkpoint.store import step_folder_of
from nemo_rl.cluster.base import DeviceType
from nemo_rl.cluster.env_vars import check_variables
from nemo_rl.config.base_run import Config
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.images.processor import Processor
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.splits import Row
from nemo_rl.errors import UserError
from nemo_rl.hf.config_keys import training_settings
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.hf.random_init import RandomInitCheckpoint
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.planning import Run, check_memory, with_precision
from nemo_rl.plan.precision import check_for_run
from nemo_rl.plan.shapes import count_rank_parameters
from nemo_rl.policy.memory_estimate import RankParameterCounts
from nemo_rl.policy.optimizer import check_installed, check_optimizer
from nemo_rl.policy.trainer import SideModel
from nemo_rl.run.side_models import check_side_models, open_side_models

log = logging.getLogger(__name__)

Splits = tuple[Dataset[Row], Dataset[Row], Sequence[Row]]
"""These are the `train_rows`, `held_out` and `validation_rows` of `RunInputs`."""


class TokenizedRow(NamedTuple):
    """This is a training row in the form that every algorithm can give to `nemo-rl preview`."""

    tokens: np.ndarray
    loss_mask: np.ndarray
    answer: Any = None
    """A reply would be scored against this. A supervised row has none."""
    rejected: "TokenizedRow | None" = None
    """In a pair, this is the sample with the worse reply."""


@dataclass(frozen=True)
class RunInputs(Generic[Run, Row]):
    """These are a run's config, model, tokenizer and rows, after the checks at its start.

    A large source's rows are tokenized on demand, so some may still be dropped during the run.
    """

    config: Run
    """This is the run's config, with `precision: auto` resolved to a dtype.

    If `async_save` is still `auto`, the run saves in the background.
    """
    device_type: DeviceType
    base_model: HfCheckpoint
    parameter_counts: list[RankParameterCounts] | None
    """These count the parameters that one GPU of each stage holds. A run on CPUs has None."""
    chat: ChatTokenizer
    train_rows: Dataset[Row]
    held_out: Dataset[Row]
    validation_rows: Sequence[Row]
    """Validation uses these samples, which are made from the first rows of `held_out`."""
    side_models: Mapping[str, SideModel] = field(default_factory=dict)

    @property
    def trained_side_models(self) -> dict[str, SideModel]:
        """A checkpoint has a folder for each of these, beside the policy's."""
        return {name: side for name, side in self.side_models.items() if side.is_trained}


def read_inputs(
    config: Run,
    device_type: DeviceType,
    read_rows: Callable[[Run, ModelConfig, ChatTokenizer], Splits[Row]],
) -> RunInputs[Run, Row]:
    """Check the config and the model, and read the tokenizer and the rows.

    The quick checks come first, and the download of the weights comes last.
    """
    config = with_precision(config, device_type)
    policy = config.policy
    check_variables(policy, config.cluster.in_process)
    check_installed(policy.optimizer)
    check_optimizer(policy)
    check_for_run(policy, device_type)

    folder = fetch(policy.model_name, "policy.model_name")
    is_random = policy.init == "random"
    if is_random and step_folder_of(folder):
        raise UserError(
            f"policy.init=random would discard the trained weights of {policy.model_name}; to "
            "continue from them, set policy.init=pretrained, and data.pack_text=true if SFT should "
            "still pack text. For new weights, name a Hugging Face model in policy.model_name"
        )
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    model = model.with_tower(policy.freeze_vision_tower).with_head(policy, config.schedule.seed)
    model = model.with_lora(policy.dtensor_cfg.lora_cfg, config.schedule.seed)
    check_model(model, config)
    config, counts = _count_and_check_memory(config, model, device_type)
    chat = open_chat(policy, folder, model)
    check_side_models(config, chat, model.text.vocab_size, device_type)
    rows = read_rows(config, model, chat)

    if not (chat.processor.is_needed or policy.freeze_vision_tower):
        log.warning("policy.freeze_vision_tower=false trains the tower, and no row has an image.")
    # Only now that the rows are read is it known whether a frozen vision tower must be loaded.
    if chat.processor.is_needed and policy.freeze_vision_tower:
        if is_random:
            raise UserError(
                "policy.init=random would show the rows' images to a vision tower that stays "
                "random; set policy.freeze_vision_tower=false"
            )
        model = model.with_tower(frozen=True, has_images=True)
        config, counts = _count_and_check_memory(config, model, device_type)
    _log_ignored_settings(policy, model)
    side_models = open_side_models(config, has_images=chat.processor.is_needed)
    folder = fetch(policy.model_name, "policy.model_name", weights=not is_random)
    seed = config.schedule.seed
    base_model = (
        RandomInitCheckpoint.draw(folder, model, seed) if is_random else open_weights(folder, model)
    )
    return RunInputs(config, device_type, base_model, counts, chat, *rows, side_models)


def check_enough_rows(config: Config, train_rows: Dataset[Any]) -> None:
    """Refuse a supervised run that has fewer training rows than one step takes."""
    if len(train_rows) < config.rows_per_step:
        raise UserError(
            f"policy.train_global_batch_size={config.rows_per_step} is more than the "
            f"{len(train_rows)} training rows"
        )


def open_chat(policy: PolicyConfig, model_folder: Path, model: ModelConfig) -> ChatTokenizer:
    """Return the run's tokenizer, with its chat template and the model's image processor.

    The tokenizer is the model's own, unless `policy.tokenizer.name` names another.
    """
    folder = tokenizer_folder(model_folder)
    processor = Processor(model_folder, model.parsed, folder)
    if policy.tokenizer.name and policy.tokenizer.name != policy.model_name:
        folder = tokenizer_folder(fetch(policy.tokenizer.name, "policy.tokenizer.name"))
    return ChatTokenizer(folder, policy.tokenizer, processor)


def _log_ignored_settings(policy: PolicyConfig, model: ModelConfig) -> None:
    """Name any dropout, jitter or router loss that the model's config asks for."""
    settings = training_settings(model.raw, with_tower=model.tower != "absent")
    if policy.router_aux_loss_coef == settings.get("router_aux_loss_coef"):
        del settings["router_aux_loss_coef"]
    if settings:
        listed = ", ".join(f"{key}={value}" for key, value in settings.items())
        log.info("Training ignores %s in the model's config.", listed)


def _count_and_check_memory(
    config: Run, model: ModelConfig, device_type: DeviceType
) -> tuple[Run, list[RankParameterCounts] | None]:
    if device_type != "cuda":
        return config, None
    counts = count_rank_parameters(model, config.policy.layout, len(config.policy_devices))
    return check_memory(config, model, counts), counts
