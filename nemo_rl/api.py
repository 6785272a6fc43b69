"""The parallelizer, for a training script of your own. docs/guides/parallelism.md describes it."""

import math
from pathlib import Path

from nemo_rl.checkpoint.export import export_model
from nemo_rl.checkpoint.from_checkpoint import open_weights
from nemo_rl.checkpoint.hub import fetch
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.gradients import parameter_groups, scale_gradients, squared_norms
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize

__all__ = [
    "Layout",
    "UserError",
    "clip_grad_norm",
    "open_model",
    "parallelize",
    "parameter_groups",
    "save_model",
]


def open_model(name: str) -> tuple[CausalLM, HfCheckpoint]:
    """Open a hub name, folder or checkpoint as a model on the meta device, and its weights."""
    folder = fetch(name, "name", weights=True)
    weights = open_weights(folder, ModelConfig.read(folder, {}))
    return CausalLM(weights.config.parsed, float32_weights=weights.float32_weights), weights


def save_model(
    model: CausalLM, weights: HfCheckpoint, folder: str | Path, dtype: str | None = None
) -> None:
    """A Hugging Face folder like that of `weights`. `state_dict` has only this rank's pieces."""
    export_model(model, weights, Path(folder).resolve(), dtype)


def clip_grad_norm(model: CausalLM, max_norm: float) -> float:
    """Returns the norm from before. torch's own function cannot tell pieces from copies."""
    norm = math.sqrt(sum(squared_norms(model).values()))
    if norm > max_norm:
        scale_gradients(model, max_norm / norm)
    return norm
