"""The model families that can be trained."""

from transformers import PreTrainedConfig

from nemo_rl.errors import UserError

MODEL_TYPES = ("llama", "qwen2", "qwen3")


def check_family(config: PreTrainedConfig, name: str) -> None:
    if config.model_type not in MODEL_TYPES:
        raise UserError(
            f"{name} is a {config.model_type} model, which is not supported; the supported types "
            f"are {', '.join(MODEL_TYPES)}"
        )
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantised; train from its unquantised weights")
