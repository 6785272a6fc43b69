"""What every run reads and checks before Ray starts or a model loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.checkpoint.model_config import ModelConfig
from nemo_rl.checkpoint.pretrained import Pretrained
from nemo_rl.cluster.placement import DeviceType
from nemo_rl.config.schema import Config
from nemo_rl.data.chat import Chat
from nemo_rl.data.splits import Row
from nemo_rl.errors import UserError
from nemo_rl.parallel.layout import check_layout
from nemo_rl.policy.optimizer import check_optimizer

Run = TypeVar("Run", bound=Config)


@dataclass(frozen=True)
class Inputs(Generic[Run, Row]):
    config: Run
    """With the precision decided."""
    device_type: DeviceType
    source: Pretrained
    chat: Chat
    train_rows: Sequence[Row]
    validation_rows: Sequence[Row]


def read_inputs(
    config: Run,
    device_type: DeviceType,
    read_rows: Callable[[Run, ModelConfig, Chat], tuple[Sequence[Row], Sequence[Row]]],
) -> Inputs[Run, Row]:
    """The quick checks come first, and the download of weights last."""
    config = _with_precision(config, device_type)
    policy = config.policy
    check_optimizer(policy)

    folder = fetch(policy.model_name, "policy.model_name")
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    _check_model(model, config)
    if policy.tokenizer.name not in (None, policy.model_name):
        folder = fetch(policy.tokenizer.name or "", "policy.tokenizer.name")
    chat = Chat(folder, policy.tokenizer)
    train, validation = read_rows(config, model, chat)

    source = Pretrained.open(fetch(policy.model_name, "policy.model_name", weights=True), model)
    return Inputs(config, device_type, source, chat, train, validation)


def _with_precision(config: Run, device_type: DeviceType) -> Run:
    if config.policy.precision != "auto":
        return config
    precision = "bfloat16" if device_type == "cuda" else "float32"
    policy = config.policy.model_copy(update={"precision": precision})
    return config.model_copy(update={"policy": policy})


def _check_model(model: ModelConfig, config: Config) -> None:
    policy = config.policy
    check_layout(policy.layout, len(config.policy_devices), model.dimensions)
    positions = getattr(model.text, "max_position_embeddings", policy.max_total_sequence_length)
    if policy.max_total_sequence_length > positions:
        raise UserError(
            f"policy.max_total_sequence_length={policy.max_total_sequence_length} is beyond the "
            f"model's {positions} positions; lower it, or extend the model with "
            "policy.hf_config_overrides"
        )
    if policy.router_aux_loss_coef and not model.dimensions.experts:
        raise UserError(
            f"policy.router_aux_loss_coef is set, and {policy.model_name} has no router"
        )
