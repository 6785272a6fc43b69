"""Everything that a run reads and checks before Ray starts or a model loads."""

import logging
from dataclasses import dataclass

from transformers import PreTrainedConfig

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.checkpoint.model_config import ModelConfig
from nemo_rl.checkpoint.pretrained import Pretrained
from nemo_rl.cluster.placement import DeviceType, choose_device_type
from nemo_rl.config.schema import Config
from nemo_rl.data.chat import Chat
from nemo_rl.data.prompts import Prompt, PromptLimits, load_prompts
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.settings import choose_backend
from nemo_rl.policy.optimizer import check_optimizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    config: Config
    """With the precision decided."""
    device_type: DeviceType
    source: Pretrained
    engine: EngineSpec
    chat: Chat
    train_prompts: list[Prompt]
    validation_prompts: list[Prompt]


def read_inputs(config: Config) -> Inputs:
    """The quick checks come first, and the download of weights last."""
    device_type = choose_device_type(config.cluster)
    backend = choose_backend(config, device_type)
    config = _with_precision(config, device_type)
    policy = config.policy
    check_optimizer(policy)

    folder = fetch(policy.model_name, "policy.model_name")
    model_config = ModelConfig.read(folder, policy.hf_config_overrides)
    model = model_config.parsed
    _check_model(model, config)
    tokenizer_folder = folder
    if policy.tokenizer.name not in (None, policy.model_name):
        tokenizer_folder = fetch(policy.tokenizer.name or "", "policy.tokenizer.name")
    chat = Chat(tokenizer_folder, policy.tokenizer)
    train, validation = _read_prompts(config, chat, model)

    source = Pretrained.open(
        fetch(policy.model_name, "policy.model_name", weights=True), model_config
    )
    stops = policy.generation.stop_token_ids
    stops = chat.end_tokens(folder, model) if stops is None else stops
    engine = EngineSpec(backend, policy, source, tokenizer_folder, stops, device_type)
    return Inputs(config, device_type, source, engine, chat, train, validation)


def _with_precision(config: Config, device_type: DeviceType) -> Config:
    if config.policy.precision != "auto":
        return config
    precision = "bfloat16" if device_type == "cuda" else "float32"
    policy = config.policy.model_copy(update={"precision": precision})
    return config.model_copy(update={"policy": policy})


def _check_model(model: PreTrainedConfig, config: Config) -> None:
    policy = config.policy
    if policy.max_total_sequence_length > model.max_position_embeddings:
        raise UserError(
            f"policy.max_total_sequence_length={policy.max_total_sequence_length} is beyond the "
            f"model's {model.max_position_embeddings} positions; lower it, or extend the model "
            "with policy.hf_config_overrides"
        )
    width, heads = policy.generation.vllm_cfg.tensor_parallel_size, model.num_attention_heads
    if heads % width or (model.num_key_value_heads % width and width % model.num_key_value_heads):
        raise UserError(
            f"policy.generation.vllm_cfg.tensor_parallel_size={width} does not fit the model's "
            f"{heads} attention heads and {model.num_key_value_heads} key-value heads"
        )
    if beyond := [it for it in policy.generation.stop_token_ids or [] if it >= model.vocab_size]:
        raise UserError(
            f"policy.generation.stop_token_ids holds {beyond[0]}, but the model has only "
            f"{model.vocab_size} tokens"
        )


def _read_prompts(
    config: Config, chat: Chat, model: PreTrainedConfig
) -> tuple[list[Prompt], list[Prompt]]:
    longest = config.policy.max_total_sequence_length - 1
    longest = min(longest, config.data.max_input_seq_length or longest)
    train, validation = load_prompts(config.data, chat, PromptLimits(longest, model.vocab_size))
    if len(train) < config.grpo.num_prompts_per_step:
        raise UserError(
            f"grpo.num_prompts_per_step={config.grpo.num_prompts_per_step} is more than the "
            f"{len(train)} training prompts"
        )
    if len(validation) > (limit := config.grpo.max_val_samples or len(validation)):
        log.info("grpo.max_val_samples keeps %d of %d validation prompts.", limit, len(validation))
    return train, validation[: config.grpo.max_val_samples]
